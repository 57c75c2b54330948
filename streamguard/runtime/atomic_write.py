"""Atomic file writes."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(
    path: Path,
    *,
    private: bool = False,
    temporary_directory: Path | None = None,
    commit: Callable[[Path, Path], object] = Path.replace,
) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which replaces `path` if the block raises no exception.

    Args:
        path: The destination. Missing parent directories are created.
        private: Create the file readable only by its owner.
        temporary_directory: A directory on the same file system as `path`. By default, the parent of `path`.
        commit: Called with the complete temporary file and `path`, to move the one to the other.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = (temporary_directory or path.parent) / f".{secrets.token_hex(6)}.part"
    temporary_path.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        commit(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
