"""`check` and `Checker`: whether the speakers of reference audio or a profile are recognized in a recording."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from streamguard.api.arguments import (
    MODEL_LOADING_LOCK,
    AudioSource,
    list_audio_sources,
    resolve_audio_source,
    validate_arguments,
)
from streamguard.audio.array_recording import ArrayRecording
from streamguard.audio.reader import AudioFile
from streamguard.config.preset import DEFAULT_PRESET, PresetSource, load_preset
from streamguard.config.profile import Profile, load_profile
from streamguard.encoders.loading import EncoderSource
from streamguard.protection.progress import FractionCallback, JobProgress
from streamguard.scoring import check as scoring
from streamguard.scoring.report import Report

if TYPE_CHECKING:
    from streamguard.scoring.html import PageSection

VoiceSource: TypeAlias = AudioSource | Profile | bytes
_REFERENCE_WEIGHT = 0.3  # in the progress of `check`


class Checker:
    """Holds the encoders and the reference speakers, for any number of recordings. Concurrent calls are serialized.

    Args:
        voice: Unprotected speech of one or more speakers: a file, a directory, an array, an `(array, sample_rate)`
            pair, a profile's path or bytes, or a list of these. Arrays are not copied, so do not modify them.
        sample_rate: Of the arrays that are not in a pair, in Hz.
        preset: Its encoders score the recordings, unless `voice` has a profile.
        encoders, without, progress, cancel_event: As for `Protector`.

    Raises:
        StreamGuardError: An argument is invalid, a reference is unreadable, or none contains speech.
    """

    @validate_arguments
    def __init__(
        self,
        voice: VoiceSource | Sequence[VoiceSource],
        sample_rate: int | None = None,
        *,
        preset: PresetSource = DEFAULT_PRESET,
        encoders: Sequence[EncoderSource] = (),
        without: Sequence[str] = (),
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> None:
        references = [
            load_profile(source)
            if isinstance(source, Profile | bytes | bytearray | memoryview)
            else resolve_audio_source(f"voice[{index}]", source, sample_rate)
            for index, source in enumerate(list_audio_sources("voice", voice))
        ]
        self._lock = threading.Lock()  # The search for a recording's original has a read position.
        with JobProgress(progress, cancel_event) as job_progress:
            self._checker = scoring.Checker(
                references,
                load_preset(preset),
                list(encoders),
                list(without),
                advance=job_progress.advance,
                loading_lock=MODEL_LOADING_LOCK,
            )

    @validate_arguments
    def check(
        self,
        recording: AudioSource | AudioFile | ArrayRecording,
        sample_rate: int | None = None,
        *,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> Report:
        """Score a file, an array at `sample_rate` or an `(array, sample_rate)` pair against every reference speaker.

        It may be trimmed or re-encoded. If a reference is its original, the report also predicts quality.
        """
        with JobProgress(progress, cancel_event) as job_progress:
            opened_recording = _open_recording(recording, sample_rate)
            with job_progress.hold_lock(self._lock):
                return self._checker.check_recording(opened_recording, job_progress.advance)

    def build_page_section(self, recording: AudioFile, report: Report) -> "PageSection":
        """Return the part of `check --html` for a recording that this instance has scored."""
        from streamguard.scoring.html import build_section

        with self._lock:
            return build_section(self._checker, recording, report)


@validate_arguments
def check(
    recording: AudioSource,
    sample_rate: int | None = None,
    *,
    voice: VoiceSource | Sequence[VoiceSource],
    preset: PresetSource = DEFAULT_PRESET,
    encoders: Sequence[EncoderSource] = (),
    without: Sequence[str] = (),
    progress: FractionCallback | None = None,
    cancel_event: threading.Event | None = None,
) -> Report:
    """The one-line form of `Checker(voice, ...).check(recording)`. It returns any verdict: see `fully_protected`."""

    def scale_progress(start: float, weight: float) -> FractionCallback | None:
        """The end of the references is the start of the recording, and is reported once."""
        return progress and (lambda fraction: (start or fraction < 1) and progress(start + weight * fraction))

    opened_recording = _open_recording(recording, sample_rate)
    checker = Checker(
        voice,
        sample_rate,
        preset=preset,
        encoders=encoders,
        without=without,
        progress=scale_progress(0, _REFERENCE_WEIGHT),
        cancel_event=cancel_event,
    )
    recording_progress = scale_progress(_REFERENCE_WEIGHT, 1 - _REFERENCE_WEIGHT)
    return checker.check(opened_recording, progress=recording_progress, cancel_event=cancel_event)


def _open_recording(
    recording: AudioSource | AudioFile | ArrayRecording, sample_rate: int | None
) -> AudioFile | ArrayRecording:
    if isinstance(recording, AudioFile):
        return recording
    source = resolve_audio_source("recording", recording, sample_rate)
    return AudioFile.open(source) if isinstance(source, Path) else source
