"""Runs a renderer over files, locally or on a cluster, for `Protector` and for `anonymize`."""

import logging
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from streamguard.audio.reader import AudioFile
from streamguard.errors import AudioError, UsageError
from streamguard.protection.default_profile import DefaultProfile
from streamguard.protection.file_result import FileResult
from streamguard.protection.files import FileOptions, RendererFactory, protect_files
from streamguard.protection.output_paths import find_omitted_paths
from streamguard.protection.progress import FractionCallback, JobProgress
from streamguard.scoring.advice import Operation

logger = logging.getLogger(__name__)

ResultCallback = Callable[[FileResult], object]


@dataclass(frozen=True)
class BatchResult:
    """The outcome of `Protector.protect_files`."""

    results: list[FileResult]  # one for each input file
    omitted_paths: dict[Path, str]  # the reason for each entry of an input directory that was not processed


def is_batch(input_paths: Sequence[Path]) -> bool:
    """Return whether the inputs are several files or a directory, whose completed files a later run skips."""
    return len(input_paths) > 1 or input_paths[0].is_dir()


def process_files(
    input_paths: Sequence[Path],
    output_paths: dict[Path, Path],
    renderer_factory: RendererFactory,
    operation: Operation,
    options: FileOptions,
    *,
    scheduler: str | None = None,
    on_result: ResultCallback | None = None,
    progress: FractionCallback | None = None,
    cancel_event: threading.Event | None = None,
    default_profile: DefaultProfile | None = None,
) -> BatchResult:
    """Render each file. The keyword arguments are those of `Protector.protect_files`.

    Args:
        input_paths: The files and directories as the caller passed them.
        output_paths: From `resolve_output_paths`.
        renderer_factory: For a cluster it must be picklable.
        default_profile: Renders the files of its speaker instead. It must have a `renderer`.
    """
    if scheduler and cancel_event:
        raise UsageError("cancel_event cannot be combined with scheduler: a cluster's running tasks cannot be stopped")
    options = replace(options, use_completion_records=is_batch(input_paths))
    batch = BatchResult([], find_omitted_paths(input_paths, output_paths))
    for path, reason in batch.omitted_paths.items():
        logger.warning("%s: left out (%s)", path, reason)
    with JobProgress(progress, cancel_event) as job_progress:
        advance = job_progress.create_phase(1 / len(output_paths))
        if scheduler:
            from streamguard.protection.cluster import protect_on_cluster

            results = protect_on_cluster(scheduler, output_paths, renderer_factory, options, advance)
        elif default_profile:
            results = _protect_by_speaker(output_paths, renderer_factory, default_profile, options, advance)
        else:
            results = protect_files(output_paths, renderer_factory, options, advance)
        with closing(results):
            for result in results:
                batch.results.append(replace(result, report=result.report and result.report.with_operation(operation)))
                if on_result:
                    on_result(batch.results[-1])
    return batch


def _protect_by_speaker(
    output_paths: dict[Path, Path],
    renderer_factory: RendererFactory,
    default_profile: DefaultProfile,
    options: FileOptions,
    advance: Callable[[float], None],
) -> Generator[FileResult, None, None]:
    """Call `protect_files` for each run of files that `default_profile` does or does not match."""
    profile_renderer = default_profile.renderer
    assert profile_renderer

    def matches_file(path: Path) -> bool:
        try:
            return default_profile.matches_recording(str(path), AudioFile.open(path).tracks, lambda: advance(0))
        except (AudioError, OSError):  # The file's own job reports this.
            return False

    for matches, paths in groupby(output_paths, matches_file):
        factory = (lambda: profile_renderer) if matches else renderer_factory
        yield from protect_files({path: output_paths[path] for path in paths}, factory, options, advance)
