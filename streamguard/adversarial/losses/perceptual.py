"""The perceptual loss. The masking threshold bounds the perturbation; this loss distributes it within that bound."""

from typing import NamedTuple

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from streamguard_kernels.threshold import hz_to_bark, make_masking_tables
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import LossWeights, ShapingConfig
from streamguard.encoders.features.spectra import compute_power_spectrum, frame_signal
from streamguard.engine.stft import StftConfig

ANALYSIS_HOP_LENGTH = 256
_FRAME_LENGTH = 512
_REFERENCE_SPEECH_POWER = 4e7  # 76 dB SPL between 350 and 3250 Hz.
_LOUDNESS_EXPONENT = 0.23  # Zwicker's law.
_LOUDNESS_DEAD_ZONE = 0.2  # A band's loudness may change by this fraction without penalty.
_ENVELOPE_FRAME_COUNT = 25  # 0.4 s, the span over which a band's envelope determines intelligibility.
_MIN_RELATIVE_POWER = 1e-4  # 40 dB below the loudest frame.
# A sample affects the loss only within this distance.
CONTEXT_LENGTH = _ENVELOPE_FRAME_COUNT // 2 * ANALYSIS_HOP_LENGTH + _FRAME_LENGTH


class ClipLevels(NamedTuple):
    """The level statistics of a whole clip, which the loss needs for any part of it."""

    gain: Tensor  # Scales its power to the assumed playback level.
    min_frame_power: Tensor  # The envelope of a quieter frame does not count.


def compute_frame_power(clips: Tensor) -> Tensor:
    """Return the power (clips, frames, bins) of `clips` (clips, samples) at 16 kHz, without a frame offset."""
    window = torch.hann_window(_FRAME_LENGTH, device=clips.device)
    return _compute_windowed_power(nn.functional.pad(clips, (0, _FRAME_LENGTH)), window)


def measure_levels(clips: Tensor) -> ClipLevels:
    """Return the levels of `clips` (clips, samples) at 16 kHz, each as (clips, 1, 1)."""
    power = compute_frame_power(clips)
    frequency_hz = torch.fft.rfftfreq(_FRAME_LENGTH, 1 / ENCODER_SAMPLE_RATE, device=clips.device)
    speech_power = (power @ ((frequency_hz > 350) & (frequency_hz < 3250)).float()).mean(dim=1)
    gain = _REFERENCE_SPEECH_POWER / (speech_power + 1e-12)
    return ClipLevels(gain[:, None, None], _MIN_RELATIVE_POWER * power.sum(dim=2).amax(dim=1)[:, None, None])


def make_analysis_band_matrix(shaping: ShapingConfig) -> Floats:
    """Return the (bins, bands) matrix that sums the result of `PerceptualLoss.compute_power` in the shaper's bands."""
    hop_ms = 1000 * ANALYSIS_HOP_LENGTH / ENCODER_SAMPLE_RATE
    stft = StftConfig(ENCODER_SAMPLE_RATE, shaping.model_copy(update={"hop_ms": hop_ms}))
    return np.ascontiguousarray(stft.make_band_matrix().T)


def compute_energy_mask(frame_power: Tensor) -> Tensor:
    """Return a mask of the frames of `frame_power` (..., stft_frames) that are within 40 dB of the loudest."""
    return frame_power > _MIN_RELATIVE_POWER * frame_power.amax(dim=-1, keepdim=True)


class PerceptualLoss(nn.Module):
    """Penalizes changes of the loudness in critical bands and of the envelopes of third-octave bands.

    PESQ and STOI model the same two effects, so they overestimate the quality of audio optimized with this loss.
    """

    window: Tensor
    band_matrix: Tensor  # The critical bands, then the third octaves.
    absolute_threshold: Tensor

    def __init__(self, weights: LossWeights) -> None:
        super().__init__()
        self._weights = weights
        frequency_hz = np.fft.rfftfreq(_FRAME_LENGTH, 1 / ENCODER_SAMPLE_RATE)
        _, band_indices = np.unique((hz_to_bark(frequency_hz) / weights.band_bark).astype(int), return_inverse=True)
        band_membership = np.eye(band_indices.max() + 1)[band_indices]  # (bins, bands)
        band_center_hz = frequency_hz @ band_membership / band_membership.sum(axis=0)
        highpass_response = frequency_hz**4 / (frequency_hz**4 + 120.0**4)
        third_octave_edges_hz = 150 * 2 ** ((np.arange(16) - 0.5) / 3)
        lower_edges_hz, upper_edges_hz = third_octave_edges_hz[:-1], third_octave_edges_hz[1:]
        is_in_third_octave = (frequency_hz[:, None] >= lower_edges_hz) & (frequency_hz[:, None] < upper_edges_hz)
        self._critical_band_count = len(band_center_hz)
        buffers = {
            "window": np.hanning(_FRAME_LENGTH + 1)[:-1],
            "band_matrix": np.hstack([band_membership * highpass_response[:, None], is_in_third_octave]),
            "absolute_threshold": 2 * make_masking_tables(np.maximum(band_center_hz, 30)).absolute_threshold,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def compute_power(self, waveforms: Tensor, frame_offset: Tensor) -> Tensor:
        """Return the power (clips, samples // ANALYSIS_HOP_LENGTH + 1, bins) of `waveforms` (clips, samples).

        The integer scalar `frame_offset` delays the audio by 0 to `ANALYSIS_HOP_LENGTH` - 1 samples. Vary it, or the
        perturbation overfits to one frame alignment.
        """
        padded = nn.functional.pad(waveforms, (ANALYSIS_HOP_LENGTH, _FRAME_LENGTH))
        positions = torch.arange(ANALYSIS_HOP_LENGTH, padded.shape[1], device=padded.device) - frame_offset
        return _compute_windowed_power(padded.gather(1, positions.expand(len(padded), -1)), self.window)

    def forward(self, clean_power: Tensor, shaped_power: Tensor, levels: ClipLevels, frame_weights: Tensor) -> Tensor:
        """Return the loudness loss plus the envelope loss, summed over frames with `frame_weights`.

        The powers come from `compute_power`. `levels` and `frame_weights` broadcast to (clips, frames, 1).
        """
        clean_bands = clean_power @ self.band_matrix * levels.gain
        shaped_bands = shaped_power @ self.band_matrix * levels.gain
        clean_critical, clean_third_octave = clean_bands.tensor_split([self._critical_band_count], dim=2)
        shaped_critical, shaped_third_octave = shaped_bands.tensor_split([self._critical_band_count], dim=2)
        loudness_error = self._compute_loudness_error(clean_critical, shaped_critical).square().mean(2, keepdim=True)
        envelope_error = _compute_envelope_error(clean_third_octave, shaped_third_octave).mean(2, keepdim=True)
        envelope_error = envelope_error * (clean_power.sum(dim=2, keepdim=True) > levels.min_frame_power)
        return (
            (self._weights.loudness * loudness_error + self._weights.envelope * envelope_error) * frame_weights
        ).sum()

    def compute_budget_usage_loss(self, perturbation: Tensor, perturbation_bound: Tensor, weights: Tensor) -> Tensor:
        """Penalize the fraction of its bound that each bin (..., stft_frames, bins) uses, with `weights` by frame."""
        squared_perturbation = perturbation * perturbation
        usage = squared_perturbation / (squared_perturbation + (perturbation_bound + 1e-3).square())
        return self._weights.budget_usage_weight * (usage.mean(dim=-1, keepdim=True) * weights).sum()

    def _compute_loudness_error(self, clean_bands: Tensor, shaped_bands: Tensor) -> Tensor:
        """Return the loudness change beyond the dead zone, (clips, stft_frames, critical bands)."""
        # Hearing adapts to a frame's total level, so only the balance between its bands is compared.
        shaped_bands = (
            shaped_bands * (clean_bands.sum(dim=2, keepdim=True) + 2e4) / (shaped_bands.sum(dim=2, keepdim=True) + 2e4)
        )
        clean_loudness, shaped_loudness = self._compute_loudness(clean_bands), self._compute_loudness(shaped_bands)
        difference = (shaped_loudness - clean_loudness).abs()
        dead_zone = _LOUDNESS_DEAD_ZONE * shaped_loudness.minimum(clean_loudness)
        return (difference - dead_zone).relu()

    def _compute_loudness(self, band_power: Tensor) -> Tensor:
        threshold = self.absolute_threshold
        return (((threshold + band_power) / 2) ** _LOUDNESS_EXPONENT - threshold**_LOUDNESS_EXPONENT).relu()


def _compute_windowed_power(waveforms: Tensor, window: Tensor) -> Tensor:
    return compute_power_spectrum(frame_signal(waveforms, _FRAME_LENGTH, ANALYSIS_HOP_LENGTH) * window, _FRAME_LENGTH)


def _compute_envelope_error(clean_bands: Tensor, shaped_bands: Tensor) -> Tensor:
    """Return the variance of the envelope's change relative to the clean envelope's, for each third octave."""
    clean_envelopes, shaped_envelopes = (clean_bands + 1e-3).sqrt(), (shaped_bands + 1e-3).sqrt()
    clean_variance = _compute_moving_variance(clean_envelopes).maximum(1e-3 * clean_envelopes.square())
    return _compute_moving_variance(shaped_envelopes - clean_envelopes) / clean_variance


def _compute_moving_variance(envelopes: Tensor) -> Tensor:
    """Return the variance of `envelopes` (clips, stft_frames, bands) in a window centered on each frame."""
    moments = torch.cat([envelopes, envelopes.square()]).transpose(1, 2)
    averaged = nn.functional.avg_pool1d(
        moments, _ENVELOPE_FRAME_COUNT, stride=1, padding=_ENVELOPE_FRAME_COUNT // 2, count_include_pad=False
    )
    mean, mean_square = averaged.transpose(1, 2).chunk(2)
    return mean_square - mean.square()
