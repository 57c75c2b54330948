"""Differentiable embeddings of whole utterances: Es(H(x)) in the Voice Guard paper."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.adversarial.window_sampler import select_untrimmed_samples
from streamguard.audio.preprocessing import compute_boost_gain
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.ge2e_partials import PARTIAL_LENGTH, PARTIAL_STEP_LENGTH
from streamguard.runtime.torch_device import to_device


class UtteranceEmbedder:
    """Embeds perturbed versions of fixed utterances. Encoder inputs of equal length share a batch.

    Args:
        encoder: Its module must be on `device`.
        clean_utterances: Mono at 16 kHz. They determine the silence trimming and the level normalization.
        device: Where the tensors are allocated.
    """

    def __init__(self, encoder: Encoder, clean_utterances: Sequence[Floats], device: torch.device) -> None:
        self._module = encoder.module
        self._is_ge2e = encoder.config.architecture in ("ge2e", "chatterbox")
        padded_length = max(map(len, clean_utterances))
        # Each window is its utterance's index and its sample indices in the flattened batch.
        windows = [
            (utterance_index, utterance_index * padded_length + sample_indices)
            for utterance_index, utterance in enumerate(clean_utterances)
            for sample_indices in self._split_into_windows(encoder, utterance)
        ]
        windows.sort(key=lambda window: len(window[1]))
        self._index_batches = [
            to_device(np.stack(list(group)), device) for _, group in groupby((indices for _, indices in windows), len)
        ]
        membership = np.arange(len(clean_utterances))[:, None] == [utterance_index for utterance_index, _ in windows]
        window_counts = membership.sum(axis=1, keepdims=True, dtype=np.float32)
        self._averaging_matrix = to_device(membership.astype(np.float32) / window_counts, device)
        gains = [compute_boost_gain(utterance) if encoder.config.trims_silence else 1 for utterance in clean_utterances]
        self._level_gains = to_device(np.array(gains, np.float32)[:, None], device)

    def __call__(self, waveforms: Tensor) -> Tensor:
        """Embed `waveforms` (utterances, samples), padded to the longest: (utterances, size) at the encoder's scale."""
        samples = (waveforms * self._level_gains).flatten()
        window_embeddings = [
            self._module(samples.index_select(0, indices.flatten()).view_as(indices)) for indices in self._index_batches
        ]
        with torch.autocast(waveforms.device.type, enabled=False):
            embeddings = self._averaging_matrix @ torch.cat(window_embeddings).float()
        return nn.functional.normalize(embeddings, dim=1) if self._is_ge2e else embeddings

    def _split_into_windows(self, encoder: Encoder, utterance: Floats) -> list[np.ndarray]:
        """Return the sample indices of each encoder input: GE2E's partials, or else one window of at least 1 s."""
        sample_indices = select_untrimmed_samples(utterance, np.arange(len(utterance)), encoder)
        if not self._is_ge2e:
            return [np.resize(sample_indices, max(len(sample_indices), ENCODER_SAMPLE_RATE))]
        last_start = max(len(sample_indices) - PARTIAL_LENGTH, 0)
        partial_count = -(-last_start // PARTIAL_STEP_LENGTH) + 1
        starts = np.linspace(0, last_start, partial_count).astype(int)
        return [sample_indices.take(start + np.arange(PARTIAL_LENGTH), mode="wrap") for start in starts]


@torch.no_grad()
def embed_utterance(encoder: Encoder, speech: Floats, device: torch.device) -> Tensor:
    """Return the embedding (size,) of mono `speech` at 16 kHz, at the encoder's scale."""
    return UtteranceEmbedder(encoder, [speech], device)(to_device(speech, device)[None])[0]
