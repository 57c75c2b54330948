"""The control socket of a running `streamguard live`, which only its owner can open.

A request is the name of a command. The reply is the JSON status record after the command has taken effect.
"""

import getpass
import json
import os
import queue
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import filelock

from streamguard.errors import StreamGuardError, UsageError

Command = Literal["status", "mute", "unmute", "toggle"]

_REPLY_TIMEOUT_S = 5
_MAX_REQUEST_BYTES = 64


class NotRunningError(StreamGuardError):
    """No `streamguard live` of this user accepts commands."""


class ControlRequest(NamedTuple):
    command: Command
    connection: Connection

    def send_reply(self, record: dict[str, object]) -> None:
        """Send `record` to the client, if it is still waiting, and disconnect."""
        with self.connection, suppress(OSError):
            self.connection.send_bytes(json.dumps(record).encode())


def get_runtime_directory() -> Path:
    """Create and return the directory of the socket.

    Raises:
        StreamGuardError: It exists, and is not a directory that only this user can access.
    """
    if runtime_root := os.environ.get("XDG_RUNTIME_DIR"):
        directory = Path(runtime_root, "streamguard-live")
    else:
        directory = Path(tempfile.gettempdir(), f"streamguard-live-{getpass.getuser()}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if sys.platform != "win32" and (
        not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077
    ):
        raise StreamGuardError(f"{directory} must be a directory that only you can access (mode 700)")
    return directory


def send_command(command: Command) -> dict[str, Any]:
    """Send `command` to the running instance, and return its `live --json` record after the command took effect.

    Raises:
        NotRunningError: There is no instance, or it is still loading its models.
        StreamGuardError: The instance did not reply.
    """
    if command not in get_args(Command):
        raise UsageError(f"command must be one of {', '.join(get_args(Command))}, got {command!r}")
    try:
        connection = Client(_get_address())
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise NotRunningError("`streamguard live` is not running") from error
    with connection, suppress(EOFError, OSError):
        connection.send_bytes(command.encode())
        if connection.poll(_REPLY_TIMEOUT_S):
            return dict(json.loads(connection.recv_bytes()))
    raise StreamGuardError(f"`streamguard live` did not confirm the command {command!r}")


@contextmanager
def serve_commands(requests: "queue.SimpleQueue[Any]") -> Iterator[None]:
    """Put a `ControlRequest` in `requests` for each command.

    Raises:
        StreamGuardError: Another instance has the socket, or its directory is not private.
    """
    lock = filelock.FileLock(get_runtime_directory() / "lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise StreamGuardError("another `streamguard live` has the control socket") from error
    try:
        address = _get_address()
        if sys.platform != "win32":
            Path(address).unlink(missing_ok=True)  # A killed instance leaves its socket behind.
        with Listener(address, backlog=16) as listener:
            if sys.platform != "win32":
                Path(address).chmod(0o600)
            threading.Thread(target=_accept_clients, args=(listener, requests), daemon=True).start()
            yield
    finally:
        lock.release()


def _get_address() -> str:
    if sys.platform == "win32":  # By default, other users cannot write to a named pipe.
        return rf"\\.\pipe\streamguard-{getpass.getuser()}"
    return str(get_runtime_directory() / "socket")


def _accept_clients(listener: Listener, requests: "queue.SimpleQueue[Any]") -> None:
    with suppress(OSError):  # The listener was closed.
        while True:
            # One thread for each client, so that an idle client cannot delay a mute.
            threading.Thread(target=_receive_request, args=(listener.accept(), requests), daemon=True).start()


def _receive_request(connection: Connection, requests: "queue.SimpleQueue[Any]") -> None:
    with suppress(EOFError, OSError):
        request = connection.recv_bytes(_MAX_REQUEST_BYTES) if connection.poll(_REPLY_TIMEOUT_S) else b""
        for command in get_args(Command):
            if request == command.encode():
                requests.put(ControlRequest(command, connection))
                return
    connection.close()
