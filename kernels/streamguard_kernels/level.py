"""Invalid samples, and spectral power and its peak, which represents the playback level in Eq. 5 of Voice Guard."""

import numpy as np
from numpy.typing import NDArray

from streamguard_kernels.jit import Floats, Ints, realtime_kernel, subroutine


@realtime_kernel
def compute_spectral_power(spectra: NDArray[np.complex64], out: Floats) -> None:
    """Write the squared magnitudes of the first bins of `spectra` (rows, fft_bins) to `out` (rows, bins)."""
    for t in range(spectra.shape[0]):
        for k in range(out.shape[1]):
            out[t, k] = spectra[t, k].real ** 2 + spectra[t, k].imag ** 2


@realtime_kernel
def track_peak(power: Floats, peak: float, release_factor: float, min_peak: float, out: Floats) -> float:
    """Track the peak power causally, with instant attack, and return the updated `peak`.

    Args:
        power: (stft_frames, channels, bins).
        release_factor: Multiplies the peak in each frame, down to `min_peak`.
        out: (stft_frames, channels), receives each frame's peak, which is equal across channels.
    """
    for t in range(power.shape[0]):
        peak = max(peak * release_factor, min_peak)
        for channel in range(power.shape[1]):
            for k in range(power.shape[2]):
                peak = max(peak, power[t, channel, k])
        for channel in range(power.shape[1]):
            out[t, channel] = peak
    return peak


@subroutine
def normalize_peak(
    power: Floats, peak: float, release_factor: float, min_peak: float, max_peak: float, max_boost: float
) -> float:
    """Scale `power` (bins,) in place so that its causal peak lies between `min_peak` and `max_peak`.

    The peak has instant attack, and decays by `release_factor` in each call. Returns the updated `peak`.
    """
    peak = max(peak * release_factor, min_peak / max_boost)
    for k in range(power.size):
        peak = max(peak, power[k])
    scale = np.float32(min(max(peak, min_peak), max_peak) / peak)
    for k in range(power.size):
        power[k] *= scale
    return peak


@subroutine
def interpolate_power(power: Floats, lower_indices: Ints, weights: Floats, out: Floats) -> None:
    """Sum the channels of `power` (stft_frames, channels, bins), and interpolate linearly to other frequencies.

    Args:
        lower_indices: (output_bins,), the input bin below each output bin.
        weights: (output_bins, 2), the weights of that input bin and the next.
        out: (stft_frames, output_bins).
    """
    for t in range(power.shape[0]):
        for k in range(lower_indices.size):
            out[t, k] = 0
        for channel in range(power.shape[1]):
            row = power[t, channel]
            for k in range(lower_indices.size):
                out[t, k] += weights[k, 0] * row[lower_indices[k]] + weights[k, 1] * row[lower_indices[k] + 1]


@realtime_kernel
def zero_samples_above(samples: Floats, max_magnitude: float) -> None:
    """Set each of `samples` (samples,) to 0 that is NaN or exceeds `max_magnitude`."""
    for n in range(samples.size):
        samples[n] = samples[n] if abs(samples[n]) <= np.float32(max_magnitude) else np.float32(0)
