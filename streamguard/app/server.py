"""Serves the page on the loopback interface until a signal or the page ends it."""

import logging
import os
import signal
import socket
import threading
import webbrowser
from collections.abc import Callable
from contextlib import closing

import uvicorn

from streamguard.app.access import LOOPBACK_ADDRESS, AccessMiddleware, AccessPolicy
from streamguard.app.private_directory import open_private_directory
from streamguard.app.routes import Endpoints
from streamguard.app.settings import AppSettings
from streamguard.errors import StreamGuardError

logger = logging.getLogger(__name__)

_EXIT_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_REQUEST_DRAIN_TIMEOUT_S = 2


def serve_page(settings: AppSettings, port: int, on_listening: Callable[[str], None], *, open_browser: bool) -> None:
    """Block until the server exits. Call it on the main thread, whose handlers of the exit signals it replaces.

    Args:
        port: The TCP port, or 0 for any free one.
        on_listening: Called with the page's URL, which contains the token.
    """

    def request_exit(*_: object) -> None:
        server.should_exit = True

    with (
        _open_listener(port) as listener,
        open_private_directory() as directory,
        closing(Endpoints(settings, directory, request_exit)) as endpoints,
    ):
        policy = AccessPolicy(listener.getsockname()[1])
        config = uvicorn.Config(
            AccessMiddleware(endpoints.build_application(policy.token), policy),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            access_log=False,  # Every path contains the token.
            log_config=None,
            timeout_graceful_shutdown=_REQUEST_DRAIN_TIMEOUT_S,
        )
        server = uvicorn.Server(config)
        # uvicorn raises a signal again after its shutdown, and the default handler would then skip the cleanup.
        for signal_number in _EXIT_SIGNALS:
            if signal.getsignal(signal_number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(signal_number, request_exit)
        on_listening(policy.page_url)
        if open_browser:  # On a thread, because the call may block until the browser exits.
            threading.Thread(target=_open_browser, args=[policy.create_launch_url()], daemon=True).start()
        server.run([listener])


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK_ADDRESS, port))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise StreamGuardError(f"cannot listen on {LOOPBACK_ADDRESS}:{port}: {reason}") from error


def _open_browser(url: str) -> None:
    if not webbrowser.open(url):
        logger.warning("No browser could be started: open the link above in one.")
