"""The entry point of `streamguard`. Each command imports its implementation lazily, so that --help is fast."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from streamguard import __version__
from streamguard.cli import (
    anonymize,
    audit_asr,
    bench,
    check,
    devices,
    enroll,
    evaluate,
    leakage,
    live,
    models,
    pipe,
    plugin,
    presets,
    protect,
    service,
)
from streamguard.cli import app as app_module
from streamguard.cli.display import print_error, print_result
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.log_handler import install_log_handler
from streamguard.cli.options import StrictCommand
from streamguard.cli.standard_streams import prepare_standard_streams
from streamguard.errors import StreamGuardError, UsageError
from streamguard.runtime.parallel import retain_freed_memory

app = typer.Typer(
    help="Protect speech from voice cloning: it is predicted to sound nearly the same, but the targeted speaker "
    "encoders no longer match it to its speaker. Other encoders, and cloners that copy from the audio, may still work.",
    epilog="Exit status: 0 success, 1 failure, 2 usage error, 3 not fully protected.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("app", cls=StrictCommand)(app_module.app)
app.command("protect", cls=StrictCommand)(protect.protect)
app.command("check", cls=StrictCommand)(check.check)
app.command("enroll", cls=StrictCommand)(enroll.enroll)
app.command("live", cls=StrictCommand)(live.live)
app.command("pipe", cls=StrictCommand)(pipe.pipe)
app.command("bench", cls=StrictCommand)(bench.bench)
app.command("evaluate", cls=StrictCommand)(evaluate.evaluate)
app.command("anonymize", cls=StrictCommand)(anonymize.anonymize)
app.command("leakage", cls=StrictCommand)(leakage.leakage)
app.command("audit-asr", cls=StrictCommand)(audit_asr.audit_asr)
app.command("devices", cls=StrictCommand)(devices.devices)
app.command("presets", cls=StrictCommand)(presets.presets)
app.add_typer(models.app, name="models")
app.add_typer(plugin.app, name="plugin")
app.add_typer(service.app, name="service")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"streamguard {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks handle them."""


def main() -> None:
    """Run the command in `sys.argv` and exit. An expected error is printed as one line, without a traceback."""
    prepare_standard_streams()
    retain_freed_memory()
    # Cycle collection over the libraries' objects, during import and again at exit, takes a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    install_log_handler()
    try:
        app()
    except (StreamGuardError, OSError, UnicodeEncodeError) as error:  # The last: a path outside the locale's encoding.
        print_error(error)
        sys.exit(ExitCode.USAGE_ERROR if isinstance(error, UsageError) else ExitCode.FAILURE)
