"""Reads single key presses from standard input."""

import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STDIN_DESCRIPTOR = 0
_WINDOWS_SCAN_CODE_PREFIXES = ("\x00", "\xe0")


@contextmanager
def capture_key_presses() -> Iterator["queue.SimpleQueue[str]"]:
    """Yield a queue that receives each key in lower case, without waiting for Enter. Standard input may be a pipe."""
    key_queue = queue.SimpleQueue[str]()

    def enqueue_keys() -> None:
        with suppress(OSError):
            while key := _read_key():
                key_queue.put(key.lower())

    with _disable_line_buffering():
        threading.Thread(target=enqueue_keys, daemon=True).start()
        yield key_queue


def _read_key() -> str:
    if sys.platform == "win32" and os.isatty(_STDIN_DESCRIPTOR):
        import msvcrt

        key = msvcrt.getwch()
        # A navigation key is a prefix and a scan code. Alone, the code of Right is "M", and that of Page Down is "Q".
        return key + msvcrt.getwch() if key in _WINDOWS_SCAN_CODE_PREFIXES else key
    return os.read(_STDIN_DESCRIPTOR, 1).decode("latin-1")


@contextmanager
def _disable_line_buffering() -> Iterator[None]:
    if sys.platform == "win32" or not os.isatty(_STDIN_DESCRIPTOR):
        yield
        return
    import termios
    import tty

    original_attributes = termios.tcgetattr(_STDIN_DESCRIPTOR)
    tty.setcbreak(_STDIN_DESCRIPTOR)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(_STDIN_DESCRIPTOR, termios.TCSANOW, original_attributes)
