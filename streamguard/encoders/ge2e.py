"""The GE2E speaker encoder (Wan et al., ICASSP 2018) with Resemblyzer's inference procedure."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from streamguard.encoders.features.front_ends import HOP_LENGTH, PowerMel
from streamguard.encoders.frozen_lstm import compute_final_state
from streamguard.encoders.ge2e_partials import MAX_PADDING, PARTIAL_FRAMES, PARTIAL_LENGTH, PARTIAL_STEP_FRAMES
from streamguard.encoders.torch_checkpoint import load_checkpoint

_MEL_BIN_COUNT = 40
_EMBEDDING_SIZE = 256


class GE2E(nn.Module):
    """Maps normalized, trimmed waveforms (batch, samples) to the mean embedding of their 1.6 s partial utterances."""

    pad_mode = "constant"

    def __init__(self) -> None:
        super().__init__()
        self.mel = PowerMel(_MEL_BIN_COUNT, self.pad_mode)
        self.lstm = nn.LSTM(_MEL_BIN_COUNT, _EMBEDDING_SIZE, num_layers=3, batch_first=True)
        self.linear = nn.Linear(_EMBEDDING_SIZE, _EMBEDDING_SIZE)

    @classmethod
    def from_checkpoint(cls, path: Path) -> Self:
        """Load Resemblyzer's pretrained.pt."""
        return cls._from_weights(load_checkpoint(path)["model_state"])

    @classmethod
    def _from_weights(cls, weights: dict[str, Tensor]) -> Self:
        encoder = cls()
        # The checkpoint has no mel filters, and has extra parameters for the training loss.
        encoder.load_state_dict({key: weights.get(key, value) for key, value in encoder.state_dict().items()})
        return encoder

    def forward(self, waveforms: Tensor) -> Tensor:
        batch_size, sample_count = waveforms.shape
        padding = self._compute_padding(sample_count, PARTIAL_LENGTH, MAX_PADDING)
        mels = self.mel(torch.cat([waveforms, waveforms.new_zeros(batch_size, padding)], dim=1))
        return self._embed_partials(mels, (sample_count + padding - PARTIAL_LENGTH) // HOP_LENGTH)

    @staticmethod
    def _compute_padding(length: int, partial_length: int, max_padding: int) -> int:
        """Return `max_padding`, or more if that leaves less than one partial."""
        missing_length = partial_length - max_padding - length
        return max_padding + (missing_length + abs(missing_length)) // 2  # Tracing would turn max() into a constant.

    def _embed_partials(self, mels: Tensor, last_start: int) -> Tensor:
        """Return the mean embedding of the partials of `mels` (batch, frames, bins) that start up to `last_start`."""
        starts = torch.arange(0, last_start + 1, PARTIAL_STEP_FRAMES, device=mels.device)
        partials = mels[:, starts[:, None] + torch.arange(PARTIAL_FRAMES, device=mels.device)]
        partial_embeddings = self._embed_mels(partials.reshape(-1, PARTIAL_FRAMES, _MEL_BIN_COUNT))
        return partial_embeddings.reshape(mels.shape[0], -1, _EMBEDDING_SIZE).mean(dim=1)

    def _embed_mels(self, mels: Tensor) -> Tensor:
        return nn.functional.normalize(self.linear(compute_final_state(self.lstm, mels)).relu(), dim=1)


class GE2EWindows(GE2E):
    """The optimizer's variant, which embeds each waveform as a single partial utterance without padding.

    The LSTM's output depends mostly on the last second, so 1 s windows give more gradient for the same computation.
    """

    def forward(self, waveforms: Tensor) -> Tensor:
        return self._embed_mels(self.mel(waveforms)[:, :-1])
