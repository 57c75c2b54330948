"""The owner-only directory that holds one server's uploads and results."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

_PREFIX = "run-"
_LOCK_NAME = "owner.lock"


def get_root_directory() -> Path:
    """Return the parent of all private directories. It is not under /tmp, which is shared and often in memory."""
    return platformdirs.user_cache_path("streamguard") / "app"


@contextmanager
def open_private_directory() -> Iterator[Path]:
    """Remove the directories of servers that crashed, and yield a new one that is removed on exit.

    A server holds a lock in its directory, which the operating system releases however the process ends.
    """
    root = get_root_directory()
    root.mkdir(0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    # Without this lock, a server that starts at the same time could remove the new directory before it is locked.
    with FileLock(root / "startup.lock"):
        for path in root.glob(f"{_PREFIX}*"):
            _remove_if_unlocked(path)
        directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
        lock = FileLock(directory / _LOCK_NAME)
        lock.acquire()
    try:
        yield directory
    finally:
        lock.release()  # First, because Windows cannot remove an open file.
        shutil.rmtree(directory, ignore_errors=True)


def _remove_if_unlocked(directory: Path) -> None:
    with suppress(Timeout, FileNotFoundError, NotADirectoryError):
        with FileLock(directory / _LOCK_NAME, blocking=False):
            pass
        shutil.rmtree(directory, ignore_errors=True)
