"""Validates enrollment audio and extracts its speech."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.array_recording import ArrayRecording, expand_directories, read_source_tracks
from streamguard.audio.arrays import resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.preprocessing import MIN_SIGNAL_RMS, normalize_level
from streamguard.audio.vad import VoiceDetector, get_sample_indices
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder
from streamguard.errors import AudioError
from streamguard.protection.track_pipeline import split_track
from streamguard.scoring.reference import CleanReference
from streamguard.scoring.reference_speakers import SpeakerCollector

MIN_ENROLLMENT_S, MAX_ENROLLMENT_S = 25, 600
_MAX_CLIPPED_FRACTION = 0.005
SINGLE_SPEAKER_SCORE = 0.55  # Lower than for summaries, so that one speaker in two rooms is not rejected.


class AudioInput(NamedTuple):
    name: str  # of the recording, for error messages
    chunk: Chunk


def read_audio_inputs(
    sources: Sequence[Path | ArrayRecording], on_chunk: Callable[[], None] = lambda: None
) -> Iterator[AudioInput]:
    """Yield the first decodable track of each recording in `sources` (files, directories or arrays), chunk by chunk."""
    for recording in expand_directories(sources):
        for chunk in split_track(read_source_tracks(recording)[0]):
            on_chunk()
            yield AudioInput(str(recording), chunk)


def extract_enrollment_speech(inputs: Iterable[AudioInput], encoders: Sequence[Encoder]) -> Floats:
    """Return the concatenated, restored speech of `inputs`: (samples,) at 16 kHz, at most `MAX_ENROLLMENT_S` long.

    Raises:
        AudioError: The audio is silent, clipped, too short, or contains more than one speaker.
    """
    detector, collector = VoiceDetector(), SpeakerCollector()
    speech_blocks, max_peak = [np.zeros(0, np.float32)], 0.0
    max_sample_count = MAX_ENROLLMENT_S * ENCODER_SAMPLE_RATE
    for name, chunk in inputs:
        peak = float(np.abs(chunk.audio).max(initial=0))
        max_peak = max(max_peak, peak)
        audio = resample(chunk.audio, chunk.sample_rate, ENCODER_SAMPLE_RATE)
        if peak <= MIN_SIGNAL_RMS or not len(audio):
            continue
        reference = CleanReference.from_audio(audio, encoders, detector)
        collector.add_chunk(name, chunk, reference)
        speech_blocks.append(_extract_valid_speech(chunk, audio, reference))
        clipped_fraction = float((np.abs(chunk.audio[chunk.valid_region]) >= 0.999 * peak).mean())
        if clipped_fraction > _MAX_CLIPPED_FRACTION and len(speech_blocks[-1]) > ENCODER_SAMPLE_RATE:
            raise AudioError(f"{name} is clipped in {clipped_fraction:.1%} of its samples: record it at a lower level")
        if sum(map(len, speech_blocks)) >= max_sample_count:
            break
    speech = np.concatenate(speech_blocks)[:max_sample_count]

    if max_peak <= MIN_SIGNAL_RMS:
        raise AudioError("the audio is silent: check that the correct microphone is selected and not muted")
    speakers = sorted(collector.find_speakers(SINGLE_SPEAKER_SCORE), key=lambda speaker: -speaker.speech_s)
    if len(speakers) > 1:
        locations = "; and another in ".join(speaker.source for speaker in speakers[1:])
        raise AudioError(f"enrollment requires one speaker, but another speaks in {locations}. Remove that speech")
    speech_s = len(speech) / ENCODER_SAMPLE_RATE
    if speech_s < MIN_ENROLLMENT_S:
        raise AudioError(f"found {speech_s:.0f} s of speech; enrollment requires {MIN_ENROLLMENT_S} s or more")
    return speech


def _extract_valid_speech(chunk: Chunk, audio: Floats, reference: CleanReference) -> Floats:
    """Return the speech in the chunk's valid region, from the channel mix that has the most speech."""
    vad_masks = reference.segmentation.vad_mask
    speech_counts = vad_masks.sum(axis=1)
    mix_index = int(np.argmax(speech_counts >= 0.8 * speech_counts.max()))  # The downmix comes first.
    indices = get_sample_indices(np.flatnonzero(vad_masks[mix_index]), len(audio))
    start = chunk.valid_region.start * ENCODER_SAMPLE_RATE / chunk.sample_rate
    stop = chunk.valid_region.stop * ENCODER_SAMPLE_RATE / chunk.sample_rate
    speech = reference.restore_mixes(audio)[mix_index, indices[(indices >= start) & (indices < stop)]]
    return normalize_level(speech) if len(speech) else speech
