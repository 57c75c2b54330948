"""Fundamental frequency (F0) estimation with YIN (de Cheveigné and Kawahara, 2002)."""

import numpy as np
import scipy.fft
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import SILENT_RMS
from streamguard.config.constants import ENCODER_SAMPLE_RATE

_WINDOW_LENGTH = 400  # the integration window, 25 ms
_MIN_PERIOD, _MAX_PERIOD = ENCODER_SAMPLE_RATE // 500, ENCODER_SAMPLE_RATE // 60  # in samples
_TROUGH_TOLERANCE = 0.1
_MAX_APERIODICITY = 0.45
_MAX_LOG_PERIOD_RATIO = np.log(1.85)  # to the speaker's median period, in either direction


def estimate_f0(waveform: Floats, hop_length: int) -> Floats:
    """Return the F0 in Hz of each frame of `waveform`, or 0 for an unvoiced frame.

    Args:
        waveform: (samples,) at 16 kHz, with one speaker.
        hop_length: in samples. Frames are centered on its multiples.
    """
    aperiodicity, window_energy = _compute_aperiodicity(waveform, hop_length)
    # The values at each candidate period, and at the lags on either side of it.
    left, center, right = (aperiodicity[:, _MIN_PERIOD + offset : _MAX_PERIOD + offset] for offset in (-1, 0, 1))
    is_active = window_energy > _WINDOW_LENGTH * SILENT_RMS**2
    is_trough = (center < left) & (center <= right) & (center < _MAX_APERIODICITY) & is_active
    if is_trough.any():  # Noise and formants also cause troughs, but far from the speaker's median period.
        candidate_periods = np.arange(_MIN_PERIOD, _MAX_PERIOD)
        voiced_trough_indices = _select_troughs(is_trough, center)[is_trough.any(axis=1)]
        median_period = np.median(candidate_periods[voiced_trough_indices])
        is_trough &= np.abs(np.log(candidate_periods / median_period)) < _MAX_LOG_PERIOD_RATIO

    trough_indices = _select_troughs(is_trough, center)
    selected = np.arange(len(center)), trough_indices
    curvature = np.maximum(left[selected] - 2 * center[selected] + right[selected], 1e-9)
    parabolic_offsets = np.clip((left[selected] - right[selected]) / (2 * curvature), -1, 1)
    periods = _MIN_PERIOD + trough_indices + parabolic_offsets
    f0_hz = np.where(is_trough[selected], ENCODER_SAMPLE_RATE / periods, 0)
    return np.asarray(scipy.ndimage.median_filter(f0_hz, 3), np.float32)


def _compute_aperiodicity(waveform: Floats, hop_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative mean normalized difference (frames, lags), and the window energy (frames, 1) at lag 0."""
    frame_length = _WINDOW_LENGTH + _MAX_PERIOD
    padded = np.pad(waveform, (frame_length // 2, frame_length - frame_length // 2))
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_length)[::hop_length]
    fft_length = scipy.fft.next_fast_len(frame_length, real=True)
    cross_spectra = scipy.fft.rfft(frames, fft_length) * scipy.fft.rfft(frames[:, :_WINDOW_LENGTH], fft_length).conj()
    autocorrelation = scipy.fft.irfft(cross_spectra, fft_length)[:, : _MAX_PERIOD + 1]
    cumulative_energy = np.pad(np.cumsum(frames**2, axis=1), ((0, 0), (1, 0)))
    window_energies = cumulative_energy[:, _WINDOW_LENGTH:] - cumulative_energy[:, :-_WINDOW_LENGTH]
    difference = np.maximum(window_energies[:, :1] + window_energies - 2 * autocorrelation, 1e-12)  # Eq. 7
    aperiodicity = difference * np.arange(_MAX_PERIOD + 1) / np.cumsum(difference, axis=1)  # Eq. 8
    return aperiodicity, window_energies[:, :1]


def _select_troughs(is_trough: np.ndarray, aperiodicity: np.ndarray) -> np.ndarray:
    """Return the index of each frame's first trough within `_TROUGH_TOLERANCE` of its lowest.

    The lowest trough itself may be at a multiple of the period.
    """
    min_aperiodicity = np.where(is_trough, aperiodicity, 1).min(axis=1, keepdims=True)
    return np.asarray((is_trough & (aperiodicity < min_aperiodicity + _TROUGH_TOLERANCE)).argmax(axis=1))


def normalize_log_f0(f0_hz: Floats) -> Floats:
    """Return the log of `f0_hz` (frames,) with mean 0 and variance 1 over the voiced frames, and 0 in the others."""
    is_voiced = f0_hz > 0
    normalized = np.zeros_like(f0_hz)
    if is_voiced.any():
        log_f0 = np.log(f0_hz[is_voiced])
        normalized[is_voiced] = (log_f0 - log_f0.mean()) / (log_f0.std() + 1e-6)
    return normalized
