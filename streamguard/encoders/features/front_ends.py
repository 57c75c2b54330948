"""Differentiable front ends: waveforms of shape (batch, samples) to features of shape (batch, frames, bins).

For ONNX export the Fourier transform is replaced by a convolution, which every runtime and device supports.
"""

import numpy as np
import torch
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.config import FrontEndConfig
from streamguard.encoders.features.spectra import compute_power_spectrum, frame_signal
from streamguard.engine.filter_design import hz_to_mel

_FRAME_LENGTH = 400  # 25 ms
HOP_LENGTH = 160  # 10 ms
_KALDI_FFT_LENGTH = 512
_KALDI_PRE_EMPHASIS = 0.97


def make_triangular_filters(edges: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return unit-height triangular filters evaluated at `frequencies`, as (len(edges) - 2, len(frequencies)).

    Filter i rises from edges[i] to edges[i + 1] and falls to edges[i + 2]. Both arguments use the same scale.
    """
    peaks = np.eye(len(edges))[1:-1]
    return np.stack([np.interp(frequencies, edges, peak) for peak in peaks])


def make_slaney_mel_filters(bins: int, frequency_hz: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    """Return librosa's default equal-area mel filters, as (bins, len(frequency_hz))."""
    log_step = np.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz, which is mel 15.
    low_mel, high_mel = (hz * 15 / 1000 if hz < 1000 else 15 + np.log(hz / 1000) / log_step for hz in (low_hz, high_hz))
    mels = np.linspace(low_mel, high_mel, bins + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    widths_hz = edges_hz[2:] - edges_hz[:-2]
    return np.asarray(make_triangular_filters(edges_hz, frequency_hz) * 2 / widths_hz[:, None])


class PowerSpectrogram(nn.Module):
    """Maps waveforms (batch, samples) to power (batch, frames, fft_length // 2 + 1), without padding."""

    window: Tensor

    def __init__(self, window: np.ndarray, fft_length: int, hop_length: int) -> None:
        super().__init__()
        self.frame_length, self.fft_length, self.hop_length = len(window), fft_length, hop_length
        self.register_buffer("window", torch.tensor(window, dtype=torch.float32), persistent=False)
        self.dft_kernel: Tensor | None = None

    def convert_to_convolution(self) -> None:
        """Replace framing, preprocessing, windowing and the FFT by one equivalent strided convolution."""
        impulses = self._preprocess_frames(torch.eye(self.frame_length))
        spectra = torch.fft.rfft(impulses * self.window, self.fft_length)
        self.dft_kernel = torch.cat([spectra.real, spectra.imag], dim=1).T[:, None].contiguous()

    def _preprocess_frames(self, frames: Tensor) -> Tensor:
        """Overrides must be linear, so that `convert_to_convolution` can include them in its kernel."""
        return frames

    def forward(self, waveforms: Tensor) -> Tensor:
        if self.dft_kernel is None:
            frames = self._preprocess_frames(frame_signal(waveforms, self.frame_length, self.hop_length))
            return compute_power_spectrum(frames * self.window, self.fft_length)
        real_and_imaginary = nn.functional.conv1d(waveforms[:, None], self.dft_kernel, stride=self.hop_length)
        squares = real_and_imaginary * real_and_imaginary
        bin_count = self.fft_length // 2 + 1
        return (squares[:, :bin_count] + squares[:, bin_count:]).transpose(1, 2)


class _FilterBankPower(PowerSpectrogram):
    filters: Tensor

    def __init__(self, window: np.ndarray, fft_length: int, filters: np.ndarray) -> None:
        super().__init__(window, fft_length, HOP_LENGTH)
        self.register_buffer("filters", torch.tensor(filters.T, dtype=torch.float32))

    def forward(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):  # bfloat16 is too imprecise for weak bins.
            return super().forward(waveforms) @ self.filters


class PowerMel(_FilterBankPower):
    """librosa's default mel spectrogram: centered frames, no logarithm."""

    def __init__(self, bins: int, pad_mode: str = "constant") -> None:
        frequency_hz = np.fft.rfftfreq(_FRAME_LENGTH, 1 / ENCODER_SAMPLE_RATE)
        filters = make_slaney_mel_filters(bins, frequency_hz, 0, ENCODER_SAMPLE_RATE / 2)
        super().__init__(np.hanning(_FRAME_LENGTH + 1)[:-1], _FRAME_LENGTH, filters)
        self.pad_mode = pad_mode

    def forward(self, waveforms: Tensor) -> Tensor:
        return super().forward(nn.functional.pad(waveforms, (_FRAME_LENGTH // 2, _FRAME_LENGTH // 2), self.pad_mode))


class KaldiFbank(_FilterBankPower):
    """Kaldi's log filter banks without dither."""

    def __init__(self, config: FrontEndConfig) -> None:
        window = {
            "povey": np.hanning(_FRAME_LENGTH) ** 0.85,
            "hamming": np.hamming(_FRAME_LENGTH),
            "hanning": np.hanning(_FRAME_LENGTH),
        }[config.window]
        edges_mel = np.linspace(hz_to_mel(20), hz_to_mel(ENCODER_SAMPLE_RATE / 2), config.bins + 2)
        frequency_hz = np.fft.rfftfreq(_KALDI_FFT_LENGTH, 1 / ENCODER_SAMPLE_RATE)
        filters = make_triangular_filters(edges_mel, hz_to_mel(frequency_hz))
        super().__init__(config.scale * window, _KALDI_FFT_LENGTH, filters)
        self.subtract_mean = config.subtract_mean
        self.bins_first = config.bins_first

    def _preprocess_frames(self, frames: Tensor) -> Tensor:
        centered = frames - frames.mean(dim=-1, keepdim=True)
        return centered - _KALDI_PRE_EMPHASIS * torch.cat([centered[..., :1], centered[..., :-1]], dim=-1)

    def forward(self, waveforms: Tensor) -> Tensor:
        features = super().forward(waveforms).clamp(min=float(np.finfo(np.float32).eps)).log()
        if self.subtract_mean:
            features = features - features.mean(dim=1, keepdim=True)
        return features.transpose(1, 2) if self.bins_first else features


class WaveformFrontEnd(nn.Module):
    """Scales and reshapes the samples, for graphs that contain their own feature extraction."""

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, waveforms: Tensor) -> Tensor:
        if self.config.standardize:
            centered = waveforms - waveforms.mean(dim=1, keepdim=True)
            variance = (centered * centered).mean(dim=1, keepdim=True)
            waveforms = centered / (variance + 1e-7).sqrt()
        waveforms = waveforms * self.config.scale
        return waveforms[:, None] if self.config.channel_axis else waveforms


def build_front_end(config: FrontEndConfig) -> nn.Module:
    """Return the module that maps waveforms (batch, samples) to the graph input described by `config`."""
    return KaldiFbank(config) if config.kind == "fbank" else WaveformFrontEnd(config)
