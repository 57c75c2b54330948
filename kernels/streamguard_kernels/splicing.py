"""Pitch shifting by a variable-rate delay line, spliced at maxima of the waveform's autocorrelation."""

import math

import numpy as np

from streamguard_kernels.jit import Floats, kernel


@kernel
def _find_best_jump(delay_line: Floats, end: int, direction: int, min_jump: int, max_jump: int) -> int:
    """Return the signed delay change that maximizes normalized correlation with the `max_jump` samples before `end`."""
    best_jump, best_score = max_jump, np.float32(0)
    for jump in range(min_jump, max_jump + 1):
        correlation, energy = np.float32(0), np.float32(1e-20)
        for channel in range(delay_line.shape[0]):
            reference = delay_line[channel, end - max_jump :]
            candidate = delay_line[channel, end - max_jump - direction * jump :]
            for n in range(max_jump):
                correlation += reference[n] * candidate[n]
                energy += candidate[n] * candidate[n]
        if correlation / math.sqrt(energy) > best_score:
            best_jump, best_score = jump, np.float32(correlation / math.sqrt(energy))
    return direction * best_jump


@kernel
def _interpolate_sample(samples: Floats, start: int, taps: Floats) -> float:
    total, window = np.float32(0), samples[start:]
    for n in range(taps.size):
        total += window[n] * taps[n]
    return float(total)


@kernel
def shift_pitch(
    delay_line: Floats,
    ratio: float,
    filters: Floats,
    crossfade_length: int,
    min_jump: int,
    max_jump: int,
    state: np.ndarray,
    out: Floats,
) -> None:
    """Read `delay_line` at `ratio` times its sample rate, and splice to keep the delay bounded.

    Args:
        delay_line: (channels, history_length + samples).
        filters: (phases, taps), the interpolation filters.
        crossfade_length: The duration of a splice, in samples.
        min_jump, max_jump: The range of a splice's delay change, in samples.
        state: (3,) float64: the delay, the last jump and the remaining crossfade length. Keep it between calls.
        out: (samples, channels).
    """
    phase_count, tap_count = filters.shape
    history_length = delay_line.shape[1] - out.shape[0]
    delay, jump, fade_remaining = state[0], int(state[1]), int(state[2])
    for t in range(out.shape[0]):
        write_index = history_length + t + 1
        delay += 1 - ratio
        if not fade_remaining and (delay < (ratio - 1) * (crossfade_length + 2) if ratio > 1 else delay > max_jump + 1):
            end = write_index if ratio > 1 else write_index - max_jump
            jump = _find_best_jump(delay_line, end, 1 if ratio > 1 else -1, min_jump, max_jump)
            fade_remaining = crossfade_length
            delay += jump
        start = write_index - tap_count - int(delay)
        phase = int((delay - int(delay)) * phase_count)
        fade_out_gain = math.sin(math.pi / 2 * fade_remaining / (crossfade_length + 1)) ** 2
        for channel in range(out.shape[1]):
            sample = _interpolate_sample(delay_line[channel], start, filters[phase])
            if fade_remaining:
                fade_out_sample = _interpolate_sample(delay_line[channel], start + jump, filters[phase])
                sample += fade_out_gain * (fade_out_sample - sample)
            out[t, channel] = sample
        fade_remaining = max(fade_remaining - 1, 0)
    state[0], state[1], state[2] = delay, jump, fade_remaining
