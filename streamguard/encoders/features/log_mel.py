"""The differentiable log-mel front end of the voice conversion models: H in the Voice Guard paper."""

from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.conv_bank.config import MelConfig
from streamguard.encoders.features.front_ends import PowerSpectrogram, make_slaney_mel_filters

_SINC_ZERO_CROSSINGS = 32


class LogMel(nn.Module):
    """Maps 16 kHz waveforms (batch, samples) to standardized log mels (batch, frames, bins).

    `mean` and `std` are per-bin statistics that are loaded with the converter's weights.
    """

    filters: Tensor
    resampling_kernel: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, config: MelConfig) -> None:
        super().__init__()
        self.config = config
        window = np.hanning(config.frame_length + 1)[:-1]
        self.spectrogram = PowerSpectrogram(window, config.fft_length, config.hop_length)
        frequency_hz = np.fft.rfftfreq(config.fft_length, 1 / config.sample_rate)
        filters = make_slaney_mel_filters(config.bins, frequency_hz, config.low_hz, config.high_hz)
        self.register_buffer("filters", torch.tensor(filters.T, dtype=torch.float32), persistent=False)
        self._up_factor, self._down_factor = Fraction(config.sample_rate, ENCODER_SAMPLE_RATE).as_integer_ratio()
        if self._up_factor > 1:
            from scipy.signal import firwin  # Slow to import, and only the published AdaIN-VC needs it.

            tap_count = 2 * _SINC_ZERO_CROSSINGS * self._up_factor + 1
            taps = self._up_factor * firwin(tap_count, 0.98 / self._up_factor, window=("kaiser", 10))
            kernel = torch.tensor(taps, dtype=torch.float32)[None, None]
            self.register_buffer("resampling_kernel", kernel, persistent=False)
        self.register_buffer("mean", torch.zeros(config.bins))
        self.register_buffer("std", torch.ones(config.bins))

    def forward(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):
            return self.standardize_mels(self.compute_magnitudes(waveforms) @ self.filters)

    def compute_magnitudes(self, waveforms: Tensor) -> Tensor:
        """Return the STFT magnitudes of `waveforms` (batch, samples), as (batch, frames, fft_length // 2 + 1)."""
        config = self.config
        if config.rms:
            scaled = waveforms * config.rms
            mean_square = (waveforms * waveforms).mean(dim=1, keepdim=True)
            waveforms = scaled / (mean_square + 1e-14).sqrt()
        if self._up_factor > 1:
            padding = _SINC_ZERO_CROSSINGS * self._up_factor
            upsampled = functional.conv_transpose1d(
                waveforms[:, None], self.resampling_kernel, None, self._up_factor, padding
            )
            waveforms = upsampled[:, 0, :: self._down_factor]
        if config.pre_emphasis:
            waveforms = waveforms - config.pre_emphasis * functional.pad(waveforms[:, :-1], (1, 0))
        power = self.spectrogram(functional.pad(waveforms, (config.frame_length // 2,) * 2, "reflect"))
        return (power + 1e-20).sqrt()  # type: ignore[no-any-return]

    def standardize_mels(self, mels: Tensor) -> Tensor:
        """Map mel magnitudes (..., bins) to standardized log10 values."""
        return (mels.clamp(self.config.floor, self.config.ceiling).log10() - self.mean) / self.std

    def destandardize_mels(self, standardized: Tensor) -> Tensor:
        """Return the mel magnitudes that `standardize_mels` maps to `standardized`."""
        return (10 ** (standardized * self.std + self.mean)).clamp(self.config.floor, self.config.ceiling)
