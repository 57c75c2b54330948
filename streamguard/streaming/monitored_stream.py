"""Queues excerpts of one stream for a monitor worker, and accounts for all sound that was not scored."""

import copy
import itertools
import threading
from collections import deque
from contextlib import suppress

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import MIN_SIGNAL_RMS
from streamguard.errors import UsageError
from streamguard.runtime.device_setting import get_requested_device
from streamguard.scoring.report import format_spans
from streamguard.scoring.segments import merge_spans
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.excerpt_splitter import ExcerptSplitter
from streamguard.streaming.monitor import MonitorResult
from streamguard.streaming.monitor_report import MonitorReport
from streamguard.streaming.monitor_server import Excerpt
from streamguard.streaming.monitor_worker import WORKER_POOL, WorkerStoppedError

EXCERPT_S = 3
_MAX_CURRENT_BACKLOG = 3  # excerpts. With more, the last verdict is too old to describe the stream.
_MAX_FAILURE_COUNT = 3  # in a row, after which the stream's excerpts are no longer sent
_MAX_UNPAIRED_S = 60  # by which one side may lead the other, beyond the latency
_stream_ids = itertools.count()


class MonitoredStream:
    """The implementation of `Monitor`. No method waits for the worker while it holds the lock."""

    def __init__(
        self, config: StreamConfig, sample_rate: int, channel_count: int, latency_samples: int, max_backlog_s: float
    ) -> None:
        self._config, self._sample_rate, self._latency_samples = config, sample_rate, latency_samples
        self._max_backlog = max(int(max_backlog_s // EXCERPT_S), 1)
        self._input = ExcerptSplitter(EXCERPT_S * sample_rate, channel_count)
        self._output = ExcerptSplitter(EXCERPT_S * sample_rate, channel_count, latency_samples)
        self._condition = threading.Condition()
        self._report = MonitorReport(dict(config.unavailable_encoders))
        self._backlog = deque[Excerpt]()
        self._current_excerpt: Excerpt | None = None  # which the worker is scoring
        self._paired_count = 0  # samples
        self._has_signal = self._has_ended = self._is_flushed = self._is_closed = False
        # Only the worker's thread uses these.
        self._id, self._generation, self._failure_count = next(_stream_ids), -1, 0
        self._worker = WORKER_POOL.acquire_worker()

    def add_block(self, block: np.ndarray, *, is_output: bool) -> None:
        """Add `block` (samples, channels) to one side, and queue the excerpts that both sides have completed."""
        splitter, other = (self._output, self._input) if is_output else (self._input, self._output)
        with self._condition:
            if self._has_ended:
                raise UsageError("the monitor has been finished or closed")
            if splitter.sample_count - other.sample_count > _MAX_UNPAIRED_S * self._sample_rate + self._latency_samples:
                raise UsageError(
                    f"add_input and add_output must receive the same stream, but differ by over {_MAX_UNPAIRED_S} s"
                )
            splitter.add_block(block)
            self._queue_excerpts()

    def mark_unverified(self, cause: str) -> None:
        """Make the stream inconclusive from now on, unless its report is final. The first cause is kept."""
        with self._condition:
            if not self._report.is_final:
                self._report.unverified_cause = self._report.unverified_cause or cause

    def wait_for_capacity(self, timeout_s: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: len(self._backlog) < self._max_backlog, timeout_s)

    def get_report(self) -> MonitorReport:
        with self._condition:
            report = copy.deepcopy(self._report)
            report.duration_s = max(self._output.sample_count, 0) / self._sample_rate
            oldest = self._current_excerpt or next(iter(self._backlog), None)
            report.scored_until_s = (oldest.start if oldest else self._paired_count) / self._sample_rate
            is_late, has_signal = len(self._backlog) >= _MAX_CURRENT_BACKLOG, self._has_signal
        if report.unscored_at:
            report.unverified_cause = f"{report.unverified_cause} (at {format_spans(report.unscored_at)})"
        if report.unverified_cause:
            return report
        if is_late:
            report.unverified_cause = f"the monitor is {report.duration_s - report.scored_until_s:.0f} s behind"
        elif not (report.is_final or report.verdicts):
            report.unverified_cause = "no speech has been scored yet"
        elif has_signal and not report.speech_s:
            report.unverified_cause = "there was sound, but no speech was found"
        return report

    def finish(self, timeout_s: float) -> None:
        """Score the rest of the stream, and close it."""
        try:
            with self._condition:
                if not self._has_ended:
                    self._queue_remainder()
                    self._worker.submit_task(self._flush_speech)
                if not self._condition.wait_for(lambda: self._is_flushed or self._is_closed, timeout_s):
                    self.mark_unverified(f"the monitor did not finish within {timeout_s:g} s")
        finally:
            self.close()

    def close(self) -> None:
        with self._condition:
            if self._is_closed:
                return
            if not self._is_flushed:
                cause = "the monitor was closed before it finished"
                self.mark_unverified(cause)
                for excerpt in filter(None, (self._current_excerpt, *self._backlog)):
                    self._mark_unscored(excerpt, cause)
            self._backlog.clear()
            self._has_ended = self._is_closed = self._report.is_final = True
            self._condition.notify_all()
        self._worker.submit_task(self._release_scorer)
        WORKER_POOL.release_worker(self._worker)

    def close_later(self) -> None:
        """Like `close`, but it takes no lock, so the garbage collector may call it on any thread."""
        self._worker.submit_task(self.close)

    def _queue_excerpts(self) -> None:
        while self._input.excerpts and self._output.excerpts:
            output_audio = self._output.excerpts.popleft()
            input_audio = self._input.excerpts.popleft()[: len(output_audio)]
            excerpt = Excerpt(self._paired_count, input_audio, output_audio[: len(input_audio)])
            self._paired_count += len(input_audio)
            if not _has_signal(input_audio):
                continue
            self._has_signal = True
            self._backlog.append(excerpt)
            if len(self._backlog) > self._max_backlog and not self._has_ended:
                self._mark_unscored(self._backlog.popleft(), "the monitor fell behind, and dropped audio")
            else:
                self._worker.submit_task(self._score_next_excerpt)

    def _queue_remainder(self) -> None:
        self._has_ended = True
        # The last `latency_samples` of the input reach the output only if the caller flushes the processor.
        input_count, output_count = self._input.sample_count, self._output.sample_count
        if abs(input_count - output_count) > self._latency_samples:
            counts = f"{input_count} and {output_count + self._latency_samples}"
            self.mark_unverified(f"add_input and add_output received {counts} samples")
        self._input.flush()
        self._output.flush()
        self._queue_excerpts()

    def _mark_unscored(self, excerpt: Excerpt, cause: str) -> None:
        span = excerpt.start / self._sample_rate, self._get_end_s(excerpt)
        self._report.unscored_at = merge_spans([*self._report.unscored_at, span])
        self.mark_unverified(cause)

    def _get_end_s(self, excerpt: Excerpt) -> float:
        return (excerpt.start + len(excerpt.input_audio)) / self._sample_rate

    # The methods below run on the worker's thread.

    def _score_next_excerpt(self) -> None:
        with self._condition:
            if not self._backlog:
                return
            excerpt = self._current_excerpt = self._backlog.popleft()
            self._condition.notify_all()
        is_scored = self._request_reading(self._get_end_s(excerpt), "score_excerpt", excerpt)
        with self._condition:
            if not self._is_closed:
                self._current_excerpt = None
                if not is_scored:
                    self._mark_unscored(excerpt, "the output could not be scored")

    def _flush_speech(self) -> None:
        if self._generation >= 0 and not self._is_closed:
            self._request_reading(self._paired_count / self._sample_rate, "score_remaining_speech")
        with self._condition:
            self._is_flushed = True
            self._condition.notify_all()

    def _request_reading(self, end_s: float, method_name: str, *arguments: object) -> bool:
        """Add the worker's reading of the audio up to `end_s` to the report. Return whether that succeeded."""
        if self._failure_count >= _MAX_FAILURE_COUNT:
            return False
        try:
            self._open_scorer()
            reading: MonitorResult = self._worker.send_request(self._id, method_name, *arguments)
        except Exception as error:  # The thread serves other streams too.
            self._failure_count += 1
            self.mark_unverified(f"the output could not be scored: {error}")
            return False
        self._failure_count = 0
        with self._condition:
            if not self._is_closed:
                self._report.add_reading(reading, end_s)
                if reading.has_unscored_speech and self._report.verdicts:
                    self.mark_unverified("some of the speech was too short to score")
        return True

    def _open_scorer(self) -> None:
        generation = self._worker.get_generation()
        if generation == self._generation:
            return
        if self._generation >= 0:  # The last process held speech that it had not scored yet.
            self.mark_unverified("the output could not be scored: the monitor has stopped")
        unavailable_encoders = self._worker.send_request(
            self._id, "open_stream", self._config, self._sample_rate, get_requested_device()
        )
        self._generation = generation
        with self._condition:
            self._report.unavailable_encoders |= unavailable_encoders

    def _release_scorer(self) -> None:
        if self._generation == self._worker.get_generation():
            with suppress(WorkerStoppedError):
                self._worker.send_request(self._id, "close")


def _has_signal(audio: Floats) -> bool:
    """NaN counts as a signal, so that the rest of its excerpt is scored."""
    with np.errstate(invalid="ignore"):
        return not np.ptp(audio, axis=0).max() <= MIN_SIGNAL_RMS
