"""`streamguard enroll`."""

import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamguard.cli import display, options
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.progress import show_fraction
from streamguard.errors import UsageError

if TYPE_CHECKING:
    from streamguard_kernels.jit import Floats

_PASSAGE_WIDTH = 76


def enroll(
    audio_paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[AUDIO|DIR]...",
            help="A minute or more of your speech, without other speakers. Default: record a passage that you read.",
        ),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="The profile to write. Default: the one that `live` loads."
        ),
    ] = None,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    preset_source: options.Preset = "live",
    input_device: options.InputDevice = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Train a guard on your voice, for `live` and `protect`. Run it again to resume."""
    from streamguard.api import enrollment
    from streamguard.cli.summary import print_report

    settings: dict[str, Any] = {
        "output_path": output_path,
        "preset": preset_source,
        "encoders": encoders or (),
        "without": excluded_encoders or (),
        "device": device,
        "overwrite": overwrite,
    }
    if audio_paths:
        train_guard = partial(enrollment.enroll, audio_paths, **settings)
    else:
        train_guard = partial(enrollment.Enroller(**settings).enroll, _record_passage(input_device))
    try:
        with show_fraction("Training your guard") as progress:
            result = train_guard(progress=progress)
    except KeyboardInterrupt:
        display.print_message("Interrupted. Run the same command again to resume.")
        raise

    if json_output:
        display.print_json(result.to_dict())
    else:
        print_report("Speech held out from training", result.report)
    display.print_message(
        f"Saved {result.profile_path}. Keep it secret: some cloners could work from the embeddings in it."
    )
    if not result.report.fully_protected:
        raise typer.Exit(ExitCode.NOT_FULLY_PROTECTED)


def _record_passage(input_device: str | None) -> "tuple[Floats, int]":
    """Display the passage, and record the microphone until the user presses Enter. Return the audio and its rate."""
    from streamguard.streaming.devices.microphone import record_microphone

    if not sys.stdin.isatty():
        raise UsageError("pass audio files, or run enroll in a terminal to record a passage")
    return record_microphone(input_device, _prompt_with_passage)


def _prompt_with_passage() -> None:
    from streamguard.api.enrollment import ENROLLMENT_PASSAGE

    display.print_message("Recording. Read this aloud as you would speak in a call, then press Enter.")
    for paragraph in ENROLLMENT_PASSAGE.split("\n\n"):
        for line in ["", *textwrap.wrap(paragraph, _PASSAGE_WIDTH)]:
            display.print_message(f"  {line}")
    sys.stdin.readline()
