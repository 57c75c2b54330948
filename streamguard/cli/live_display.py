"""The status display of `live`: a panel in a terminal, one line per change in a log, or JSON."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from streamguard.cli import display
from streamguard.cli.live_control import format_recorders
from streamguard.scoring.report import CAVEAT, Verdict
from streamguard.streaming.live.playback_check import RECORDING_S
from streamguard.streaming.live.session import OTHER_SPEAKER_MESSAGE, SessionStatus
from streamguard.streaming.live.supervisor import STARTING

_PANEL_WIDTH, _BAR_WIDTH = 78, 30
_LEVEL_BAR_MIN_DB = -60
_NO_SIGNAL_DB = -95
_PANEL_INTERVAL_S, _JSON_INTERVAL_S = 0.125, 1
_PLAYBACK_CHECK_MESSAGES = {
    "recording": f"Recording {RECORDING_S} s: speak now",
    "playing": "Playing what apps receive",
}


def describe_state(status: SessionStatus) -> tuple[str, str]:
    """Return a one-line description, which is the released JSON value `state`, and its color."""
    scores = status.encoder_scores
    if status.raw_input_clients:
        return f"NOT PROTECTED: {', '.join(status.raw_input_clients)} is recording your raw microphone", "red"
    if status.problem:
        return "Starting" if status.problem == STARTING else f"SILENT: {status.problem}", "yellow"
    if status.is_muted:
        return "MUTED", "yellow"
    if status.is_other_speaker:
        return f"NOT PROTECTED: {OTHER_SPEAKER_MESSAGE}", "red"
    if encoder_names := ", ".join(score.encoder for score in scores if score.verdict is Verdict.RECOGNIZED):
        return f"NOT PROTECTED: {encoder_names} recognises you", "red"
    if any(score.verdict is Verdict.INCONCLUSIVE for score in scores):
        return "INCONCLUSIVE: the output could not be verified", "yellow"
    if not scores:
        return "Sending. Speak to see the scores", "green"
    return f"Not recognised by {', '.join(score.encoder for score in scores)}", "green"


def format_record(status: SessionStatus) -> dict[str, object]:
    """Return one record of `live --json`."""
    description, _ = describe_state(status)
    return {"state": description, **status.to_dict()}


def build_panel(status: SessionStatus, title: str) -> Panel:
    """Return the terminal panel: the state, the input level, the scores, the apps and the stream's statistics."""
    description, color = describe_state(status)
    bars = Table.grid(padding=(0, 2))
    level = "silent: is it muted?" if status.input_peak_db < _NO_SIGNAL_DB else f"{status.input_peak_db:.0f} dB"
    bars.add_row("microphone", _build_bar(1 - status.input_peak_db / _LEVEL_BAR_MIN_DB, "cyan"), level)
    for score in status.encoder_scores:
        bar = _build_bar(score.similarity / score.threshold, "green" if score.verdict is Verdict.PROTECTED else "red")
        bars.add_row(_build_text(score.encoder), bar, f"{score.similarity:.2f}, recognised from {score.threshold:.2f}")
    statistics = (
        f"latency {status.latency_ms:.0f} ms   load {status.load:.0%}   "
        f"dropouts {status.dropout_count}   strength {status.strength:.2f}"
    )
    notes = []
    if status.output_clients is not None:
        notes.append(_build_text(format_recorders(status.output_clients)))
    if status.playback_check_phase:
        notes.append(_build_text(_PLAYBACK_CHECK_MESSAGES[status.playback_check_phase], "bold cyan"))
    heading = _build_text(description, f"bold {color}")
    body = Group(heading, "", bars, "", *notes, statistics, _build_text(CAVEAT, "dim"))
    key_help = f"M {'unmutes' if status.is_muted else 'mutes'}, R records {RECORDING_S} s and plays them, Q quits"
    return Panel(body, title=_build_text(title), subtitle=key_help, border_style=color, width=_PANEL_WIDTH)


@contextmanager
def open_status_display(title: str, *, json_output: bool) -> Iterator[Callable[[SessionStatus], None]]:
    """Yield a function to call with every status. It updates the display periodically, and at each change of state."""
    use_panel = display.stderr_console.is_terminal and not json_output
    interval_s = _JSON_INTERVAL_S if json_output else _PANEL_INTERVAL_S
    screen = Live(console=display.stderr_console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    last_state, last_update_time = ("", False), -math.inf

    def update_display(status: SessionStatus) -> None:
        nonlocal last_state, last_update_time
        description, _ = describe_state(status)
        state = (description, status.is_sending)
        if state == last_state and time.monotonic() - last_update_time < interval_s:
            return
        if json_output:
            display.print_json(format_record(status))
        elif use_panel:
            screen.update(build_panel(status, title), refresh=True)
        elif state != last_state:
            display.print_message(description)
        last_state, last_update_time = state, time.monotonic()

    if use_panel:
        screen.start()
    try:
        yield update_display
    finally:
        screen.stop()


def _build_text(text: str, style: str = "") -> Text:
    return Text(display.escape_unprintable(text), style)


def _build_bar(fraction: float, color: str) -> Text:
    filled_width = round(min(max(fraction, 0), 1) * _BAR_WIDTH)
    return Text.assemble(("█" * filled_width, color), ("·" * (_BAR_WIDTH - filled_width), "dim"))
