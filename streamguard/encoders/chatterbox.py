"""Chatterbox's voice encoder: a GE2E network with its own weights, padding and partial utterances."""

from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from streamguard.encoders.ge2e import GE2E, GE2EWindows
from streamguard.encoders.ge2e_partials import PARTIAL_FRAMES

_MAX_PADDING_FRAMES = PARTIAL_FRAMES // 5  # A last partial with more padding than this is dropped.


class ChatterboxGE2E(GE2E):
    """Unlike Resemblyzer, it reflects the waveform at both ends, and pads the last partial with mel frames of zeros."""

    pad_mode = "reflect"

    @classmethod
    def from_checkpoint(cls, path: Path) -> Self:
        """Load Chatterbox's ve.safetensors."""
        weights = safetensors.torch.load_file(path)
        return cls._from_weights({key.replace("proj.", "linear."): value for key, value in weights.items()})

    def forward(self, waveforms: Tensor) -> Tensor:
        mels = self.mel(waveforms)
        batch_size, frame_count, bin_count = mels.shape
        padding = self._compute_padding(frame_count, PARTIAL_FRAMES, _MAX_PADDING_FRAMES)
        padded = torch.cat([mels, mels.new_zeros(batch_size, padding, bin_count)], dim=1)
        return self._embed_partials(padded, frame_count + padding - PARTIAL_FRAMES)


class ChatterboxWindows(GE2EWindows, ChatterboxGE2E):
    """The optimizer's variant, with the `forward` of `GE2EWindows`."""
