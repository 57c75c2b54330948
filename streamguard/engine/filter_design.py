"""Formulas shared by filter banks and interpolators."""

import numpy as np
from streamguard_kernels.jit import Elementwise, Floats, subroutine

_MEL_BREAK_HZ = 700


@subroutine
def hz_to_mel(frequency_hz: Elementwise) -> Elementwise:
    """Convert to the HTK mel scale, without its factor of 1127, which cancels in a filter bank."""
    return np.log1p(frequency_hz / _MEL_BREAK_HZ)


@subroutine
def mel_to_hz(mel: Elementwise) -> Elementwise:
    """Invert `hz_to_mel`."""
    return _MEL_BREAK_HZ * np.expm1(mel)


def make_windowed_sinc(offsets: np.ndarray, cutoff: float = 1) -> Floats:
    """Return a polyphase bank of Hann-windowed sinc low-pass filters.

    Args:
        offsets: (phases, taps), each tap's distance from the interpolated position, in samples.
        cutoff: A fraction of the Nyquist frequency.
    """
    tap_count = offsets.shape[-1]
    window = np.cos(np.pi * offsets / tap_count) ** 2
    return np.asarray(cutoff * np.sinc(cutoff * offsets) * window, np.float32)
