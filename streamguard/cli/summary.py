"""The summary of a scored recording, for a reader who does not know speaker verification."""

import typer

from streamguard.cli import display
from streamguard.cli.exit_codes import ExitCode
from streamguard.scoring.advice import get_not_covered_advice
from streamguard.scoring.report import Report, Status, format_spans, format_timestamp
from streamguard.streaming.summary import StreamSummary

_LEGEND = (
    "Similarity to the speaker's voice, where 1 is identical: before and after protection, in the worst 3 s, "
    "and over the whole of their speech. An encoder recognises the speaker from the limit up."
)


def print_report(title: str, report: Report) -> None:
    """Print the scores, the verdict and the advice of `report`."""
    method = f", preset {report.method}" if report.method else ""
    speech = f"with {format_timestamp(report.speech_s)} of speech"
    display.print_result(f"{title} ({format_timestamp(report.duration_s)}, {speech}{method})", "bold")
    for speaker in report.speakers:
        times = f", at {format_spans(speaker.times)}" if speaker.times else ""
        source = f" (from {speaker.source})" if speaker.source else ""
        display.print_result(f"Speaker {speaker.number}{source}{times}: {speaker.verdict}")
    rows = [
        [
            str(speaker.number),
            scores.encoder,
            "–" if scores.clean_mean is None else f"{scores.clean_mean:.2f}",
            f"{scores.output_mean:.2f}",
            f"{scores.max_segment.similarity:.2f} at {format_timestamp(scores.max_segment.start_s)}",
            f"{scores.pooled_score:.2f}",
            f"{scores.threshold:.2f}",
            scores.verdict.value,
        ]
        for speaker in report.speakers
        for scores in speaker.scores
    ]
    if rows:
        display.print_table(["speaker", "encoder", "before", "after", "worst 3 s", "whole", "limit", "verdict"], rows)
        display.print_result(_LEGEND, "dim")
    for scores in report.scores:
        display.print_result(
            f"{scores.encoder} is used by: {scores.used_by or 'whichever cloners use this file'}.", "dim"
        )
    if report.quality:
        display.print_result(report.format_quality())
    for line in report.verdict():
        display.print_result(line, "bold red" if line.startswith(("NOT", "INCONCLUSIVE")) else None)
    for advice in report.advice:
        display.print_result(f"Next: {advice.command_text}")


def finish_stream(summary: StreamSummary, failure_advice: str | None = None) -> None:
    """Print `summary` on standard error. Exit with status 3 unless the stream was protected or held no voice."""
    for line in summary.format_lines():
        display.print_message(line)
    if failure_advice and summary.status in (Status.RECOGNIZED, Status.INCONCLUSIVE):
        display.print_message(f"Next: {failure_advice}.")
    for name in summary.unavailable_encoders:
        display.print_message(f"Next: {get_not_covered_advice(name).command_text}")
    if summary.status not in (Status.PROTECTED, Status.NO_VOICE):
        raise typer.Exit(ExitCode.NOT_FULLY_PROTECTED)
