"""An output layer that adds harmonic structure to a decoder's log mels. The published converters have none.

A small decoder with an uncertain F0 smooths the harmonics away, so that its output sounds whispered.
"""

import math

import torch
from torch import Tensor, nn

from streamguard.encoders.conv_bank.network import ChannelsLastConv1d
from streamguard.encoders.features.log_mel import LogMel

_MIN_F0_HZ, _MAX_F0_HZ = 55, 550
_F0_GRID_SIZE = 800
_HARMONIC_WIDTH_HZ = 13
_HARMONIC_WIDTH_SLOPE = 0.008  # additional width in Hz per Hz of frequency
_NOISE_FLOOR = 0.05  # magnitude between harmonics, relative to their peaks
_DEFAULT_LOG_F0_MEAN, _DEFAULT_LOG_F0_STD = math.log(150), 0.18
_HIDDEN_SIZE = 128


class HarmonicLayer(nn.Module):
    """Adds a harmonic comb at each voiced frame's F0, with a learned depth per bin."""

    combs: Tensor

    def __init__(self, mel: LogMel, speaker_size: int) -> None:
        super().__init__()
        bin_count = mel.config.bins
        self.register_buffer("combs", _make_comb_table(mel), persistent=False)
        self.pitch_projection = nn.Linear(speaker_size, 2)
        self.eq_projection = nn.Linear(speaker_size, bin_count)
        self.input_conv = ChannelsLastConv1d(2 * bin_count, _HIDDEN_SIZE, 3, padding=1)
        self.speaker_projection = nn.Linear(speaker_size, _HIDDEN_SIZE)
        self.output_layer = nn.Linear(_HIDDEN_SIZE, 2 * bin_count)

    def predict_log_pitch(self, f0_contour: Tensor, speaker_embedding: Tensor) -> Tensor:
        """Map the normalized `f0_contour` (batch, frames) to log Hz in the speaker's predicted F0 range."""
        with torch.autocast(speaker_embedding.device.type, enabled=False):
            statistics: Tensor = self.pitch_projection(speaker_embedding.float()) / 10
        mean_offset, log_std_ratio = statistics.chunk(2, dim=1)
        return _DEFAULT_LOG_F0_MEAN + mean_offset + _DEFAULT_LOG_F0_STD * log_std_ratio.exp() * f0_contour

    def forward(self, mels: Tensor, speaker_embedding: Tensor, log_pitch: Tensor, voiced_mask: Tensor) -> Tensor:
        """Return `mels` (batch, frames, bins) with harmonics. `log_pitch` and `voiced_mask` are (batch, frames)."""
        comb = self._interpolate_combs(log_pitch) * voiced_mask[..., None]
        hidden = self.input_conv(torch.cat([mels, comb], dim=2)) + self.speaker_projection(speaker_embedding)[:, None]
        residual, comb_depth = self.output_layer(hidden.relu()).chunk(2, dim=2)
        equalized = mels + self.eq_projection(speaker_embedding)[:, None]
        return equalized + residual + comb_depth * comb  # type: ignore[no-any-return]

    def _interpolate_combs(self, log_pitch: Tensor) -> Tensor:
        grid_fraction = (log_pitch - math.log(_MIN_F0_HZ)) / math.log(_MAX_F0_HZ / _MIN_F0_HZ)
        fractional_index = grid_fraction.clamp(0, 1) * (_F0_GRID_SIZE - 2)
        lower_index = fractional_index.long()
        return self.combs[lower_index].lerp(self.combs[lower_index + 1], (fractional_index - lower_index)[..., None])


def _make_comb_table(mel: LogMel) -> Tensor:
    """Return (F0 grid, bins): the log mels of a harmonic comb, relative to a flat spectrum of equal mean magnitude."""
    frequency_hz = torch.fft.rfftfreq(mel.config.fft_length, 1 / mel.config.sample_rate)
    f0_hz = torch.linspace(math.log(_MIN_F0_HZ), math.log(_MAX_F0_HZ), _F0_GRID_SIZE).exp()[:, None]
    nearest_harmonic_hz = (frequency_hz / f0_hz).round().clamp(min=1) * f0_hz
    offset_hz = frequency_hz - nearest_harmonic_hz
    width_hz = _HARMONIC_WIDTH_HZ + _HARMONIC_WIDTH_SLOPE * frequency_hz
    spectra = (-((offset_hz / width_hz) ** 2) / 2).exp() + _NOISE_FLOOR
    mean_magnitude = (2.5 * width_hz / f0_hz).clamp(max=1) + _NOISE_FLOOR
    return ((spectra @ mel.filters) / (mean_magnitude @ mel.filters)).log()  # type: ignore[no-any-return]
