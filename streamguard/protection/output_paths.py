"""Resolves and validates output paths before any file is processed."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from streamguard.audio.discovery import is_audio_file, list_directory_entries
from streamguard.audio.formats import get_container
from streamguard.audio.reader import find_audio_files
from streamguard.audio.writer import get_default_output_path
from streamguard.errors import UsageError
from streamguard.protection.workspace import STATE_DIRECTORY_NAME

PROTECTED_SUFFIX, ANONYMIZED_SUFFIX = ".protected", ".anonymized"
OUTPUT_SUFFIXES = (PROTECTED_SUFFIX, ANONYMIZED_SUFFIX)

_FileId = tuple[int, int]  # device and inode


def resolve_output_paths(
    inputs: Sequence[Path], output: Path | None, stem_suffix: str = PROTECTED_SUFFIX
) -> dict[Path, Path]:
    """Return the output path of each input file.

    Args:
        inputs: Files and directories. A directory's tree is mirrored, without the outputs of earlier runs.
        output: A file or a directory. If None, each output is beside its input, with `stem_suffix` added to the stem.

    Raises:
        UsageError: No input remains, two outputs collide, or an output path is an input or is not a regular file.
    """
    has_multiple_inputs = len(inputs) > 1
    output_paths: dict[Path, Path] = {}
    for root in inputs:
        for path in find_audio_files(root):
            if root.is_dir() and (path.stem.endswith(stem_suffix) or _is_in_nested_output(path, root, output)):
                continue
            writable_path = get_default_output_path(path)
            if output is None:
                output_paths[path] = writable_path.with_stem(writable_path.stem + stem_suffix)
            elif root.is_dir():
                output_directory = output / root.resolve().name if has_multiple_inputs else output
                output_paths[path] = output_directory / writable_path.relative_to(root)
            elif has_multiple_inputs or output.is_dir():
                output_paths[path] = output / writable_path.name
            else:
                output_paths[path] = output
    if not output_paths:
        raise UsageError(f"every input file already has the suffix {stem_suffix}, or is in the output directory")
    _validate_output_paths(output_paths)
    return output_paths


def find_omitted_paths(inputs: Sequence[Path], output_paths: dict[Path, Path]) -> dict[Path, str]:
    """Return the reason for each entry of the directories in `inputs` that is neither an input nor an output."""
    known_paths = {os.path.realpath(path) for path in output_paths.values()}
    return {
        path: _describe_omission(path)
        for root in inputs
        if root.is_dir()
        for path in list_directory_entries(root)
        if not (path in output_paths or path.name.startswith(STATE_DIRECTORY_NAME))
        and os.path.realpath(path) not in known_paths
    }


def validate_output_path(output_path: Path, input_paths: Sequence[Path], *, overwrite: bool) -> None:
    """Raise `UsageError` if `output_path` is an input, is not a regular file, or exists without `overwrite`."""
    _validate_replaceable(output_path, set(map(_get_file_id, input_paths)))
    if output_path.exists() and not overwrite:
        raise UsageError(f"{output_path} exists: add --overwrite to replace it")


def validate_html_path(output_path: Path, *, overwrite: bool) -> None:
    """Like `validate_output_path`, for a job with many inputs: the required HTML extension rules them all out."""
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the path of the HTML report must end with .html, got {output_path}")
    validate_output_path(output_path, [], overwrite=overwrite)


def _describe_omission(path: Path) -> str:
    if path.name.startswith("."):
        return "hidden"
    if path.is_dir() and path.is_symlink():
        return "a link to a directory"
    if path.is_dir() or not os.access(path, os.R_OK):
        return "not readable"
    return "taken for an earlier output" if is_audio_file(path) else "not recognized as audio or video"


def _is_in_nested_output(path: Path, input_directory: Path, output: Path | None) -> bool:
    """Return whether `path` is inside an output directory that is itself inside `input_directory`."""
    return (
        output is not None
        and input_directory.resolve() in output.resolve().parents
        and output.resolve() in path.resolve().parents
    )


def _validate_output_paths(output_paths: dict[Path, Path]) -> None:
    input_ids = set(map(_get_file_id, output_paths))
    inputs_by_output: dict[str, Path] = {}
    for input_path, output_path in output_paths.items():
        # Many file systems ignore case and Unicode normalization.
        normalized_path = unicodedata.normalize("NFC", os.path.realpath(output_path)).casefold()
        first_input_path = inputs_by_output.setdefault(normalized_path, input_path)
        if first_input_path != input_path:
            raise UsageError(f"{first_input_path} and {input_path} would both be written to {output_path}")
        _validate_replaceable(output_path, input_ids)
        get_container(output_path)  # Raises for an unsupported extension.


def _validate_replaceable(output_path: Path, input_ids: set[_FileId | None]) -> None:
    if not output_path.exists():
        return
    if _get_file_id(output_path) in input_ids:
        raise UsageError(f"{output_path} is an input, and an input is never replaced")
    if not output_path.is_file():
        raise UsageError(f"{output_path} is {'a directory' if output_path.is_dir() else 'not a file'}")


def _get_file_id(path: Path) -> _FileId | None:
    """Return an identifier that all links to one file share, or None if `path` does not exist."""
    if not path.exists():
        return None
    stat = path.stat()
    return stat.st_dev, stat.st_ino
