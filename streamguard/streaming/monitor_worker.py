"""The pool of worker processes that all monitors share.

Scoring runs in another process so that it never holds the GIL of an audio thread. It is not a `WorkerProcess`, because
`multiprocessing` would run the caller's main module again, and would keep the interpreter from exiting.
"""

import atexit
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from streamguard.errors import StreamGuardError
from streamguard.runtime.parallel import get_cpu_count

_REQUEST_TIMEOUT_S = 180  # A first run exports and calibrates the encoders.
_IDLE_TIMEOUT_S = 60  # A process outlives its last stream, so that the next need not wait a second for another.
_STREAMS_PER_WORKER = 8  # before another worker starts, if there is a core for it


class WorkerStoppedError(StreamGuardError):
    """The process has exited or timed out, and its streams' state is lost."""


class MonitorWorker:
    """One thread that runs submitted tasks in order, and one process, which starts with the first request."""

    def __init__(self) -> None:
        self.stream_count = 0
        self._tasks = queue.SimpleQueue[Callable[[], None]]()
        self._process: subprocess.Popen[bytes] | None = None
        self._generation = 0
        threading.Thread(target=self._run_tasks, name="streamguard-monitor", daemon=True).start()

    def submit_task(self, task: Callable[[], None]) -> None:
        """Queue `task` for the worker's thread. This never blocks, and a finalizer may call it."""
        self._tasks.put(task)

    def send_request(self, stream_id: int, method_name: str, *arguments: object) -> Any:
        """From a task, call a method of the stream's `StreamScorer`, and return its result.

        Raises:
            WorkerStoppedError: The next request starts a new process.
            StreamGuardError: The method raised an exception.
        """
        try:
            process = self._ensure_process()
            assert process.stdin and process.stdout
            watchdog = threading.Timer(_REQUEST_TIMEOUT_S, process.kill)
            watchdog.daemon = True
            watchdog.start()
            try:
                pickle.dump((stream_id, method_name, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                reply = pickle.load(process.stdout)
            finally:
                watchdog.cancel()
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self._discard_process()
            raise WorkerStoppedError("the monitor has stopped") from error
        if isinstance(reply, StreamGuardError):
            raise reply
        return reply

    def get_generation(self) -> int:
        """From a task, return a number that changes whenever a process ends, and with it the state of its streams."""
        if self._process and self._process.poll() is not None:
            self._discard_process()
        return self._generation

    def kill_process(self) -> None:
        if process := self._process:
            process.kill()

    def _run_tasks(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_TIMEOUT_S)()
            except queue.Empty:
                if not self.stream_count:
                    self._discard_process()

    def _ensure_process(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamguard.streaming.monitor_server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
                process_group=0,  # The parent handles Ctrl-C.
            )
        return self._process

    def _discard_process(self) -> None:
        process, self._process = self._process, None
        if process:
            self._generation += 1
            with suppress(OSError), process:  # Its exit flushes standard input, closes the pipes and waits.
                process.kill()


class _WorkerPool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[MonitorWorker] = []

    def acquire_worker(self) -> MonitorWorker:
        """Return the worker for a new stream. One core is left for the audio."""
        with self._lock:
            worker = next((worker for worker in self._workers if worker.stream_count < _STREAMS_PER_WORKER), None)
            if worker is None and len(self._workers) < max(get_cpu_count() - 1, 1):
                self._workers.append(MonitorWorker())
            worker = worker or min(self._workers, key=lambda worker: worker.stream_count)
            worker.stream_count += 1
            return worker

    def release_worker(self, worker: MonitorWorker) -> None:
        with self._lock:
            worker.stream_count -= 1

    def kill_processes(self) -> None:
        for worker in self._workers:
            worker.kill_process()


WORKER_POOL = _WorkerPool()
atexit.register(WORKER_POOL.kill_processes)  # Otherwise a busy worker would finish its request first.
if hasattr(os, "register_at_fork"):  # A forked server process has none of its parent's threads.
    os.register_at_fork(after_in_child=WORKER_POOL.reset)
