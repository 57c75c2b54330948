"""Mel spectrogram inversion by the fast Griffin-Lim algorithm (Perraudin et al., 2013)."""

import numpy as np
import scipy.signal
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.audio.arrays import resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.features.log_mel import LogMel

_GRIFFIN_LIM_ITERATIONS, _MOMENTUM = 32, 0.99
_RICHARDSON_LUCY_ITERATIONS = 8


def invert_mels(front_end: LogMel, mels: Tensor) -> Floats:
    """Return the mono 16 kHz waveform for `mels` (frames, bins), which are on the scale of `front_end`'s output."""
    config = front_end.config
    waveform = run_griffin_lim(front_end, mels.detach(), _GRIFFIN_LIM_ITERATIONS).cpu().numpy()
    deemphasized = scipy.signal.lfilter([1], [1, -config.pre_emphasis], waveform).astype(np.float32)
    return resample(deemphasized, config.sample_rate, ENCODER_SAMPLE_RATE)


def run_griffin_lim(front_end: LogMel, mels: Tensor, iteration_count: int) -> Tensor:
    """Return waveforms (..., samples) at `front_end`'s sample rate for `mels` (..., frames, bins).

    The gradient flows through the magnitudes only; the estimated phase is treated as a constant.
    """
    config = front_end.config
    magnitudes = _estimate_linear_magnitudes(front_end.destandardize_mels(mels.float()), front_end.filters).mT
    stft_arguments = (config.fft_length, config.hop_length, config.frame_length, front_end.spectrogram.window)
    generator = torch.Generator().manual_seed(0)
    estimate = torch.randn(magnitudes.shape, dtype=torch.complex64, generator=generator).to(mels.device)
    previous_spectra = estimate
    for _ in range(iteration_count - 1):
        waveforms = torch.istft(_apply_phase(magnitudes.detach(), estimate), *stft_arguments)
        spectra = torch.stft(waveforms, *stft_arguments, pad_mode="constant", return_complex=True)
        estimate = spectra.add(previous_spectra, alpha=-_MOMENTUM / (1 + _MOMENTUM))
        previous_spectra = spectra
    return torch.istft(_apply_phase(magnitudes, estimate), *stft_arguments)


def _apply_phase(magnitudes: Tensor, spectra: Tensor) -> Tensor:
    """Return `magnitudes` with the phase of `spectra`. Several times faster than using `spectra.sgn()`."""
    power = (spectra * spectra.conj()).real
    return spectra * (magnitudes * (power + 1e-30).rsqrt())


def _estimate_linear_magnitudes(mels: Tensor, filters: Tensor) -> Tensor:
    """Solve `magnitudes @ filters = mels` for non-negative magnitudes by Richardson-Lucy iteration."""
    normalized_filters = filters / (filters.sum(dim=1, keepdim=True) + 1e-12)
    magnitudes = (mels.detach() / (filters.sum(dim=0) + 1e-12)) @ normalized_filters.T
    for _ in range(_RICHARDSON_LUCY_ITERATIONS):
        mel_ratios = mels / (magnitudes.detach() @ filters + 1e-12)
        magnitudes = magnitudes.detach() * (mel_ratios @ normalized_filters.T)
    return magnitudes
