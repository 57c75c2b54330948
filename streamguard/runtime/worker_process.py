"""A child process that exchanges messages over a pipe and exits with its parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from streamguard.errors import StreamGuardError
from streamguard.runtime.device_setting import get_requested_device, set_requested_device

SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # A fork would inherit PortAudio's and the sound server's state.
_JOIN_TIMEOUT_S = 2


class WorkerProcess:
    """Starts a process that runs `target(connection, *arguments)`, where `connection` is the child's end of a pipe.

    `name` identifies the process in error messages. The child inherits the requested device, but not standard output.
    """

    def __init__(self, name: str, target: Callable[..., None], *arguments: object) -> None:
        self._name = name
        self._connection, child_connection = SPAWN_CONTEXT.Pipe()
        worker_arguments = (target, child_connection, arguments, get_requested_device())
        self._process = SPAWN_CONTEXT.Process(target=_run_worker, args=worker_arguments)
        self._process.start()
        child_connection.close()
        self.pid = int(self._process.pid or 0)

    def send_request(self, request: object) -> Any:
        """Send `request`, and return the worker's next message as `receive_message` does."""
        with suppress(OSError):  # `receive_message` reports the cause.
            self._connection.send(request)
        return self.receive_message()

    def receive_message(self) -> Any:
        """Block until the worker's next message arrives, and return it.

        Raises:
            StreamGuardError: The worker raised an exception or has exited.
        """
        try:
            message = self._connection.recv()
        except (EOFError, OSError) as error:
            raise StreamGuardError(f"the {self._name} has stopped") from error
        if isinstance(message, StreamGuardError):
            raise message
        return message

    def poll_messages(self) -> list[Any]:
        """Return the pending messages without blocking. Raises as `receive_message` does."""
        messages = []
        while self._is_readable():
            messages.append(self.receive_message())
        return messages

    def stop(self) -> None:
        """Kill the process. A graceful exit could block forever, closing a stream on an unresponsive sound server."""
        self._process.kill()
        self._process.join(timeout=_JOIN_TIMEOUT_S)

    def _is_readable(self) -> bool:
        try:
            return self._connection.poll()
        except OSError:  # Windows raises BrokenPipeError after the child exits. `receive_message` reports the cause.
            return True


@contextmanager
def forward_errors(connection: Connection) -> Iterator[None]:
    """In a worker, catch an exception of the body and send it over `connection`, to be raised in the parent."""
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            connection.send(error if isinstance(error, StreamGuardError) else StreamGuardError(repr(error)))


def _run_worker(
    target: Callable[..., None], connection: Connection, arguments: tuple[object, ...], device: str
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # A library's output would corrupt the parent's results, and a reader of `pipe` waits until every process closes it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    set_requested_device(device)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with forward_errors(connection):
        target(connection, *arguments)
    os._exit(0)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
