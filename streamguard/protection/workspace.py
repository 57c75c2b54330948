"""The state beside an output file: chunk results while it is in progress, and a completion record afterwards.

Neither contains the unprotected voice.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from streamguard.errors import UsageError
from streamguard.runtime.atomic_write import write_atomically

STATE_DIRECTORY_NAME = ".streamguard"
_MAX_MKDIR_ATTEMPTS = 3
_LOCK_TIMEOUT_S = 30


class CompletionRecord(NamedTuple):
    cache_key: str
    summary: dict[str, Any]  # from `FileResult.get_summary`


def get_file_signature(path: Path) -> str:
    """Return the size and the modification time of `path`."""
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns}"


def _get_version_id(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when `path` is written or replaced, or None if it does not exist."""
    with suppress(OSError):
        stat = path.lstat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


class Workspace:
    """A `cache_key` identifies the input and the settings. State that was saved under another key is never used.

    Concurrent runs share a workspace, each with its own temporary files. The first to finish writes the output, and
    the others fail. Only the commit is locked, so that a suspended run does not block the others.
    """

    def __init__(self, output_path: Path) -> None:
        name_digest = hashlib.sha256(output_path.name.encode(errors="surrogateescape")).hexdigest()[:16]
        self.output_path = output_path
        self._record_path = output_path.parent / STATE_DIRECTORY_NAME / f"{name_digest}.json"
        self._directory = output_path.parent / f"{STATE_DIRECTORY_NAME}-{name_digest}"
        self._initial_output_id = _get_version_id(output_path)
        self._pending_record: CompletionRecord | None = None

    def validate_writable(self) -> None:
        """Raise `OSError` if the output directory is not writable."""
        with self._open_temporary_directory():
            pass

    def _validate_output_unchanged(self) -> None:
        """Raise `UsageError` if the output was written since this workspace was created."""
        if self._is_output_changed():
            raise UsageError(f"{self.output_path} was written by another run in the meantime, and is not replaced")

    @contextmanager
    def write_output(self) -> Iterator[Path]:
        """Yield a temporary path. On success it becomes the output, and the files of all runs are removed.

        Raises:
            UsageError: Another run wrote the output first. Its cleanup may have caused any error in the block.
        """
        try:
            self._validate_output_unchanged()
            with (
                self._open_temporary_directory() as directory,
                write_atomically(self.output_path, temporary_directory=directory, commit=self._commit_output) as path,
            ):
                yield path
        except Exception:
            self._validate_output_unchanged()
            raise
        finally:
            if self._is_output_changed():
                shutil.rmtree(self._directory, ignore_errors=True)

    def save_result(self, cache_key: str, chunk_index: int, arrays: Mapping[str, Any]) -> None:
        """Save the output of `ChunkResult.to_arrays`."""
        result_path = self._get_result_path(cache_key, chunk_index)
        with (
            self._open_temporary_directory() as directory,
            write_atomically(result_path, temporary_directory=directory) as path,
            path.open("wb") as file,
        ):
            np.savez(file, **arrays)

    def has_result(self, cache_key: str, chunk_index: int) -> bool:
        return self._get_result_path(cache_key, chunk_index).exists()

    def load_result(self, cache_key: str, chunk_index: int) -> dict[str, np.ndarray]:
        """Return the arrays that `save_result` saved. Raises `OSError` if there are none."""
        with np.load(self._get_result_path(cache_key, chunk_index)) as archive:
            return dict(archive)

    def discard_results(self, cache_key: str, chunk_count: int) -> None:
        """Remove the chunk results of `cache_key`, and the directory unless another run uses it."""
        with suppress(OSError):
            for chunk_index in range(chunk_count):
                self._get_result_path(cache_key, chunk_index).unlink(missing_ok=True)
            self._directory.rmdir()

    def set_completion_record(self, record: CompletionRecord) -> None:
        """Make `write_output` save `record` together with the output."""
        self._pending_record = record

    def load_completion_record(self) -> CompletionRecord | None:
        """Return the output's record, or None if there is no valid one or the output has been modified since."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads(self._record_path.read_text())
            if fields["output"] == get_file_signature(self.output_path):
                return CompletionRecord(fields["recipe"], fields["record"])
        return None

    def _is_output_changed(self) -> bool:
        return _get_version_id(self.output_path) not in (None, self._initial_output_id)

    def _commit_output(self, temporary_path: Path, output_path: Path) -> None:
        # The lock file is removed with the workspace once the output has changed, which every later check detects.
        with FileLock(self._directory / "commit.lock", timeout=_LOCK_TIMEOUT_S):
            self._validate_output_unchanged()
            if self._pending_record:  # First, so that a killed run leaves no output without a record.
                self._save_completion_record(self._pending_record, temporary_path)
            try:
                os.link(temporary_path, output_path)  # This fails if the output exists, even where locks are ignored.
            except OSError:  # Also if the file system has no hard links.
                self._validate_output_unchanged()
                temporary_path.replace(output_path)

    def _save_completion_record(self, record: CompletionRecord, temporary_path: Path) -> None:
        signature = get_file_signature(temporary_path)
        fields = {"recipe": record.cache_key, "output": signature, "record": record.summary}  # stored keys
        with write_atomically(self._record_path) as path:
            path.write_text(json.dumps(fields))

    @contextmanager
    def _open_temporary_directory(self) -> Iterator[Path]:
        """Yield a new directory inside the workspace, which keeps other runs from removing that as empty."""
        for remaining_count in reversed(range(_MAX_MKDIR_ATTEMPTS)):
            # Owner-only, because a saved perturbation could be used to undo the protection.
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            try:
                directory = tempfile.mkdtemp(dir=self._directory)
                break
            except FileNotFoundError:
                if not remaining_count:
                    raise
        try:
            yield Path(directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):  # Fails, as intended, while the directory contains chunk results.
                self._directory.rmdir()

    def _get_result_path(self, cache_key: str, chunk_index: int) -> Path:
        return self._directory / f"{cache_key}-{chunk_index}.npz"
