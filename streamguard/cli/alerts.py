"""Desktop notifications, for a user whose terminal is behind other windows."""

import ctypes
import html
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

_TITLE = "StreamGuard"
_MESSAGE_BOX_FLAGS = 0x30 | 0x1000  # MB_ICONWARNING | MB_SYSTEMMODAL
_APPLESCRIPT = f'on run text_\ndisplay notification (item 1 of text_) with title "{_TITLE}" sound name "Basso"\nend run'
_COMMAND_TIMEOUT_S = 10


def can_show_notifications() -> bool:
    """Return whether this system has a program for desktop notifications."""
    return sys.platform in ("darwin", "win32") or shutil.which("notify-send") is not None


def send_alert(message: str) -> None:
    """Ring the terminal bell and show `message` as a desktop notification, without blocking."""
    if sys.stderr.isatty():
        print("\a", end="", file=sys.stderr, flush=True)
    threading.Thread(target=_show_notification, args=(message, "critical"), daemon=True).start()


def send_notification(message: str) -> None:
    """Show `message` as a desktop notification that expires, without blocking. Windows has only modal boxes."""
    if sys.platform != "win32":
        threading.Thread(target=_show_notification, args=(message, "normal"), daemon=True).start()


def _show_notification(message: str, urgency: str) -> None:
    if sys.platform == "win32":
        ctypes.windll.user32.MessageBoxW(None, message, _TITLE, _MESSAGE_BOX_FLAGS)
        return
    # The message may contain another app's name, so it is passed as an argument, never as script or markup.
    if sys.platform == "darwin":
        command = ["osascript", "-e", _APPLESCRIPT, message]
    else:
        command = ["notify-send", f"--urgency={urgency}", "--", _TITLE, html.escape(message, quote=False)]
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_TIMEOUT_S, check=False)
