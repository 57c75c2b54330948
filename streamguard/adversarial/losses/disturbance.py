"""A differentiable model of PESQ's disturbance (Rix et al., 2001; ITU-T P.862.2), for time-aligned signals.

It has the standard's stages and constants, but derives its bands from the Bark formula, so it only estimates PESQ.
It does not limit a frame's disturbance, which would hide bursts from the gradient, so a low estimate is too low.
"""

import numpy as np
import torch
from streamguard_kernels.threshold import hz_to_bark
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE

_FFT_LENGTH, _BAND_COUNT = 512, 49
_BARK_RANGE = 21.6
_FIRST_BAND_BARK, _BAND_GROWTH_BARK = 0.3, 0.0058  # Each band is slightly wider than the previous one.
_HIGHPASS_HZ = 100
_PLAYBACK_POWER = 2.7e9  # Of a frame's bins between 350 and 3250 Hz.
_THRESHOLD_HZ = (31, 94, 156, 270, 400, 600, 1000, 1500, 2500, 4000, 6000, 8000)
_THRESHOLD_DB = (64, 37, 26, 12, 3, -3, -6, -5.4, -3.3, -2.8, -4.3, -2.7)
_LOUDNESS_SCALE, _LOUDNESS_EXPONENT, _DEAD_ZONE = 0.1866, 0.23, 0.25
_MIN_ASYMMETRY, _MAX_ASYMMETRY = 3, 12
_SYLLABLE_FRAMES, _SYLLABLE_NORM = 20, 6
_SYMMETRIC_WEIGHT, _ASYMMETRIC_WEIGHT = 0.1, 0.0309
_MAX_RAW_SCORE, _MOS_SLOPE, _MOS_OFFSET = 4.5, 1.3669, 3.8224


class DisturbanceModel(nn.Module):
    """Compares loudness in Bark bands, after compensating a fixed filter and each frame's gain."""

    band_matrix: Tensor
    speech_bin_mask: Tensor
    band_widths: Tensor
    threshold: Tensor
    exponents: Tensor

    def __init__(self) -> None:
        super().__init__()
        frequency_hz = np.fft.rfftfreq(_FFT_LENGTH, 1 / ENCODER_SAMPLE_RATE)
        edges_bark = np.cumsum([_FIRST_BAND_BARK / 2, *(_FIRST_BAND_BARK + _BAND_GROWTH_BARK * np.arange(_BAND_COUNT))])
        bin_bark = hz_to_bark(frequency_hz) * _BARK_RANGE / hz_to_bark(frequency_hz[-1])
        _, band_indices = np.unique(np.digitize(bin_bark[1:-1], edges_bark), return_inverse=True)
        membership = np.pad(np.eye(band_indices.max() + 1)[band_indices], ((1, 1), (0, 0)))  # (bins, bands)
        center_hz, center_bark = np.stack([frequency_hz, bin_bark]) @ membership / membership.sum(axis=0)
        band_widths = np.gradient(bin_bark) @ membership
        highpass_response = frequency_hz**4 / (frequency_hz**4 + _HIGHPASS_HZ**4)
        buffers = {
            "band_matrix": membership * highpass_response[:, None] * band_widths[0] / band_widths,
            "speech_bin_mask": (frequency_hz > 350) & (frequency_hz < 3250),
            "band_widths": band_widths,
            "threshold": 10 ** (np.interp(np.log(center_hz), np.log(_THRESHOLD_HZ), _THRESHOLD_DB) / 10),
            "exponents": _LOUDNESS_EXPONENT * np.clip(6 / (center_bark + 2), 1, 2) ** 0.15,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, clean_power: Tensor, shaped_power: Tensor) -> Tensor:
        """Return each clip's disturbance (clips,), in points of raw PESQ. The powers are from `PerceptualLoss`."""
        clean, shaped = self._compensate_bands(*map(self._compute_bands, (clean_power, shaped_power)))
        clean_loudness, shaped_loudness = self._compute_loudness(clean), self._compute_loudness(shaped)
        dead_zone = _DEAD_ZONE * clean_loudness.minimum(shaped_loudness)
        band_errors = ((shaped_loudness - clean_loudness).abs() - dead_zone).relu() * self.band_widths
        symmetric = ((band_errors.square().sum(dim=2) + 1e-8) * self.band_widths.sum()).sqrt()

        # An added component is more annoying than a missing one. The standard's step is a sigmoid, for its gradient.
        ratios = ((shaped + 50) / (clean + 50)) ** 1.2
        asymmetry = ratios.clamp(max=_MAX_ASYMMETRY) * (4 * (ratios - _MIN_ASYMMETRY)).sigmoid()
        asymmetric = (band_errors * asymmetry).sum(dim=2)

        frame_weights = ((self._sum_audible(clean)[..., 0] + 1e5) / 1e7) ** -0.04
        symmetric, asymmetric = (_aggregate_frames(errors * frame_weights) for errors in (symmetric, asymmetric))
        return _SYMMETRIC_WEIGHT * symmetric + _ASYMMETRIC_WEIGHT * asymmetric

    def _compute_bands(self, power: Tensor) -> Tensor:
        speech_power = (power @ self.speech_bin_mask).mean(dim=1)[:, None, None]
        return power @ self.band_matrix * (_PLAYBACK_POWER / (speech_power + 1e-12))

    def _sum_audible(self, bands: Tensor) -> Tensor:
        return (bands * (bands > self.threshold)).sum(dim=2, keepdim=True)

    def _compensate_bands(self, clean: Tensor, shaped: Tensor) -> tuple[Tensor, Tensor]:
        """Give `clean` the long-term spectrum of `shaped`, and `shaped` the smoothed frame levels of `clean`."""
        # The standard averages only the frames in which a band is 20 dB above its threshold. That is discontinuous.
        clean_mean, shaped_mean = (bands.mean(dim=1, keepdim=True) + 1000 for bands in (clean, shaped))
        clean = clean * (shaped_mean / clean_mean).clamp(0.01, 100)
        gains = (self._sum_audible(clean) + 5e3) / (self._sum_audible(shaped) + 5e3)
        previous_gains = torch.cat([gains[:, :1], gains[:, :-1]], dim=1)
        return clean, shaped * gains.lerp(previous_gains, 0.2).clamp(3e-4, 5)

    def _compute_loudness(self, bands: Tensor) -> Tensor:
        """Apply Zwicker's law."""
        excess = (self.exponents * (0.5 + 0.5 * bands / self.threshold).log()).expm1().relu()
        return _LOUDNESS_SCALE * (2 * self.threshold) ** self.exponents * excess


def _aggregate_frames(errors: Tensor) -> Tensor:
    """Reduce `errors` (clips, frames) by a high norm within each syllable, then by the RMS over syllables."""
    padded = nn.functional.pad(errors, (0, _SYLLABLE_FRAMES - 1))
    syllables = padded.unfold(1, _SYLLABLE_FRAMES, _SYLLABLE_FRAMES // 2)
    syllable_errors = ((syllables**_SYLLABLE_NORM).mean(dim=2) + 1e-18) ** (1 / _SYLLABLE_NORM)
    return syllable_errors.square().mean(dim=1).sqrt()


def convert_disturbance_to_pesq(disturbance: Tensor) -> Tensor:
    """Apply the output mapping of wide-band PESQ."""
    return 0.999 + 4 * (_MOS_SLOPE * (_MAX_RAW_SCORE - disturbance) - _MOS_OFFSET).sigmoid()
