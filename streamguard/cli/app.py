"""`streamguard app`."""

from typing import Annotated

from typer import Option

from streamguard.cli import display, options


def app(
    port: Annotated[
        int, Option("--port", min=0, max=65_535, metavar="N", help="The port on 127.0.0.1. Default: any free one.")
    ] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the page's link.")] = False,
    preset_sources: Annotated[
        list[str] | None,
        Option(
            "--preset",
            metavar="NAME|FILE",
            help="Offer this preset instead of the default ones of its kind: for files, with a guard, or for streams "
            "only. Repeatable.",
        ),
    ] = None,
    profile_path: options.ProfilePath = None,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    device: options.Device = "auto",
) -> None:
    """Open a local page in the browser, to protect files, compare presets, enroll and run the live microphone."""
    from streamguard.runtime.optional_dependencies import require_extra

    require_extra("the page", "starlette", "uvicorn", "pyloudnorm", extra="app")

    from streamguard.app.server import serve_page
    from streamguard.app.settings import AppSettings

    settings = AppSettings.from_options(
        preset_sources or (), profile_path, encoders or (), excluded_encoders or (), device
    )
    serve_page(settings, port, _print_link, open_browser=not no_browser)


def _print_link(url: str) -> None:
    display.print_result(url)
    display.print_message("The page is at this link. Keep it secret. To end, press Quit on the page, or Ctrl-C here.")
