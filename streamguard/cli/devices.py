"""`streamguard devices`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from streamguard.cli import display, options

if TYPE_CHECKING:
    from streamguard.streaming.devices.routing import Device


def devices(
    remove: Annotated[
        bool,
        Option("--remove", help="Remove the virtual microphone that `live` created on Linux, and undo --make-default."),
    ] = False,
    json_output: options.JsonOutput = False,
) -> None:
    """List the sound devices that --input and --output accept."""
    from streamguard.streaming.devices.factory import detect_sound_system

    sound_system = detect_sound_system()
    if remove:
        if sound_system.remove_virtual_microphone():
            display.print_message("Removed the virtual microphone.")
        else:
            display.print_message("No virtual microphone created by streamguard was found.")
        return
    available_devices = sound_system.list_devices()
    if json_output:
        for device in available_devices:
            display.print_json(device.to_dict())
    elif available_devices:
        display.print_table(["", "device", "name", ""], map(_format_row, available_devices))
    else:
        display.print_message("No sound device was found.")


def _format_row(device: "Device") -> list[str]:
    note = "default" if device.is_default else "virtual" if device.is_virtual else ""
    return [device.direction, device.label, device.name, note]
