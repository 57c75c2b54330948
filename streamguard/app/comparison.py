"""The compare job: one excerpt through several presets, as clips of equal length and loudness."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import soundfile
from streamguard_kernels.jit import Floats

from streamguard.app.jobs import Job, OutputFile
from streamguard.app.settings import AppSettings, PresetChoice
from streamguard.app.tasks import create_protector, serialize_report
from streamguard.audio.reader import AudioFile
from streamguard.audio.track import Track
from streamguard.errors import StreamGuardError
from streamguard.protection.progress import JobCancelledError

EXCERPT_S = 10
_MAX_ORIGINAL_PEAK = 0.5  # Headroom for a clip whose peak is higher at the same loudness.


def compare_presets(settings: AppSettings, choices: Sequence[PresetChoice], start_s: float | None, job: Job) -> None:
    """Add each clip to `job.result` as soon as it exists, the original first. A failed preset does not stop others."""
    (upload,) = job.uploads
    track = AudioFile.open(upload.path).tracks[0]
    excerpt, start_s = read_excerpt(track, start_s)
    original = _downmix_surround(excerpt)
    original = original * np.float32(_MAX_ORIGINAL_PEAK / max(np.abs(original).max(), _MAX_ORIGINAL_PEAK))
    excerpt_fields = {"start_s": start_s, "length_s": len(excerpt) / track.sample_rate, "duration_s": track.duration_s}
    clips: list[dict[str, Any]] = []

    def publish_clip(audio: Floats | None, **fields: Any) -> None:
        key = None if audio is None else f"clip-{len(clips)}.wav"
        if key:
            soundfile.write(job.directory / key, audio, track.sample_rate, "FLOAT")
            job.outputs[key] = OutputFile(job.directory / key, key)
        clips.append({"output": key, **fields})
        job.result = {**excerpt_fields, "clips": list(clips)}

    def report_progress(index: int, fraction: float) -> None:
        job.set_progress((index + fraction) / len(choices))

    publish_clip(original, preset=None)
    for index, choice in enumerate(choices):
        if job.cancel_event.is_set():
            raise JobCancelledError("the comparison was cancelled")
        try:
            protected, report = create_protector(settings, choice).protect_and_report(
                excerpt, track.sample_rate, progress=partial(report_progress, index), cancel_event=job.cancel_event
            )
        except JobCancelledError:
            raise
        except StreamGuardError as error:
            publish_clip(None, preset=choice.preset.name, error=job.format_error(error))
        else:
            matched = match_loudness(_downmix_surround(protected), original, track.sample_rate)
            publish_clip(matched, preset=choice.preset.name, report=serialize_report(report))


def read_excerpt(track: Track, start_s: float | None) -> tuple[Floats, float]:
    """Return up to `EXCERPT_S` of `track` as (samples, channels), and its start, which is limited so that it fits.

    If `start_s` is None, the excerpt is from the middle: recordings often begin and end with music.
    """
    sample_count = min(EXCERPT_S * track.sample_rate, track.sample_count)
    max_start = track.sample_count - sample_count
    start = max_start // 2 if start_s is None else round(min(start_s * track.sample_rate, max_start))
    slices, position = [], 0
    for block in track.read_blocks():
        if position + len(block) > start:
            slices.append(block[max(start - position, 0) :])
        position += len(block)
        if position >= start + sample_count:
            break
    return np.concatenate(slices)[:sample_count], start / track.sample_rate


def match_loudness(audio: Floats, reference: Floats, sample_rate: int) -> Floats:
    """Scale `audio` to the loudness of `reference`, or return it unchanged if either has no measurable loudness."""
    import pyloudnorm  # Its import of scipy.signal would delay the page's start.

    meter = pyloudnorm.Meter(sample_rate)  # ITU-R BS.1770
    with suppress(ValueError):  # The audio is shorter than one gating block of 0.4 s.
        audio_lufs, reference_lufs = (float(meter.integrated_loudness(samples)) for samples in (audio, reference))
        if math.isfinite(gain_db := reference_lufs - audio_lufs):
            return audio * np.float32(10 ** (gain_db / 20))
    return audio


def _downmix_surround(audio: Floats) -> Floats:
    """Browsers drop channels of a layout that they do not know."""
    return audio if audio.shape[1] <= 2 else audio.mean(axis=1, keepdims=True)
