"""VoicePrivacy's baseline B2 (Patino et al., 2021): the angle of each LPC pole is raised to the McAdams coefficient."""

import numpy as np
import scipy.signal
from streamguard_kernels.jit import Floats

_FRAME_LENGTH, _HOP_LENGTH, _LPC_ORDER = 320, 160, 20


def apply_mcadams(speech: Floats, coefficient: float) -> Floats:
    """Return mono `speech` at 16 kHz with its formants warped. A `coefficient` of 1 leaves it unchanged.

    Each frame keeps its energy, because the warped filter can have a far higher gain than the original.
    """
    window = np.sqrt(scipy.signal.get_window("hann", _FRAME_LENGTH))
    padded = np.pad(speech, (_HOP_LENGTH, _FRAME_LENGTH))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME_LENGTH)[::_HOP_LENGTH] * window
    lpc_coefficients = _compute_lpc(frames)
    warped_poles = _warp_poles(_find_poles(lpc_coefficients), coefficient)
    output = np.zeros_like(padded)
    for index, frame in enumerate(frames):
        numerator, denominator = np.append(1, -lpc_coefficients[index]), np.poly(warped_poles[index]).real
        filtered = scipy.signal.lfilter(numerator, denominator, frame)
        gain = np.linalg.norm(frame) / (np.linalg.norm(filtered) + 1e-20)
        start = index * _HOP_LENGTH
        output[start : start + _FRAME_LENGTH] += filtered * gain * window
    return output[_HOP_LENGTH : _HOP_LENGTH + len(speech)]


def _compute_lpc(frames: np.ndarray) -> np.ndarray:
    """Return the predictor coefficients (frames, 1, order) of windowed `frames`, by the autocorrelation method."""
    power = np.abs(np.fft.rfft(frames, 2 * _FRAME_LENGTH)) ** 2
    autocorrelation = np.fft.irfft(power)[:, : _LPC_ORDER + 1]
    autocorrelation[:, 0] = autocorrelation[:, 0] * (1 + 1e-9) + 1e-20  # Keeps silent frames nonsingular.
    lags = np.abs(np.arange(_LPC_ORDER)[:, None] - np.arange(_LPC_ORDER))
    return np.linalg.solve(autocorrelation[:, lags], autocorrelation[:, 1:, None]).transpose(0, 2, 1)


def _find_poles(lpc_coefficients: np.ndarray) -> np.ndarray:
    """Return the poles (frames, order) as the eigenvalues of each frame's companion matrix."""
    shift_rows = np.broadcast_to(np.eye(_LPC_ORDER)[:-1], (len(lpc_coefficients), _LPC_ORDER - 1, _LPC_ORDER))
    return np.linalg.eigvals(np.concatenate([lpc_coefficients, shift_rows], axis=1))


def _warp_poles(poles: np.ndarray, coefficient: float) -> np.ndarray:
    angles = np.sign(poles.imag) * np.abs(np.angle(poles)) ** coefficient
    return np.where(poles.imag != 0, np.abs(poles) * np.exp(1j * angles), poles)
