"""Sizes the queue of a playback stream on a sound server, which is the only buffer between capture and playback.

The queue must outlast the longest interval between two writes. Late blocks arrive merged, so their size measures that
interval. The target length is two blocks on an idle machine, and grows when blocks are often late, which is usually
before the first underrun. The length is adjusted by resampling, which also absorbs the drift between the two clocks.
"""

import heapq
from collections import deque
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np
from streamguard_kernels.jit import Floats
from streamguard_kernels.resampling import make_resampling_filters, resample_fractional

from streamguard.streaming.ring_buffer import RingBuffer

MAX_TARGET_S = 0.12  # A longer interval between writes is a stall: its backlog is dropped, and the target stays.

_MARGIN_S = 0.001
_HISTORY_S = 30
# Lateness under load has a long tail, so the target is a multiple of the lateness that several intervals reached.
_JITTER_RANK, _JITTER_FACTOR = 4, 10
_CONTROL_INTERVAL_S, _CONTROL_TIME_S = 0.25, 1
_MAX_GROWTH_RATE, _MAX_SHRINK_RATE = 0.02, 0.01  # seconds per second; 0.01 shifts the pitch by 17 cents
_MAX_QUEUED_S = 2 * MAX_TARGET_S
_RECOVERY_S = 0.25  # A stall's backlog arrives in several parts, within this time.
_MAX_BACKLOG_S = 0.03  # Less is left to the resampler, which causes no discontinuity.


class _Interval(NamedTuple):
    """The statistics of one control interval."""

    mean_block_s: float
    max_block_s: float
    max_drain_s: float  # The most that was played between two writes.
    has_underrun: bool = False


class PlaybackQueue:
    """Turns each captured block into the samples to write. Time is counted in captured audio.

    Args:
        sample_rate: Of both streams, in Hz.
        block_size: The number of samples that the server is asked to transfer at a time.
        min_target_s: A lower bound on the target length. `MAX_TARGET_S` makes the delay constant.

    Attributes:
        delay_s: The mean length of the queue after a write.
    """

    def __init__(self, sample_rate: int, block_size: int, min_target_s: float = 0) -> None:
        self._sample_rate, self._block_s, self._min_target_s = sample_rate, block_size / sample_rate, min_target_s
        self._ring_buffer = RingBuffer.from_capacity(sample_rate)
        self._filters = make_resampling_filters(1)
        self._read_position, self._resampling_ratio = 0.0, 1.0
        self._history = deque[_Interval](maxlen=round(_HISTORY_S / _CONTROL_INTERVAL_S))
        self._recovery_left_s = _RECOVERY_S
        self._is_started = False
        self._start_interval()
        self.delay_s = self._target_s = self._compute_target_s()
        # Compile the kernel here rather than at the first block.
        resample_fractional(self._ring_buffer.samples, 0.0, 1.0, self._filters, np.zeros(1, np.float32))

    def schedule_block(self, block: Floats, queued_count: int, *, has_underrun: bool) -> tuple[Floats, bool]:
        """Return the samples to write for `block`, (samples,), and whether playback is continuous.

        Args:
            block: All that was captured since the last call.
            queued_count: The number of samples that are still queued on the server.
            has_underrun: Whether the queue ran empty since the last call.
        """
        block_s, queued_s = len(block) / self._sample_rate, queued_count / self._sample_rate
        samples = self._resample_block(block[-self._sample_rate // 2 :])
        is_stall = block_s > MAX_TARGET_S or queued_s + block_s > _MAX_QUEUED_S
        dropped_count = 0
        if is_stall or self._recovery_left_s > 0:
            if is_stall:
                self._record_stall(has_underrun=has_underrun)
            self._recovery_left_s = _RECOVERY_S if is_stall else self._recovery_left_s - block_s
            self._resampling_ratio = 1.0
            self._start_interval()
            excess_s = queued_s + len(samples) / self._sample_rate - self._target_s
            if excess_s > (_MAX_BACKLOG_S if self._is_started else 0):
                dropped_count = round(excess_s * self._sample_rate)
        else:
            self._update_controller(block_s, queued_s, has_underrun=has_underrun)
        samples = samples[dropped_count:]
        if has_underrun or not self._is_started:  # Refilling at once prolongs the gap, and prevents the next one.
            missing_count = round(self._target_s * self._sample_rate) - queued_count - len(samples)
            samples = np.pad(samples, (max(missing_count, 0), 0))
            self._is_started = True
        return samples, not (has_underrun or dropped_count)

    def _record_stall(self, *, has_underrun: bool) -> None:
        if self._history and self._history[-1].has_underrun:  # That was the first part of this stall's backlog.
            self._history.pop()
        if has_underrun and self._recovery_left_s > 0:  # Consecutive stalls are an overload.
            self._history.append(_Interval(self._block_s, self._block_s, MAX_TARGET_S))
        self._target_s = self._compute_target_s()

    def _resample_block(self, block: Floats) -> Floats:
        self._ring_buffer.write_samples(block)
        available_count = self._ring_buffer.write_position - self._read_position - self._filters.shape[1]
        samples = np.empty(max(int(available_count / self._resampling_ratio), 0), np.float32)
        resample_fractional(
            self._ring_buffer.samples, self._read_position, self._resampling_ratio, self._filters, samples
        )
        self._read_position += len(samples) * self._resampling_ratio
        return samples

    def _start_interval(self) -> None:
        self._lengths_s: list[float] = []
        self._elapsed_s = self._max_block_s = 0.0
        self._min_queued_s = _MAX_QUEUED_S

    def _update_controller(self, block_s: float, queued_s: float, *, has_underrun: bool) -> None:
        """Update the target and the resampling ratio once per control interval, and at an underrun."""
        self._lengths_s.append(queued_s + block_s)
        self._elapsed_s += block_s
        self._max_block_s, self._min_queued_s = max(self._max_block_s, block_s), min(self._min_queued_s, queued_s)
        if self._elapsed_s < _CONTROL_INTERVAL_S and not has_underrun:
            return
        self.delay_s = fmean(self._lengths_s)
        # The second term exceeds the first if the output device takes larger blocks than the input device delivers.
        max_drain_s = max(self._max_block_s, self.delay_s - self._min_queued_s)
        if has_underrun:  # An empty queue shows only that more was needed, and not how much.
            max_drain_s = max(max_drain_s, 2 * self._target_s)
        mean_block_s = self._elapsed_s / len(self._lengths_s)
        self._history.append(_Interval(mean_block_s, self._max_block_s, max_drain_s, has_underrun))
        self._target_s = self._compute_target_s()
        correction = 0 if has_underrun else (self.delay_s - self._target_s) / _CONTROL_TIME_S
        self._resampling_ratio = 1 + min(max(correction, -_MAX_GROWTH_RATE), _MAX_SHRINK_RATE)
        self._start_interval()

    def _compute_target_s(self) -> float:
        mean_blocks_s, max_blocks_s, max_drains_s, _ = zip(*self._history or [_Interval(0, 0, 0)], strict=True)
        # A server may not grant the requested block size.
        block_s: float = max(median_low(mean_blocks_s), self._block_s)
        frequent_max_block_s: float = heapq.nlargest(_JITTER_RANK, [*max_blocks_s, *[block_s] * _JITTER_RANK])[-1]
        jitter_s = max(frequent_max_block_s - block_s - _MARGIN_S, 0)
        target_s = max(2 * block_s + _JITTER_FACTOR * jitter_s, *max_drains_s) + _MARGIN_S
        return min(max(target_s, self._min_target_s), MAX_TARGET_S)
