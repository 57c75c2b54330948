"""Polyphase resampling from a ring buffer, at a ratio that may change between calls."""

import numpy as np

from streamguard_kernels.jit import Floats, kernel

_PHASE_COUNT = 256
_ZERO_CROSSING_COUNT = 16
_KAISER_BETA = 9
_CUTOFF = 0.94  # A fraction of the lower rate's Nyquist frequency.


def make_resampling_filters(step: float) -> Floats:
    """Return Kaiser-windowed sinc filters (phases + 1, taps), one for each fractional position between two samples.

    Args:
        step: Input samples per output sample.
    """
    decimation = max(step, 1)
    radius = int(np.ceil(_ZERO_CROSSING_COUNT * decimation))
    offsets = np.arange(1 - radius, radius + 1) - np.linspace(0, 1, _PHASE_COUNT + 1)[:, None]
    window = np.i0(_KAISER_BETA * np.sqrt(1 - (offsets / radius) ** 2))
    filters = np.sinc(offsets * _CUTOFF / decimation) * window
    return np.asarray(filters / filters.sum(axis=1, keepdims=True), np.float32)


@kernel
def resample_fractional(ring: Floats, position: float, step: float, filters: Floats, out: Floats) -> None:
    """Fill `out` (samples,) from the mono ring buffer `ring`, interpolating linearly between filter phases.

    Output sample n reads `filters.shape[1]` input samples from index `position + n * step`, modulo the ring's length.
    """
    tap_count = filters.shape[1]
    for n in range(out.size):
        integer_position, fraction = divmod(position + n * step, 1.0)
        phase, upper_weight = divmod(fraction * _PHASE_COUNT, 1.0)
        lower_filter, upper_filter = filters[int(phase)], filters[int(phase) + 1]
        start = int(integer_position) % ring.size
        lower_sum = upper_sum = np.float32(0)
        for tap in range(tap_count):
            index = start + tap
            sample = ring[index if index < ring.size else index - ring.size]
            lower_sum += sample * lower_filter[tap]
            upper_sum += sample * upper_filter[tap]
        out[n] = lower_sum + (upper_sum - lower_sum) * upper_weight
