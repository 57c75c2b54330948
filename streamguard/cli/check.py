"""`streamguard check`."""

from pathlib import Path
from typing import Annotated

import typer

from streamguard.cli import display, options
from streamguard.cli.exit_codes import ExitCode
from streamguard.errors import AudioError


def check(
    recordings: Annotated[
        list[Path],
        typer.Argument(metavar="RECORDING...", help="Files or directories. They may be trimmed or re-encoded."),
    ],
    reference_paths: Annotated[
        list[Path],
        typer.Option(
            "--voice",
            metavar="AUDIO|DIR|PROFILE",
            help="Reference audio: unprotected speech of one or more speakers. With the original recording, quality is "
            "reported too. Repeatable.",
        ),
    ],
    preset_source: options.Preset = "balanced",
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Score recordings against every speaker in --voice. Exits 3 unless all are verified as protected."""
    from streamguard.api.checker import Checker
    from streamguard.audio.reader import AudioFile, find_audio_files
    from streamguard.cli.summary import print_report
    from streamguard.protection.output_paths import validate_output_path

    paths = [file for path in recordings for file in find_audio_files(path)]
    if html_path:
        reference_files = [file for path in reference_paths for file in find_audio_files(path)]
        validate_output_path(html_path, [*paths, *reference_files], overwrite=overwrite)
    checker, page_sections, exit_codes = None, [], set()
    for path in paths:
        try:
            recording = AudioFile.open(path)
        except AudioError as error:
            display.print_error(error)
            if json_output and len(paths) > 1:
                display.print_json({"input": str(path), "error": str(error)})
            exit_codes.add(ExitCode.FAILURE)
            continue
        if checker is None:  # The models are loaded only once a recording has proved readable.
            checker = Checker(
                reference_paths, preset=preset_source, encoders=encoders or (), without=excluded_encoders or ()
            )
        report = checker.check(recording)
        if json_output:
            display.print_json({"input": str(path), **report.as_record()})
        else:
            print_report(str(path), report)
        if not report.fully_protected:
            exit_codes.add(ExitCode.NOT_FULLY_PROTECTED)
        if html_path:
            page_sections.append(checker.build_page_section(recording, report))
    if html_path and page_sections:
        from streamguard.scoring.html import write_page

        contains_original = write_page(html_path, page_sections)
        warning = " It holds the unprotected voice: do not share it." if contains_original else ""
        display.print_message(f"Wrote {html_path}.{warning}")
    if exit_codes:
        raise typer.Exit(min(exit_codes))
