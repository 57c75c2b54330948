"""The purifier: a non-causal network that predicts the band gains which turn protected speech back into clean speech.

It has the form of the protection, which is also a set of band gains. It cannot change the pitch.
"""

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.features.front_ends import make_slaney_mel_filters

_FRAME_LENGTH, _HOP_LENGTH = 400, 128  # The encoders' 25 ms, at the guard's step of 8 ms.
_FFT_LENGTH = 512
_BAND_COUNT, _CHANNEL_COUNT = 80, 96
_DILATIONS = (1, 2, 4, 8, 16, 1)  # The receptive field is 0.55 s.
_FLOOR = 1e-6  # of the clip's mean band power
_INPUT_OFFSET_DB, _INPUT_SCALE_DB = -20, 15


class Purifier(nn.Module):
    """Maps band levels (batch, bands, frames) to gains of the same shape, both in dB. Untrained, all gains are 0."""

    window: Tensor
    filters: Tensor
    interpolation: Tensor

    def __init__(self) -> None:
        super().__init__()
        frequency_hz = np.fft.rfftfreq(_FFT_LENGTH, 1 / ENCODER_SAMPLE_RATE)
        filters = torch.tensor(make_slaney_mel_filters(_BAND_COUNT, frequency_hz, 0, frequency_hz[-1])).float()
        self.register_buffer("window", torch.hann_window(_FRAME_LENGTH), persistent=False)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("interpolation", nn.functional.normalize(filters.T, p=1), persistent=False)
        self.input_layer = nn.Conv1d(_BAND_COUNT, _CHANNEL_COUNT, 3, padding="same")
        self.layers = nn.ModuleList(
            nn.Conv1d(_CHANNEL_COUNT, _CHANNEL_COUNT, 3, padding="same", dilation=dilation) for dilation in _DILATIONS
        )
        self.output_layer = nn.Conv1d(_CHANNEL_COUNT, _BAND_COUNT, 1)
        for parameter in self.output_layer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, levels_db: Tensor) -> Tensor:
        hidden = self.input_layer((levels_db - _INPUT_OFFSET_DB) / _INPUT_SCALE_DB)
        for layer in self.layers:
            hidden = hidden + layer(nn.functional.gelu(hidden))
        gains_db: Tensor = self.output_layer(hidden)
        return gains_db

    def compute_levels_db(self, speech: Floats, protected: Floats) -> Tensor:
        """Return the mel band levels (bands, frames) of `speech`, relative to the mean band power of `protected`."""
        power = self._compute_band_power(speech)
        mean_power = (power if speech is protected else self._compute_band_power(protected)).mean()
        return 10 * (power / (mean_power + 1e-30) + _FLOOR).log10()

    @torch.no_grad()
    def purify_speech(self, speech: Floats) -> Floats:
        """Return `speech`, mono at 16 kHz, after the predicted gains."""
        gains_db = self.interpolation @ self(self.compute_levels_db(speech, speech)[None])[0]
        spectra = self._compute_spectra(speech) * 10 ** (gains_db / 20)
        return torch.istft(spectra, _FFT_LENGTH, _HOP_LENGTH, _FRAME_LENGTH, self.window, length=len(speech)).numpy()

    def _compute_spectra(self, speech: Floats) -> Tensor:
        waveform = torch.tensor(speech)
        return torch.stft(waveform, _FFT_LENGTH, _HOP_LENGTH, _FRAME_LENGTH, self.window, return_complex=True)

    def _compute_band_power(self, speech: Floats) -> Tensor:
        return self.filters @ self._compute_spectra(speech).abs().square()
