"""Detection and removal of stationary tones, such as mains hum and its harmonics."""

import numpy as np
import scipy.fft
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE

_FRAME_LENGTH, _HOP_LENGTH = 8000, 4000  # 2 Hz bins
_MIN_FRAME_COUNT, _STATIONARY_FRAME_COUNT = 2, 9  # A tone lasts 2.5 s, or the whole of a shorter chunk.
_NEIGHBOR_BIN_COUNT = 25
_MIN_PROMINENCE = 10 ** (15 / 10)  # over the median of the neighboring bins
_MAX_FLUCTUATION = 4  # mean over minimum power
_MIN_POWER_RATIO = 10 ** (-20 / 10)  # of the rest of the signal
_MIN_FREQUENCY_HZ, _MAX_TONE_COUNT = 8, 64
_FIT_WINDOW_S = 1


def find_tones(audio: Floats) -> np.ndarray:
    """Return the frequencies in Hz of the strongest stationary tones in `audio` (samples, channels) at 16 kHz."""
    if len(audio) < _FRAME_LENGTH + (_MIN_FRAME_COUNT - 1) * _HOP_LENGTH or not audio.any():
        return np.zeros(0)
    frames = np.lib.stride_tricks.sliding_window_view(audio / np.abs(audio).max(), _FRAME_LENGTH, axis=0)[::_HOP_LENGTH]
    spectra = scipy.fft.rfft(frames * np.hanning(_FRAME_LENGTH).astype(np.float32))
    power = np.square(np.abs(spectra)).sum(axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(power, min(_STATIONARY_FRAME_COUNT, len(power)), axis=0)
    stationary_power = windows.min(axis=2).max(axis=0)

    is_peak = stationary_power == scipy.ndimage.maximum_filter1d(stationary_power, 5)
    is_peak &= stationary_power > _MIN_PROMINENCE * scipy.ndimage.median_filter(stationary_power, _NEIGHBOR_BIN_COUNT)
    is_peak[: _MIN_FREQUENCY_HZ * _FRAME_LENGTH // ENCODER_SAMPLE_RATE] = False
    if len(power) < _STATIONARY_FRAME_COUNT:  # Over so short a time, a harmonic of the voice is a peak too.
        is_peak &= power.mean(axis=0) < _MAX_FLUCTUATION * stationary_power
    other_power = power[:, ~scipy.ndimage.maximum_filter1d(is_peak, 9)].sum(axis=1)
    is_peak &= stationary_power > _MIN_POWER_RATIO * np.quantile(other_power, 0.25)
    bins = np.flatnonzero(is_peak)
    bins = bins[np.argsort(-stationary_power[bins])[:_MAX_TONE_COUNT]]

    # The phase advance between frames gives the offset from the bin's center.
    advances = (spectra[1:, :, bins] * spectra[:-1, :, bins].conj()).sum(axis=1)
    advances *= np.exp(-2j * np.pi * bins * _HOP_LENGTH / _FRAME_LENGTH)
    limits = 2 * stationary_power[bins]  # Frames with loud speech get no more weight than those with the tone alone.
    offsets = np.angle((advances / np.maximum(np.abs(advances) / limits, 1) ** 2).sum(axis=0)) / (2 * np.pi)
    return np.asarray((bins / _FRAME_LENGTH + offsets / _HOP_LENGTH) * ENCODER_SAMPLE_RATE)


def remove_tones(audio: Floats, sample_rate: float, tones_hz: np.ndarray) -> Floats:
    """Subtract a least-squares fit of the tones from `audio` (samples, channels), in overlapping 1 s windows.

    Unlike a notch filter, the fit does not ring at the ends. A linear term follows drift in level and frequency.
    """
    if not len(tones_hz):
        return audio
    window_length = min(round(_FIT_WINDOW_S * sample_rate), len(audio))
    ramp = np.linspace(-1, 1, window_length, dtype=np.float32)[:, None]
    cycles = np.outer(np.arange(window_length), tones_hz / sample_rate)
    phases = (2 * np.pi * (cycles % 1)).astype(np.float32)
    sinusoids = np.hstack([np.cos(phases), np.sin(phases)])
    basis = np.hstack([sinusoids, sinusoids * ramp])
    fit_weights = np.float32(1.001) - np.square(ramp)
    weighted_basis = basis * fit_weights
    inverse_gram = np.linalg.pinv((weighted_basis.T @ basis).astype(np.float64), 1e-5).astype(np.float32)

    window_count = 2 * (len(audio) - 1) // window_length + 1
    tones, total_weights = np.zeros_like(audio), np.zeros((len(audio), 1), np.float32)
    overlap_weights = fit_weights**2
    for start in np.linspace(0, len(audio) - window_length, window_count).astype(int):
        window = slice(start, start + window_length)
        coefficients = inverse_gram @ (weighted_basis.T @ audio[window])
        tones[window] += overlap_weights * (basis @ coefficients)
        total_weights[window] += overlap_weights
    return np.asarray(audio - tones / total_weights)
