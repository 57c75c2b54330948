"""`streamguard service` and its subcommands."""

from contextlib import suppress
from pathlib import Path

import typer

from streamguard.cli import display, live, live_control, options
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.options import StrictCommand

app = typer.Typer(help="Run `streamguard live` in the background, from every login.", no_args_is_help=True)


@app.command("install", cls=StrictCommand)
def install_service(
    profile_path: options.ProfilePath = None,
    preset_source: options.Preset = "live",
    input_device: options.InputDevice = None,
    output_device: live.OutputDevice = None,
    mute_on_accept: live.MuteOnAccept = False,
    make_default: live.MakeDefault = False,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    device: options.Device = "auto",
) -> None:
    """Install and start the service, or replace its options. They are those of `live`."""
    from streamguard.config.preset import list_builtin_presets
    from streamguard.encoders.config import load_catalog
    from streamguard.streaming.config import build_stream_config
    from streamguard.streaming.devices.factory import detect_sound_system
    from streamguard.streaming.service import get_service_manager

    manager = get_service_manager()
    encoders, excluded_encoders = encoders or [], excluded_encoders or []
    # Invalid options must fail here, and not in a log.
    config = build_stream_config(
        preset_source, profile_path, preload_encoders=True, encoders=encoders, exclude=excluded_encoders, device=device
    )
    sound_system = detect_sound_system()
    live.validate_make_default(sound_system, output_device, make_default=make_default)
    route = sound_system.select_route(input_device, output_device)

    # The service has another working directory, so paths must be absolute.
    arguments = [
        f"--preset={preset_source if preset_source in list_builtin_presets() else Path(preset_source).absolute()}",
        f"--device={device}",
        *([f"--profile={profile_path.absolute()}"] if profile_path else []),
        *([f"--input={route.input.name}"] if input_device is not None else []),
        *([f"--output={route.output.name}"] if output_device is not None else []),
        *(["--mute-if-recognised"] if mute_on_accept else []),
        *(["--make-default"] if make_default else []),
        *(f"--encoder={source if source in load_catalog() else Path(source).absolute()}" for source in encoders),
        *(f"--without={name if name in load_catalog() else Path(name).absolute()}" for name in excluded_encoders),
    ]
    manager.install(arguments)
    if not make_default:  # A previous installation may have had the option.
        live.restore_default_microphone(sound_system)
    for line in config.format_coverage():
        display.print_message(line)
    display.print_message(f"Installed and started {manager.path}.")
    microphone_label = route.virtual_microphone_label or route.output.label
    display.print_message(
        f'Choose "{microphone_label}" as the microphone in your app. `streamguard live --mute` must then silence it.'
    )


@app.command("uninstall", cls=StrictCommand)
def uninstall_service() -> None:
    """Stop and remove the service, and restore the default microphone."""
    from streamguard.streaming.devices.factory import detect_sound_system
    from streamguard.streaming.service import get_service_manager

    if not get_service_manager().uninstall():
        display.print_message("The service is not installed.")
        return
    display.print_message("Removed the service. The virtual microphone stays, silent, until `devices --remove`.")
    live.restore_default_microphone(detect_sound_system())


@app.command("status", cls=StrictCommand)
def print_service_status(json_output: options.JsonOutput = False) -> None:
    """Show the state of the service and of its stream. Exits with 1 unless both are running."""
    from streamguard.streaming.live.control import NotRunningError, send_command
    from streamguard.streaming.service import get_service_manager

    manager = get_service_manager()
    state = manager.get_state() if manager.is_installed else "not installed"
    record = None
    if state == "running":
        with suppress(NotRunningError):
            record = send_command("status")
    if json_output:
        display.print_json({"service": state, "live": record})
    else:
        display.print_result(f"Service: {state}")
        if record:
            live_control.print_record(record)
        elif manager.is_installed:
            display.print_result(f"Nothing is being sent. The log is in: {manager.log_location}")
    if record is None:
        raise typer.Exit(ExitCode.FAILURE)
    live_control.exit_if_unprotected(record)
