"""`streamguard live --mute`, `--unmute`, `--toggle` and `--status`. They load no audio library, so they are fast."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import typer

from streamguard.cli import display
from streamguard.cli.exit_codes import ExitCode

if TYPE_CHECKING:
    from streamguard.streaming.live.control import Command


def run_control_command(command: "Command", *, json_output: bool) -> None:
    """Send `command` to the running instance, and print its status."""
    from streamguard.streaming import service
    from streamguard.streaming.live.control import NotRunningError, send_command

    try:
        record = send_command(command)
    except NotRunningError:
        if command == "status" or not service.is_service_installed():
            raise
        # The service may be restarting, and must not come back unmuted after a mute.
        is_muted = not service.load_mute_state() if command == "toggle" else command == "mute"
        service.save_mute_state(is_muted=is_muted)
        with suppress(NotRunningError):  # It may have read the state just before it was saved.
            send_command("mute" if is_muted else "unmute")
        display.print_message(f"The service is not sending now. It will start {'muted' if is_muted else 'unmuted'}.")
        return
    if json_output:
        display.print_json(record)
    else:
        print_record(record)
    if command == "status":
        exit_if_unprotected(record)


def print_record(record: dict[str, Any]) -> None:
    """Print a `live --json` record as text."""
    display.print_result(record["state"])
    if record["muted"] and record["state"] != "MUTED":
        display.print_result("MUTED")
    display.print_result(f"latency {record['latency_ms']:.0f} ms, dropouts {record['dropouts']}")
    if record["recorders"] is not None:
        display.print_result(format_recorders(record["recorders"]))


def format_recorders(client_names: Sequence[str]) -> str:
    """Return the line that lists the apps that record the protected output."""
    return f"Recorded by: {', '.join(client_names) or 'no app'}"


def exit_if_unprotected(record: dict[str, Any]) -> None:
    if record["state"].startswith(("NOT PROTECTED", "INCONCLUSIVE")):
        raise typer.Exit(ExitCode.NOT_FULLY_PROTECTED)
