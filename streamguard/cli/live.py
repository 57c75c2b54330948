"""`streamguard live`."""

import queue
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from streamguard.cli import display, options
from streamguard.cli.live_control import run_control_command
from streamguard.errors import DeviceError, StreamGuardError, UsageError

if TYPE_CHECKING:
    from streamguard.streaming.config import StreamConfig
    from streamguard.streaming.devices.routing import Route, SoundSystem
    from streamguard.streaming.live.control import Command
    from streamguard.streaming.live.session import LiveSession, SessionStatus

_POLL_INTERVAL_S = 0.05
_DEVICE_RETRY_INTERVAL_S = 1
_MUTE_KEYS = ("m", " ")
_PLAYBACK_CHECK_KEY = "r"
_QUIT_KEYS = ("q", "\x03")  # Windows delivers Ctrl-C as a key.

OutputDevice = Annotated[
    str | None,
    Option(
        "--output",
        metavar="DEVICE",
        help="The output: all or part of a name from `streamguard devices`. Default: the virtual microphone.",
    ),
]
MuteOnAccept = Annotated[
    bool,
    Option(
        "--mute-if-recognised",
        help="Mute, in addition to the alert, when an encoder recognises you or another speaker is detected.",
    ),
]
MakeDefault = Annotated[
    bool, Option("--make-default", help="Make StreamGuard the default microphone, and restore the old one at the end.")
]


def live(
    context: Context,
    profile_path: options.ProfilePath = None,
    preset_source: options.Preset = "live",
    input_device: options.InputDevice = None,
    output_device: OutputDevice = None,
    mute_on_accept: MuteOnAccept = False,
    make_default: MakeDefault = False,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    device: options.Device = "auto",
    json_output: options.JsonOutput = False,
    mute: Annotated[bool, Option("--mute", help="Mute the running instance.")] = False,
    unmute: Annotated[bool, Option("--unmute", help="Unmute the running instance.")] = False,
    toggle: Annotated[bool, Option("--toggle", help="Mute or unmute the running instance.")] = False,
    show_status: Annotated[bool, Option("--status", help="Show the state of the running instance.")] = False,
    # The service waits for its devices, keeps its mute state, and leaves the default microphone silent when it stops.
    is_service: Annotated[bool, Option("--service", hidden=True)] = False,
) -> None:
    """Protect your microphone in real time, as a virtual microphone for any app. M mutes, R plays back, Q quits."""
    flags: dict[Command, bool] = {"mute": mute, "unmute": unmute, "toggle": toggle, "status": show_status}
    if commands := [command for command, is_set in flags.items() if is_set]:
        _reject_other_options(context, f"--{commands[0]}")
        run_control_command(commands[0], json_output=json_output)
        return

    from streamguard.cli.keys import capture_key_presses
    from streamguard.cli.live_display import format_record, open_status_display
    from streamguard.cli.summary import finish_stream
    from streamguard.config.preset import BroadcastPreset
    from streamguard.streaming.config import build_stream_config
    from streamguard.streaming.live.control import serve_commands
    from streamguard.streaming.live.session import LiveSession

    config = build_stream_config(
        preset_source,
        profile_path,
        preload_encoders=True,
        encoders=encoders or (),
        exclude=excluded_encoders or (),
        device=device,
    )
    # PortAudio lists the devices only once, so elsewhere the service has to restart to see a new one.
    should_wait = is_service and sys.platform == "linux"
    sound_system, route = _open_route(input_device, output_device, make_default=make_default, should_wait=should_wait)
    _print_startup_notes(config, route, is_service=is_service)
    title = f"{route.input.label} → {route.virtual_microphone_label or route.output.label}"

    with ExitStack() as stack:
        if make_default:
            sound_system.make_virtual_microphone_default()
            if not is_service:
                stack.callback(restore_default_microphone, sound_system)
        session = LiveSession(config, sound_system, route, _alert_user, mute_on_accept=mute_on_accept)
        stack.enter_context(closing(session))
        events: queue.SimpleQueue[Any] = stack.enter_context(capture_key_presses())
        stack.enter_context(_interrupt_on_termination())
        try:
            stack.enter_context(serve_commands(events))
        except (StreamGuardError, OSError) as error:
            if is_service:  # It has no other way to be muted.
                raise
            display.print_message(f"--mute and --status will not reach this instance: {error}")
        update_display = stack.enter_context(open_status_display(title, json_output=json_output))
        should_report_delay = isinstance(config.preset, BroadcastPreset)
        status = _run_session(
            session, events, update_display, is_service=is_service, should_report_delay=should_report_delay
        )
    if json_output and status:
        display.print_json(format_record(status) | {"summary": session.summary.to_dict()})
    finish_stream(session.summary)


def validate_make_default(sound_system: "SoundSystem", output_device: str | None, *, make_default: bool) -> None:
    """Raise `UsageError` if --make-default is set and cannot work."""
    if make_default and output_device is not None:
        raise UsageError("--make-default applies to the virtual microphone, so it cannot be combined with --output")
    if make_default and not sound_system.can_set_default:
        raise UsageError("--make-default requires PulseAudio or PipeWire: set the default in the sound settings")


def restore_default_microphone(sound_system: "SoundSystem") -> None:
    """Undo --make-default if that is safe, and say what happened."""
    try:
        if sound_system.restore_default_microphone():
            display.print_message("Restored the default microphone. It is not protected.")
    except DeviceError as error:
        display.print_message(f"StreamGuard is still the default microphone. {error}.")
        display.print_message("Next: `streamguard devices --remove` restores the old default.")


def _reject_other_options(context: Context, flag: str) -> None:
    """An ignored option would let the user believe that it is in effect."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE" and parameter.opts[0] not in (flag, "--json"):
            raise UsageError(f"{flag} controls a running instance, so it cannot be combined with {parameter.opts[0]}")


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that the session ends in order. An ignored signal stays ignored."""
    with ExitStack() as stack:
        for number in [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _open_route(
    input_device: str | None, output_device: str | None, *, make_default: bool, should_wait: bool
) -> "tuple[SoundSystem, Route]":
    """Select the devices. With `should_wait`, retry until they are available."""
    from streamguard.streaming.devices.factory import detect_sound_system

    last_message = None
    while True:
        try:
            sound_system = detect_sound_system()
            validate_make_default(sound_system, output_device, make_default=make_default)
            route = sound_system.select_route(input_device, output_device)
            sound_system.require_unused_output(route)
        except (DeviceError, UsageError) as error:
            if not should_wait:
                raise
            if str(error) != last_message:
                display.print_message(f"Waiting: {error}")
            last_message = str(error)
            time.sleep(_DEVICE_RETRY_INTERVAL_S)
        else:
            return sound_system, route


def _run_session(
    session: "LiveSession",
    events: "queue.SimpleQueue[Any]",
    update_display: "Callable[[SessionStatus], None]",
    *,
    is_service: bool,
    should_report_delay: bool,
) -> "SessionStatus | None":
    """Handle `events`, which are keys and control requests, until a quit key or a signal. Return the last status."""
    from streamguard.cli.alerts import send_notification
    from streamguard.cli.live_display import format_record
    from streamguard.streaming.live.control import ControlRequest
    from streamguard.streaming.service import load_mute_state, save_mute_state

    session.is_muted = was_muted = is_service and load_mute_state()
    status = None
    event: str | ControlRequest | None = None
    with suppress(KeyboardInterrupt):
        while event not in _QUIT_KEYS:
            command: Command | None = event.command if isinstance(event, ControlRequest) else None
            if event in _MUTE_KEYS or command == "toggle":
                session.is_muted = not session.is_muted
            elif command in ("mute", "unmute"):
                session.is_muted = command == "mute"
            elif event == _PLAYBACK_CHECK_KEY:
                session.playback_check.start_recording()
            status = session.poll_status()
            if is_service and status.is_muted != was_muted:
                save_mute_state(is_muted=status.is_muted)
            was_muted = status.is_muted
            if isinstance(event, ControlRequest):
                event.send_reply(format_record(status))
            if command == "toggle":  # A desktop shortcut shows no output.
                send_notification("Muted" if status.is_muted else "Unmuted")
            if should_report_delay and status.is_sending:
                display.print_message(f"The audio latency is {status.latency_ms:.0f} ms: delay the video by as much.")
                should_report_delay = False
            update_display(status)
            try:
                event = events.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                event = None
    return status


def _print_startup_notes(config: "StreamConfig", route: "Route", *, is_service: bool) -> None:
    from streamguard.cli.alerts import can_show_notifications

    notes = config.format_coverage()
    if route.virtual_microphone_label and not is_service:
        notes.append(
            f'Choose "{route.virtual_microphone_label}" as the microphone in your app. M must then silence it.'
        )
    if not route.input.on_server:
        notes.append("On this system streamguard cannot detect whether another app is recording the raw microphone.")
    if not can_show_notifications():
        notes.append("Alerts will only ring the terminal bell: install notify-send (libnotify-bin) to see them too.")
    for note in notes:
        display.print_message(note)


def _alert_user(message: str) -> None:
    from streamguard.cli.alerts import send_alert

    display.print_message(message)
    send_alert(display.escape_unprintable(message))
