"""The queue of library calls. Its state is on the server, so that a reload of the page loses nothing."""

import logging
import queue
import secrets
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from streamguard.app.uploads import Upload
from streamguard.errors import StreamGuardError
from streamguard.protection.progress import JobCancelledError

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_S = 10  # A model download cannot be cancelled.


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class OutputFile(NamedTuple):
    path: Path
    download_name: str


@dataclass
class Job:
    """The worker thread replaces the value of a field, and never modifies `result` in place."""

    id: str
    request: dict[str, Any]  # as the page sent it
    uploads: Sequence[Upload]
    directory: Path
    state: JobState = JobState.QUEUED
    progress: float = 0
    result: dict[str, Any] | None = None
    error: str | None = None
    outputs: dict[str, OutputFile] = field(default_factory=dict)  # the only files that can be downloaded
    cancel_event: threading.Event = field(default_factory=threading.Event)

    @property
    def is_active(self) -> bool:
        return self.state in (JobState.QUEUED, JobState.RUNNING)

    def set_progress(self, fraction: float) -> None:
        self.progress = fraction

    def format_error(self, error: Exception) -> str:
        """Return the message of `error`, with the user's file names instead of the private paths."""
        message = str(error)
        for upload in self.uploads:
            message = message.replace(str(upload.path), f"“{upload.name}”")
        return message

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "request": self.request,
            "names": [upload.name for upload in self.uploads],
            "state": self.state,  # Read before `result` and `error`, which the worker sets before it.
            "is_cancelling": self.is_active and self.cancel_event.is_set(),
            "progress": self.progress,
            "result": self.result,
            "error": self.error,
        }


Task = Callable[[Job], None]


class JobQueue:
    """Runs one job at a time, since each uses every core. Call its methods only from one thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._jobs: dict[str, Job] = {}
        self._pending: queue.SimpleQueue[tuple[Job, Task] | None] = queue.SimpleQueue()
        self._transition_lock = threading.Lock()  # for leaving the state QUEUED
        self._worker = threading.Thread(target=self._run_jobs, name="app-jobs", daemon=True)
        self._worker.start()

    def submit_job(self, request: dict[str, Any], uploads: Sequence[Upload], task: Task) -> Job:
        job_id = secrets.token_hex(8)
        job = self._jobs[job_id] = Job(job_id, request, uploads, self._directory / f"job-{job_id}")
        self._pending.put((job, task))
        return job

    def list_jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def get_job(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise HTTPException(404, "This result has been removed.")
        return self._jobs[job_id]

    def cancel_job(self, job: Job) -> None:
        with self._transition_lock:
            job.cancel_event.set()
            if job.state is JobState.QUEUED:
                job.state = JobState.CANCELLED

    def remove_job(self, job: Job) -> None:
        """Forget a finished job and delete its outputs."""
        if job.is_active:
            raise HTTPException(409, "This is still in progress. Cancel it first.")
        del self._jobs[job.id]
        shutil.rmtree(job.directory, ignore_errors=True)

    def close(self) -> None:
        for job in self.list_jobs():
            self.cancel_job(job)
        self._pending.put(None)
        self._worker.join(_SHUTDOWN_TIMEOUT_S)

    def _run_jobs(self) -> None:
        for job, task in iter(self._pending.get, None):
            with self._transition_lock:
                if job.state is not JobState.QUEUED:
                    continue
                job.state = JobState.RUNNING
            job.state = _run_task(job, task)


def _run_task(job: Job, task: Task) -> JobState:
    try:
        job.directory.mkdir(0o700)
        task(job)
    except JobCancelledError:
        return JobState.CANCELLED
    except (StreamGuardError, OSError) as error:
        job.error = job.format_error(error)
    except Exception as error:  # The worker must survive for the remaining jobs.
        job.error = f"unexpected {type(error).__name__}: {job.format_error(error)}"
        logger.exception("The %s job failed: %s", job.request["kind"], job.error)
    else:
        return JobState.DONE
    return JobState.FAILED
