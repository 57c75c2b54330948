"""Protects a set of files. They share CPU cores and batches, and a failed file does not stop the others."""

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import chain, tee
from pathlib import Path
from typing import Any

from streamguard.audio.chunks import Chunk
from streamguard.audio.reader import AudioFile
from streamguard.audio.writer import OutputFormat
from streamguard.errors import AudioError, UsageError
from streamguard.protection.file_job import FileJob
from streamguard.protection.file_result import FileResult
from streamguard.protection.progress import ANALYSIS_WEIGHT, JobCancelledError
from streamguard.protection.renderers.base import Renderer
from streamguard.protection.workspace import Workspace, get_file_signature
from streamguard.runtime.parallel import get_cpu_count, map_ordered
from streamguard.scoring.report import Status

_LOOKAHEAD_S = 240  # This much audio occupies every core, so the worker count is chosen from no more.
MIN_KBPS, MAX_KBPS = 8, 2560
_MAX_WRITER_COUNT = 4  # Each writer holds a few chunks in memory.

RendererFactory = Callable[[], Renderer[Any]]
_JobOrResult = FileJob[Any] | FileResult  # a result if the file is skipped or has already failed


@dataclass(frozen=True)
class FileOptions:
    overwrite: bool = False
    bit_rate: int | None = None  # in bit/s, for lossy outputs
    use_completion_records: bool = False  # whether to write them, and to skip the files that have a valid one
    skip_unprotected: bool = False  # whether a completed file is skipped even if it was not fully protected
    discard_unprotected: bool = False  # whether a recognized or inconclusive output is reported but not written

    def __post_init__(self) -> None:
        if self.bit_rate is not None and not MIN_KBPS * 1000 <= self.bit_rate <= MAX_KBPS * 1000:
            raise UsageError(f"bit_rate must be from {MIN_KBPS * 1000} to {MAX_KBPS * 1000} bit/s, got {self.bit_rate}")


def protect_files(
    output_paths: dict[Path, Path],
    renderer_factory: RendererFactory,
    options: FileOptions,
    progress: Callable[[float], None] = lambda _: None,
) -> Generator[FileResult, None, None]:
    """Yield one result for each input, in order. A file's failure is in its result; the renderer's is raised.

    Args:
        output_paths: The output path of each input path.
        renderer_factory: Called at most once, when the first file needs the renderer.
        progress: Receives increments in files, which may be fractional. It may raise `JobCancelledError`, which
            also discards the saved chunk results. After any other interruption they remain, for the next run.
    """
    get_renderer, cancelled = cache(renderer_factory), threading.Event()
    unfinished_jobs: set[FileJob[Any]] = set()

    def generate_jobs() -> Iterator[_JobOrResult]:
        for input_path, output_path in output_paths.items():
            job = _create_job(input_path, output_path, get_renderer, options)
            if isinstance(job, FileJob):
                unfinished_jobs.add(job)
            progress(ANALYSIS_WEIGHT * job.resumed_fraction if isinstance(job, FileJob) else 1)
            yield job

    def finish_job(job: _JobOrResult) -> FileResult:
        if isinstance(job, FileResult):
            return job
        result = job.write_output(
            report_progress,
            save_completion_record=options.use_completion_records,
            discard_unprotected=options.discard_unprotected,
        )
        unfinished_jobs.discard(job)
        return result

    def report_progress(increment: float) -> None:
        if cancelled.is_set():  # Otherwise Ctrl-C would wait for every writer.
            raise JobCancelledError
        progress(increment)

    try:
        remaining_jobs = generate_jobs()
        first_jobs: list[_JobOrResult] = []
        duration_s = 0.0
        while duration_s < _LOOKAHEAD_S and (job := next(remaining_jobs, None)):
            first_jobs.append(job)
            duration_s += job.duration_s if isinstance(job, FileJob) else 0
        if not duration_s:
            yield from map(finish_job, first_jobs)
            return
        writer_count = min(get_cpu_count(), len(output_paths), _MAX_WRITER_COUNT)
        analyzed_jobs = _analyze_jobs(chain(first_jobs, remaining_jobs), get_renderer(), duration_s, progress)
        with closing(analyzed_jobs):
            for result_count, result in enumerate(map_ordered(finish_job, analyzed_jobs, writer_count), 1):
                yield result
                if result_count < len(output_paths):  # A job whose last output is written is no longer cancellable.
                    progress(0)
    except JobCancelledError:
        cancelled.set()
        for unfinished_job in unfinished_jobs.copy():
            unfinished_job.discard_results()
        raise
    finally:
        cancelled.set()


def _analyze_jobs(
    jobs: Iterable[_JobOrResult], renderer: Renderer[Any], duration_s: float, progress: Callable[[float], None]
) -> Generator[_JobOrResult, None, None]:
    """Yield each job once all its chunks have results. The renderer meanwhile analyzes the chunks of later jobs."""

    def report_progress(chunk: Chunk, fraction: float) -> None:
        progress(ANALYSIS_WEIGHT * fraction * chunk.file_fraction)

    producers, consumers = tee(jobs)
    chunks = chain.from_iterable(job.generate_pending_chunks() for job in producers if isinstance(job, FileJob))
    with closing(renderer.analyze_chunks(chunks, duration_s, report_progress)) as results:
        for job in consumers:
            if isinstance(job, FileJob):
                job.collect_results(results)
            yield job


def _create_job(
    input_path: Path, output_path: Path, get_renderer: RendererFactory, options: FileOptions
) -> _JobOrResult:
    workspace = Workspace(output_path)  # First, so that it detects an output that appears after the check below.
    if output_path.exists() and (result := _check_existing_output(input_path, output_path, get_renderer, options)):
        return result
    try:
        source = AudioFile.open(input_path)
        output_format = OutputFormat.from_source(source, output_path, options.bit_rate)
    except AudioError as error:
        return FileResult(input_path, output_path, error=error)
    renderer = get_renderer()  # Outside the try blocks: its failure is not specific to this file.
    if not renderer.preserves_metadata:
        output_format = output_format.without_metadata()
    try:
        return FileJob(output_format, workspace, renderer, _compute_cache_key(input_path, renderer, options))
    except OSError as error:
        return FileResult.from_write_error(input_path, output_path, error)


def _check_existing_output(
    input_path: Path, output_path: Path, get_renderer: RendererFactory, options: FileOptions
) -> FileResult | None:
    """Return the result of a file that is skipped or must not be replaced, or None if it is to be processed."""
    uses_record = options.use_completion_records and input_path.exists()
    record = Workspace(output_path).load_completion_record() if uses_record else None
    if record is None:
        detail = ""
    elif record.cache_key != _compute_cache_key(input_path, get_renderer(), options):
        detail = ", made with other settings or before the input changed"
    elif options.skip_unprotected or record.summary.get("status") in (Status.PROTECTED, Status.NO_VOICE):
        return FileResult(input_path, output_path, previous_summary=record.summary)
    else:
        detail = ", not fully protected"
    if options.overwrite:
        return None
    error = UsageError(f"{output_path} exists{detail}: add --overwrite to replace it")
    return FileResult(input_path, output_path, error=error)


def _compute_cache_key(input_path: Path, renderer: Renderer[Any], options: FileOptions) -> str:
    description = f"{renderer.fingerprint} {options.bit_rate} {get_file_signature(input_path)}"
    return hashlib.sha256(description.encode()).hexdigest()[:32]
