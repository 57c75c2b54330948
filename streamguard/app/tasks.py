"""The library calls behind the protect and enroll jobs, and their reports as JSON."""

import re
from dataclasses import asdict
from typing import Any

import streamguard
from streamguard.app.jobs import Job, OutputFile
from streamguard.app.settings import AppSettings, PresetChoice
from streamguard.scoring.report import Report, Status

# The name must state the verdict, since it is all that remains of the report once the file is downloaded.
_DOWNLOAD_LABELS = {
    Status.PROTECTED: "protected",
    Status.NOT_COVERED: "partly-protected",
    Status.NO_VOICE: "UNVERIFIED",
    Status.INCONCLUSIVE: "UNVERIFIED",
    Status.RECOGNIZED: "NOT-PROTECTED",
}
_MAX_STEM_BYTES = 180  # A browser would shorten a name near 255 bytes by cutting off the label.
# Path separators, control characters, and the bidirectional controls that could reorder the label.
_UNSAFE_NAME_PATTERN = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def create_protector(settings: AppSettings, choice: PresetChoice) -> "streamguard.Protector":
    """The result is not cached, so that each job uses the latest profile and retries a failed download."""
    return streamguard.Protector(
        choice.preset,
        profile=settings.profile_path if choice.needs_profile else None,
        encoders=settings.encoders,
        without=settings.excluded_encoders,
        device=settings.device,
        preload=False,  # A bad file then fails before any model is downloaded.
    )


def protect_upload(settings: AppSettings, choice: PresetChoice, job: Job) -> None:
    (upload,) = job.uploads
    result = create_protector(settings, choice).protect_file_and_report(
        upload.path, job.directory, progress=job.set_progress, cancel_event=job.cancel_event
    )
    assert result.report  # A failure raises, and the directory has no earlier output.
    download_name = format_download_name(upload.stem, result.report.status, result.output_path.suffix)
    job.outputs["output"] = OutputFile(result.output_path, download_name)
    job.result = {
        "report": serialize_report(result.report),
        "download_name": download_name,
        "dropped_metadata": result.dropped_metadata,
    }


def enroll_uploads(settings: AppSettings, job: Job, *, overwrite: bool) -> None:
    result = streamguard.enroll(
        [upload.path for upload in job.uploads],
        output_path=settings.profile_path,
        preset=settings.enrollment_preset,
        encoders=settings.encoders,
        without=settings.excluded_encoders,
        device=settings.device,
        overwrite=overwrite,
        progress=job.set_progress,
        cancel_event=job.cancel_event,
    )
    job.result = {"report": serialize_report(result.report)}


def format_download_name(stem: str, status: Status, suffix: str) -> str:
    safe_stem = _UNSAFE_NAME_PATTERN.sub("_", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{safe_stem or 'recording'}.{_DOWNLOAD_LABELS[status]}{suffix}"


def serialize_report(report: Report) -> dict[str, Any]:
    return {
        "status": report.status,
        "duration_s": report.duration_s,
        "protected_against": report.protected_against,
        "speakers": [
            {
                "number": speaker.number,
                "verdict": speaker.verdict,
                "timeline": [asdict(time_range) for time_range in speaker.timeline],
                "coverage": [asdict(coverage) for coverage in report.get_coverage(speaker)],
            }
            for speaker in report.speakers
        ],
        "quality": report.format_quality() if report.quality else None,
        "advice": [advice.text for advice in report.advice],
    }
