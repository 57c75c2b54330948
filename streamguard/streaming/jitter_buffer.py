"""An adaptive jitter buffer between two devices with independent clocks.

Headroom is the audio that is still buffered after a read. A proportional-integral controller adjusts the resampling
ratio to hold its minimum at a target, so clock drift causes neither underruns nor a growing delay.
"""

import math

from streamguard_kernels.jit import Floats
from streamguard_kernels.resampling import make_resampling_filters, resample_fractional

from streamguard.streaming.ring_buffer import RingBuffer

_CAPACITY_S = 2
_TARGET_HEADROOM_S = 0.015
_CONTROL_INTERVAL_S = 0.5  # The minimum over this interval is controlled, because devices deliver in bursts.
_MAX_SUSTAINED_BACKLOG_S = 0.04  # More excess headroom is skipped once it has lasted a control interval.
_MAX_BACKLOG_S = 0.25  # More excess headroom is skipped immediately.
_PROPORTIONAL_TIME_S, _INTEGRAL_TIME_S = 10, 60
_MAX_RATE_CORRECTION = 0.002  # 3.5 cents of pitch, and several times the drift of real clocks


class JitterBuffer:
    """One thread writes mono samples to `ring_buffer`, and another calls `read_block`. Rates are in Hz."""

    def __init__(self, input_rate: int, output_rate: int) -> None:
        self.ring_buffer = RingBuffer.from_capacity(_CAPACITY_S * input_rate)
        self._input_rate, self._output_rate = input_rate, output_rate
        self._filters = make_resampling_filters(input_rate / output_rate)
        self._read_position = 0.0
        self._is_prebuffering = True
        self._estimated_drift = self._rate_correction = 0.0
        self._min_headroom_s, self._interval_elapsed_s = math.inf, 0.0
        # Compile the kernel here rather than in the first audio callback.
        samples = self.ring_buffer.samples
        resample_fractional(samples, 0.0, 1.0, self._filters, samples[:1].copy())

    @property
    def delay_s(self) -> float:
        """The duration of the buffered audio."""
        return (self.ring_buffer.write_position - self._read_position) / self._input_rate

    def read_block(self, output: Floats) -> bool:
        """Fill `output`, (samples,), at the output rate. It is silence from an underrun until the buffer has refilled.

        Returns:
            False if this block starts a discontinuity: an underrun, or a skipped backlog.
        """
        resampling_ratio = self._resampling_ratio
        headroom_s = self._compute_headroom_s(len(output))
        required_headroom_s = _TARGET_HEADROOM_S if self._is_prebuffering else 0
        if headroom_s < required_headroom_s:
            output[:] = 0
            was_prebuffering, self._is_prebuffering = self._is_prebuffering, True
            return was_prebuffering
        self._is_prebuffering = False
        if headroom_s > _TARGET_HEADROOM_S + _MAX_BACKLOG_S:
            skipped_s = headroom_s - _TARGET_HEADROOM_S
        else:
            skipped_s = self._update_controller(headroom_s, len(output))
        self._read_position += skipped_s * self._input_rate
        resample_fractional(self.ring_buffer.samples, self._read_position, resampling_ratio, self._filters, output)
        self._read_position += len(output) * resampling_ratio
        return not skipped_s

    @property
    def _resampling_ratio(self) -> float:
        """Input samples per output sample."""
        return self._input_rate / self._output_rate * (1 + self._rate_correction)

    def _compute_headroom_s(self, sample_count: int) -> float:
        required_input_count = sample_count * self._resampling_ratio + int(self._filters.shape[1])
        return self.delay_s - required_input_count / self._input_rate

    def _update_controller(self, headroom_s: float, sample_count: int) -> float:
        """Update the rate correction once per control interval. Return the backlog to skip, in seconds."""
        self._min_headroom_s = min(self._min_headroom_s, headroom_s)
        self._interval_elapsed_s += sample_count / self._output_rate
        if self._interval_elapsed_s < _CONTROL_INTERVAL_S:
            return 0
        excess_s = self._min_headroom_s - _TARGET_HEADROOM_S
        self._min_headroom_s, self._interval_elapsed_s = math.inf, 0.0
        if excess_s > _MAX_SUSTAINED_BACKLOG_S:
            return excess_s
        proportional_term = excess_s / _PROPORTIONAL_TIME_S
        integral_step = proportional_term * _CONTROL_INTERVAL_S / _INTEGRAL_TIME_S
        self._estimated_drift = _clamp_correction(self._estimated_drift + integral_step)
        self._rate_correction = _clamp_correction(self._estimated_drift + proportional_term)
        return 0


def _clamp_correction(correction: float) -> float:
    return min(max(correction, -_MAX_RATE_CORRECTION), _MAX_RATE_CORRECTION)
