"""Progress and cancellation of a job. Both act at the same points: wherever a unit of work is reported."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamguard.errors import StreamGuardError

# The weights of a recording's phases in its progress. They add up to 1.
ANALYSIS_WEIGHT, RENDERING_WEIGHT, SCORING_WEIGHT = 0.8, 0.1, 0.1
_MAX_UNFINISHED_FRACTION = 0.99
_LOCK_POLL_INTERVAL_S = 0.1

FractionCallback = Callable[[float], object]


class JobCancelledError(StreamGuardError):
    """The job's `cancel_event` was set."""


class JobProgress:
    """Sums the increments of a job's threads, and passes the total to `callback`, one call at a time.

    As a context manager it reports 1 on success. After its exit it never calls `callback`, and `advance` raises, which
    stops the threads that outlive a failed job.
    """

    def __init__(self, callback: FractionCallback | None, cancel_event: threading.Event | None) -> None:
        self._callback, self._cancel_event = callback, cancel_event
        self._lock, self._has_ended = threading.Lock(), False
        self._total, self._reported_fraction = 0.0, -1.0

    def __enter__(self) -> "JobProgress":
        self.advance(0)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._has_ended = True
            if self._callback and error_type is None:
                self._callback(1.0)

    def advance(self, increment: float) -> None:
        """Add `increment`, a fraction of the job. It is negative if work must be repeated.

        Raises:
            JobCancelledError: The job was cancelled, or has ended.
        """
        with self._lock:
            self._raise_if_cancelled()
            self._total += increment
            fraction = float(min(self._total, _MAX_UNFINISHED_FRACTION))
            if self._callback and fraction > self._reported_fraction:
                self._reported_fraction = fraction
                self._callback(fraction)
                self._raise_if_cancelled()

    def create_phase(self, weight: float) -> Callable[[float], None]:
        """Return an `advance` for increments of a phase that is the fraction `weight` of the job."""
        return lambda increment: self.advance(weight * increment)

    @contextmanager
    def hold_lock(self, lock: "threading.Lock") -> Iterator[None]:
        """Like `with lock`, but the wait can be cancelled."""
        while not lock.acquire(timeout=_LOCK_POLL_INTERVAL_S):
            self._raise_if_cancelled()
        try:
            yield
        finally:
            lock.release()

    def _raise_if_cancelled(self) -> None:
        if self._has_ended or (self._cancel_event and self._cancel_event.is_set()):
            raise JobCancelledError("the job was cancelled")
