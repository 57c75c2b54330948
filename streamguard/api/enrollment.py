"""`enroll` and `Enroller`: train a speaker's guard, and save their profile."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamguard.api.arguments import (
    MODEL_LOADING_LOCK,
    AudioSource,
    PathSource,
    list_audio_sources,
    resolve_audio_source,
    validate_arguments,
)
from streamguard.audio.array_recording import ArrayRecording
from streamguard.audio.reader import find_audio_files
from streamguard.config.preset import DEFAULT_LIVE_PRESET, GuardPreset, PresetSource, load_guard_preset
from streamguard.config.profile import get_default_profile_path
from streamguard.encoders.loading import EncoderSource, load_encoders, select_encoders
from streamguard.errors import ProfileError
from streamguard.protection.enrollment_audio import extract_enrollment_speech, read_audio_inputs
from streamguard.protection.output_paths import validate_output_path
from streamguard.protection.progress import FractionCallback, JobProgress
from streamguard.runtime.device_setting import set_requested_device
from streamguard.scoring.advice import Operation
from streamguard.scoring.report import Report

logger = logging.getLogger(__name__)
_ENROLLMENT_LOCK = threading.Lock()  # Exporting a guard changes global state in torch, and a job uses every core.

ENROLLMENT_PASSAGE = """\
Early on Thursday, the baker pushed open her shutters and found the whole square under water. Had the river really
risen that far in one night? She pulled on her boots, fetched a wooden oar from the garage, and shouted to the boy
next door. "Quick, Joe! Bring the big blue tub and a good length of rope."

They measured the depth by the church steps, then paddled from house to house with warm loaves, cheese and a jug of
coffee. Some neighbours laughed; others just stared. One old judge, who usually avoided everybody, asked whether he
might join the voyage. Why not? By noon there were six of them, singing loudly and rather badly.

The flood went down on the seventh of June, leaving thick mud, a few puzzled fish, and a zebra-striped sofa that
nobody would admit to owning. Yet when people talk about that week now, they hardly mention the damage. They remember
the smell of fresh bread drifting over the water, and how pleasant it was, for once, to have nowhere else to be."""


@dataclass(frozen=True)
class EnrollmentResult:
    """The profile is saved whatever the verdict: check `report.fully_protected`."""

    profile_path: Path
    step_count: int
    report: Report  # on the speech that was held out from training

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {"profile": str(self.profile_path), "steps": self.step_count, **self.report.as_record()}


class Enroller:
    """`enroll` in two steps, so that a wrong option or a missing model is reported before the speaker is recorded.

    The arguments are those of `enroll`. Concurrent enrollments in one process are serialized.
    """

    @validate_arguments
    def __init__(
        self,
        output_path: PathSource | None = None,
        *,
        preset: PresetSource = DEFAULT_LIVE_PRESET,
        encoders: Sequence[EncoderSource] = (),
        without: Sequence[str] = (),
        device: str = "auto",
        overwrite: bool = False,
    ) -> None:
        from streamguard.runtime.torch_device import choose_device

        self._preset, self._overwrite = load_guard_preset(preset), overwrite
        self._profile_path = _resolve_profile_path(output_path, self._preset, [], overwrite=overwrite)
        self._device = choose_device(device)
        set_requested_device(device)
        sources = select_encoders(self._preset.encoders, list(encoders), list(without))
        with MODEL_LOADING_LOCK:
            self._encoders, self._unavailable_encoders = load_encoders(sources)

    @validate_arguments
    def enroll(
        self,
        audio: AudioSource | Sequence[AudioSource | ArrayRecording],
        sample_rate: int | None = None,
        *,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> EnrollmentResult:
        """Train on `audio`, and save the profile."""
        from streamguard.protection.enrollment import EnrollmentJob

        sources = _resolve_sources(audio, sample_rate)
        with JobProgress(progress, cancel_event) as job_progress, job_progress.hold_lock(_ENROLLMENT_LOCK):
            _resolve_profile_path(self._profile_path, self._preset, sources, overwrite=self._overwrite)
            audio_inputs = read_audio_inputs(sources, on_chunk=lambda: job_progress.advance(0))
            speech = extract_enrollment_speech(audio_inputs, self._encoders)
            job = EnrollmentJob(
                speech, self._profile_path, self._preset, self._encoders, self._unavailable_encoders, self._device
            )
            if job.completed_steps:
                logger.info("Resuming at step %d of %d", job.completed_steps, job.total_steps)
            advance = job_progress.create_phase(1 / job.total_steps)
            advance(job.completed_steps)
            try:
                report = job.train_guard(advance)
            except OSError as error:
                raise ProfileError(f"cannot write {self._profile_path}: {error.strerror or error}") from error
        operation = Operation.ENROLL_SHIFTED if self._preset.is_shifted else Operation.ENROLL
        return EnrollmentResult(self._profile_path, job.completed_steps, report.with_operation(operation))


@validate_arguments
def enroll(
    audio: AudioSource | Sequence[AudioSource],
    sample_rate: int | None = None,
    *,
    output_path: PathSource | None = None,
    preset: PresetSource = DEFAULT_LIVE_PRESET,
    encoders: Sequence[EncoderSource] = (),
    without: Sequence[str] = (),
    device: str = "auto",
    overwrite: bool = False,
    progress: FractionCallback | None = None,
    cancel_event: threading.Event | None = None,
) -> EnrollmentResult:
    """Train a guard on one speaker's voice, and save their profile. This takes minutes.

    A cancelled call writes no profile. It keeps its owner-only checkpoint PROFILE.unfinished, from which the next call
    resumes.

    Args:
        audio: A minute or more of one speaker: a file, a directory, an array, an `(array, sample_rate)` pair, or a
            list of these.
        sample_rate: Of the arrays that are not in a pair, in Hz.
        output_path: The default is the profile that `Guard` and `live` load for `preset`.
        preset: "live", "live-fast", "shifted", or a YAML file that extends "live".
        overwrite: Whether an existing profile is replaced.
        encoders, without, device, progress, cancel_event: As for `Protector`.

    Raises:
        AudioError: The audio is unreadable, silent, clipped or too short, or has more than one speaker.
    """
    sources = _resolve_sources(audio, sample_rate)
    _resolve_profile_path(output_path, load_guard_preset(preset), sources, overwrite=overwrite)  # before models load
    enroller = Enroller(
        output_path, preset=preset, encoders=encoders, without=without, device=device, overwrite=overwrite
    )
    return enroller.enroll(sources, progress=progress, cancel_event=cancel_event)


def _resolve_profile_path(
    output_path: PathSource | None, preset: GuardPreset, sources: Sequence[Path | ArrayRecording], *, overwrite: bool
) -> Path:
    """Raise `UsageError` if the path is one of `sources`, or exists without `overwrite`."""
    profile_path = get_default_profile_path(shifted=preset.is_shifted) if output_path is None else Path(output_path)
    input_files = [file for source in sources if isinstance(source, Path) for file in find_audio_files(source)]
    validate_output_path(profile_path, input_files, overwrite=overwrite)
    return profile_path


def _resolve_sources(audio: object, sample_rate: int | None) -> list[Path | ArrayRecording]:
    sources = list_audio_sources("audio", audio)
    names = ["the recording"] if len(sources) == 1 else [f"audio[{index}]" for index in range(len(sources))]
    return [resolve_audio_source(name, source, sample_rate) for name, source in zip(names, sources, strict=True)]
