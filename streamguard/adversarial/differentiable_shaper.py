"""The torch version of `engine.shaper.Shaper`, for whole clips. tests/engine/test_shaper.py checks that they agree."""

import math
from typing import Self

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.config.preset import ShapingConfig
from streamguard.engine.masking import analyze_clip
from streamguard.engine.stft import StftConfig
from streamguard.runtime.torch_device import to_device


class DifferentiableShaper:
    """Applies band gains to fixed waveforms, differentiably with respect to the gains.

    Args:
        stft: The STFT of `spectra`. Only the lowest `stft.bin_count` of its `fft_bins` are perturbed.
        shaping: Provides the maximum gain.
        spectra: (waveforms, stft_frames, fft_bins), complex.
        perturbation_bound: (waveforms or 1, stft_frames, bins), the largest relative amplitude change of each bin.
        sample_count: The length of each waveform.
        device: Where the tensors are allocated.
    """

    def __init__(
        self,
        stft: StftConfig,
        shaping: ShapingConfig,
        spectra: np.ndarray,
        perturbation_bound: Floats,
        sample_count: int,
        device: torch.device,
    ) -> None:
        self.stft, self.sample_count, self.max_gain_db = stft, sample_count, shaping.max_gain_db
        bin_padding = (0, spectra.shape[2] - stft.bin_count)
        self.perturbation_bound = nn.functional.pad(to_device(perturbation_bound, device), bin_padding)
        self.band_matrix = nn.functional.pad(to_device(stft.make_band_matrix(), device), bin_padding)
        self._spectra_as_real = torch.view_as_real(to_device(np.ascontiguousarray(spectra), device))
        self._synthesis_window = to_device(stft.synthesis_window, device)

    @classmethod
    def from_clips(cls, clips: Floats, sample_rate: int, shaping: ShapingConfig, device: torch.device) -> Self:
        """Shape mono `clips` (clips, samples), each with its own gains: (clips, stft_frames, bands)."""
        stft = StftConfig(sample_rate, shaping)
        spectra, bounds = zip(*(analyze_clip(clip[:, None], stft, shaping.margin_db) for clip in clips), strict=True)
        return cls(stft, shaping, np.stack(spectra)[:, :, 0], np.stack(bounds), clips.shape[1], device)

    def compute_power(self) -> Tensor:
        """Return the power before shaping, (waveforms, stft_frames, fft_bins)."""
        return self._spectra_as_real[..., 0].square() + self._spectra_as_real[..., 1].square()

    def compute_perturbation(self, gains_db: Tensor) -> Tensor:
        """Convert `gains_db` (..., stft_frames, bands) to each bin's relative amplitude change, before the bound."""
        clamped_db = gains_db.clamp(-self.max_gain_db, self.max_gain_db)
        return torch.expm1(clamped_db * (math.log(10) / 20)) @ self.band_matrix

    def __call__(self, perturbation: Tensor) -> Tensor:
        """Clamp `perturbation` (..., stft_frames, fft_bins) to the bound, apply it, and return (waveforms, samples)."""
        bin_gains = 1 + perturbation.clamp(-self.perturbation_bound, self.perturbation_bound)
        spectra = torch.view_as_complex(self._spectra_as_real) * bin_gains
        frames: Tensor = torch.fft.irfft(spectra, self.stft.fft_length)
        hop_length, frame_length = self.stft.hop_length, self.stft.frame_length
        windowed = frames[..., frame_length - 2 * hop_length : frame_length] * self._synthesis_window
        overlap_added = windowed[:, :-1, hop_length:] + windowed[:, 1:, :hop_length]
        return overlap_added.flatten(1)[:, : self.sample_count]


def compute_gain_gradient(loss: Tensor, shaped: Tensor, gains_db: Tensor) -> Tensor:
    """Return the gradient of `loss` for `gains_db`, through the shaper's output `shaped`. Non-finite values count as 0.

    Only the shaper's graph is retained, so the activations of one loss are freed before the next allocates its own.
    """
    (waveform_gradient,) = torch.autograd.grad(loss, shaped)
    (gradient,) = torch.autograd.grad(shaped, gains_db, waveform_gradient.nan_to_num(0, 0, 0), retain_graph=True)
    return gradient
