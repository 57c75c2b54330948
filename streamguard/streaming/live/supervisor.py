"""Keeps one worker process running by restarting it after a failure."""

from collections.abc import Callable
from typing import Any

from streamguard.errors import StreamGuardError
from streamguard.runtime.worker_process import WorkerProcess

STARTING = "starting"  # the problem until a worker's first message

_STARTUP_TIMEOUT_S = 120
_RESTART_DELAY_S = 1


class ProcessSupervisor:
    """A worker is ready from its first message. All times are in seconds on the monotonic clock.

    Attributes:
        worker: The current process, or None until the next start.
        problem: Why the worker is not ready, or None if it is.
        ready_time: When the current worker became ready.
        last_message_time: When it last sent a message.
    """

    def __init__(self, start_worker: Callable[[], WorkerProcess]) -> None:
        self._start_worker = start_worker
        self.worker: WorkerProcess | None = None
        self.problem: str | None = STARTING
        self.ready_time = self.last_message_time = 0.0
        self._start_time = self._restart_time = 0.0
        self._has_been_ready = False

    def poll_worker(self, now: float) -> list[Any]:
        """Start the worker if that is due, and return its new messages.

        Raises:
            StreamGuardError: It failed before any worker was ready, which a restart is unlikely to fix.
        """
        if self.worker is None:
            if now >= self._restart_time:
                self.worker, self._start_time = self._start_worker(), now
            return []
        try:
            messages = self.worker.poll_messages()
            if self.problem and now - self._start_time > _STARTUP_TIMEOUT_S:
                raise StreamGuardError("the stream does not start")
        except StreamGuardError as error:
            if not self._has_been_ready:
                raise
            self.stop_worker(str(error), now)
            return []
        if messages:
            if self.problem:
                self.ready_time = now
            self.problem = None
            self.last_message_time = now
            self._has_been_ready = True
        return messages

    def stop_worker(self, problem: str, now: float) -> None:
        """Kill the worker because of `problem`, and schedule a restart."""
        if self.worker:
            self.worker.stop()
        self.worker = None
        self.problem = problem
        self._restart_time = now + _RESTART_DELAY_S
