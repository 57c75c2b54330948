"""The part that `protect` and `anonymize` share: rendering the files and reporting the result of each."""

import re
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from streamguard.cli import display
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.progress import show_fraction
from streamguard.errors import UsageError

if TYPE_CHECKING:
    from streamguard.api.files import BatchResult
    from streamguard.protection.file_result import FileResult
    from streamguard.protection.renderers.base import Renderer


class _FileStatus(Enum):
    PROTECTED = auto()
    NOT_FULLY_PROTECTED = auto()
    NO_SPEECH = auto()
    SKIPPED = auto()
    NOT_REPLACED = auto()
    FAILED = auto()


_LABEL_BY_STATUS = {
    _FileStatus.PROTECTED: "protected",
    _FileStatus.NOT_FULLY_PROTECTED: "NOT FULLY PROTECTED",
    _FileStatus.NO_SPEECH: "without speech",
    _FileStatus.SKIPPED: "skipped",
    _FileStatus.NOT_REPLACED: "not replaced",
    _FileStatus.FAILED: "failed",
}
_EXIT_CODE_BY_STATUS = {
    _FileStatus.FAILED: ExitCode.FAILURE,
    _FileStatus.NOT_REPLACED: ExitCode.USAGE_ERROR,
    _FileStatus.NOT_FULLY_PROTECTED: ExitCode.NOT_FULLY_PROTECTED,
}


def run_file_job(
    process_files: "Callable[..., BatchResult]", input_paths: list[Path], *, progress_label: str, json_output: bool
) -> None:
    """Call `process_files(progress=..., on_result=...)`, and print each result as soon as it is complete.

    Raises:
        typer.Exit: A file failed, was not replaced or is not fully protected.
    """
    from streamguard.api.files import is_batch

    with show_fraction(progress_label) as progress:
        batch = process_files(progress=progress, on_result=partial(_print_file_result, json_output=json_output))
    status_counts = Counter(map(_classify_result, batch.results))
    if is_batch(input_paths):
        totals = [f"{count} {_LABEL_BY_STATUS[status]}" for status, count in status_counts.items()]
        if batch.omitted_paths:
            totals.append(f"{len(batch.omitted_paths)} left out")
        display.print_message(", ".join(totals))
    exit_codes = [exit_code for status, exit_code in _EXIT_CODE_BY_STATUS.items() if status_counts[status]]
    if exit_codes:
        raise typer.Exit(min(exit_codes))


def render_files(
    input_paths: list[Path],
    output_paths: dict[Path, Path],
    renderer_factory: Callable[[], "Renderer[Any]"],
    *,
    progress_label: str,
    bit_rate: str | None,
    scheduler_address: str | None,
    overwrite: bool,
    json_output: bool,
) -> None:
    """Call `run_file_job` for an anonymizer. `bit_rate` is the unparsed value of --bitrate."""
    from streamguard.api.files import process_files
    from streamguard.protection.files import FileOptions
    from streamguard.scoring.advice import Operation

    options = FileOptions(overwrite, parse_bit_rate(bit_rate))
    arguments = input_paths, output_paths, renderer_factory, Operation.ANONYMIZE, options
    anonymize_files = partial(process_files, *arguments, scheduler=scheduler_address)
    run_file_job(anonymize_files, input_paths, progress_label=progress_label, json_output=json_output)


def parse_bit_rate(text: str | None) -> int | None:
    """Convert "128", "128k" or "128000" to bits per second."""
    from streamguard.protection.files import MAX_KBPS, MIN_KBPS

    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,4})(k|000)?", text.strip().lower())
    if not (match and MIN_KBPS <= int(match[1]) <= MAX_KBPS):
        raise UsageError(f"--bitrate takes kbit/s from {MIN_KBPS} to {MAX_KBPS}, such as 128k, not {text!r}")
    return int(match[1]) * 1000


def _classify_result(result: "FileResult") -> _FileStatus:
    if result.error:
        return _FileStatus.NOT_REPLACED if isinstance(result.error, UsageError) else _FileStatus.FAILED
    if result.report is None:
        return _FileStatus.SKIPPED
    if not result.report.speakers:
        return _FileStatus.NO_SPEECH
    return _FileStatus.PROTECTED if result.report.fully_protected else _FileStatus.NOT_FULLY_PROTECTED


def _print_file_result(result: "FileResult", *, json_output: bool) -> None:
    from streamguard.cli.summary import print_report

    title = f"{result.input_path} -> {result.output_path}"
    if result.error:
        display.print_error(result.error)
    if json_output:
        display.print_json(result.to_dict())
    elif result.report:
        print_report(title, result.report)
        if result.dropped_metadata:
            display.print_result(f"Not kept: {'; '.join(result.dropped_metadata)}.")
    elif not result.error:
        display.print_result(f"{title}: finished earlier")
