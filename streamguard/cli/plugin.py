"""`streamguard plugin` and its subcommands."""

from pathlib import Path
from typing import Annotated

import typer

from streamguard.cli import display, options
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.options import StrictCommand

app = typer.Typer(help="Install or remove your guard as an LV2 plug-in for audio programs.", no_args_is_help=True)

_PluginDirectory = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="DIR",
        file_okay=False,
        help="The directory that holds the bundle streamguard.lv2. Default: your LV2 directory, on Linux ~/.lv2.",
    ),
]


@app.command("install", cls=StrictCommand)
def install_plugin(
    profile_path: options.ProfilePath = None,
    preset_source: Annotated[
        str, typer.Option("--preset", metavar="NAME|FILE", help="live, live-fast, or a YAML file that extends one.")
    ] = "live",
    plugin_directory: _PluginDirectory = None,
) -> None:
    """Compile your guard into a mono and a stereo LV2 plug-in, which need no Python. This requires a C compiler."""
    from streamguard.engine.guard import Guard
    from streamguard.plugin.bundle import get_default_plugin_directory, install_bundle
    from streamguard.plugin.ports import MONO_URI, STEREO_URI

    guard = Guard(profile_path, preset=preset_source)
    with display.stderr_console.status("Compiling"):
        bundle_path = install_bundle(guard, plugin_directory or get_default_plugin_directory())
    display.print_result(f"Installed {bundle_path}, with the plug-ins {MONO_URI} and {STEREO_URI}")
    if plugin_directory:
        display.print_message(f"A host finds them if it searches {plugin_directory.absolute()}, as through LV2_PATH.")
    display.print_message(guard.profile.format_coverage())
    display.print_message("A plug-in scores nothing: verify a recording with `streamguard check`.")
    if not all(encoder.protected for encoder in guard.profile.encoders):
        raise typer.Exit(ExitCode.NOT_FULLY_PROTECTED)


@app.command("remove", cls=StrictCommand)
def remove_plugin(plugin_directory: _PluginDirectory = None) -> None:
    """Delete the plug-in. A host that used it may then pass audio through unprotected."""
    from streamguard.plugin.bundle import BUNDLE_NAME, get_default_plugin_directory, remove_bundle

    plugin_directory = plugin_directory or get_default_plugin_directory()
    if remove_bundle(plugin_directory):
        display.print_result(f"Removed {plugin_directory / BUNDLE_NAME}")
        display.print_message("A host that used it may now pass audio through unprotected.")
    else:
        display.print_result(f"No plug-in is installed in {plugin_directory}")
