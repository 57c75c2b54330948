"""Peak limiting with one gain for all channels, and true peak detection."""

import numpy as np

from streamguard_kernels.jit import Floats, kernel, realtime_kernel

_CEILING_MARGIN = 1 - 2 / 32768  # Keeps a limited peak below the ceiling, which may be full scale.


@realtime_kernel
def limit_peaks(
    audio: Floats,
    min_peaks: Floats,
    ceiling: float,
    release_factor: float,
    delay_line: Floats,
    scheduled_reductions: Floats,
    write_index: int,
    reduction: float,
    out: Floats,
) -> tuple[int, float]:
    """Limit every sample to `ceiling`, with a look-ahead of `len(delay_line) - 1` samples.

    Args:
        audio, out: (samples, channels). They may be the same array.
        min_peaks: (samples,), a lower bound on the peak detected at each sample.
        release_factor: Multiplies the gain reduction at each sample.
        delay_line: (ring_length, channels), a ring buffer of input samples, initially zero.
        scheduled_reductions: (ring_length,), the gain reduction required for each of them, initially zero.
        reduction: The current gain reduction, which is one minus the gain.

    Returns:
        The updated `write_index` and `reduction`.
    """
    ring_length, channel_count = delay_line.shape
    bound = np.float32(ceiling)
    for n in range(audio.shape[0]):
        peak = min_peaks[n]
        for channel in range(channel_count):
            delay_line[write_index, channel] = audio[n, channel]
            peak = max(peak, abs(audio[n, channel]))
        if peak > ceiling:
            # Ramp the gain down over the buffered samples, so that the peak is attenuated without a click.
            for age in range(ring_length):
                index = write_index - age
                scheduled_reductions[index] = max(
                    scheduled_reductions[index], (1 - _CEILING_MARGIN * ceiling / peak) * (1 - age / ring_length)
                )
        write_index = write_index + 1 if write_index + 1 < ring_length else 0
        reduction = max(reduction * release_factor if reduction > 1e-9 else 0.0, scheduled_reductions[write_index])
        scheduled_reductions[write_index] = 0
        for channel in range(channel_count):
            out[n, channel] = min(max(np.float32(delay_line[write_index, channel] * (1 - reduction)), -bound), bound)
    return write_index, reduction


@kernel
def accumulate_true_peaks(audio: Floats, filters: Floats, skip_threshold: float, scratch: Floats, out: Floats) -> None:
    """Raise each element of `out` to the largest oversampled magnitude of any channel at that sample.

    Args:
        audio: (channels, samples + taps - 1).
        filters: (phases, taps), the oversampling filters.
        skip_threshold: A block in which no sample exceeds this magnitude is skipped.
        scratch: Working memory, whose length is the block length.
        out: (samples,), aligned with the filters' centers.
    """
    tap_count = filters.shape[1]
    for channel in range(audio.shape[0]):
        for start in range(0, out.size, scratch.size):
            block = audio[channel, start : start + scratch.size + tap_count - 1]
            peaks = out[start : start + scratch.size]
            exceeding_count = 0
            for n in range(block.size):  # Explicit loops: numba takes seconds to compile numpy's reductions.
                exceeding_count += abs(block[n]) > skip_threshold
            for phase in range(filters.shape[0] if exceeding_count else 0):
                for n in range(peaks.size):
                    scratch[n] = 0
                for tap in range(tap_count):
                    shifted, weight = block[tap:], filters[phase, tap]
                    for n in range(peaks.size):
                        scratch[n] += weight * shifted[n]
                for n in range(peaks.size):
                    peaks[n] = max(peaks[n], abs(scratch[n]))
