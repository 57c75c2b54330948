"""`check`: scores recordings against the speakers in reference audio or a profile, one chunk at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.array_recording import ArrayRecording, expand_directories, read_source_tracks
from streamguard.audio.chunks import Chunk, count_chunks, split_into_chunks
from streamguard.audio.reader import AudioFile
from streamguard.audio.restoration import restore_audio
from streamguard.audio.track import Track
from streamguard.audio.vad import VoiceDetector
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import Preset
from streamguard.config.profile import Profile, is_profile, load_profile
from streamguard.encoders.loading import EncoderSource, load_encoders, select_encoders
from streamguard.encoders.profile_encoders import load_profile_encoders
from streamguard.errors import AudioError, UsageError
from streamguard.runtime.parallel import get_cpu_count, map_ordered
from streamguard.scoring.advice import Operation
from streamguard.scoring.alignment import OriginalFinder
from streamguard.scoring.noise_control import find_noise_limited_encoders
from streamguard.scoring.quality_meter import Excerpt, QualityMeter
from streamguard.scoring.reference import (
    ChunkMeasurement,
    CleanReference,
    SegmentEmbeddings,
    embed_output,
)
from streamguard.scoring.reference_speakers import SpeakerCollector
from streamguard.scoring.report import Report
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD, Scorer
from streamguard.scoring.segments import Segmentation
from streamguard.scoring.speakers import KnownSpeaker, find_enrolled_speakers

_QUALITY_EXCERPT_COUNT = 12


class Checker:
    """Holds the encoders and the reference speakers for any number of recordings.

    Args:
        references: Audio files, directories, arrays and at most one profile, whose encoders then replace the preset's.
        encoder_sources: Replace the preset's or the profile's encoders.
        excluded_names: Encoders to exclude.
        advance: Receives each newly completed fraction of the references.
        loading_lock: Held while the encoders are loaded.

    Raises:
        UsageError: There are several profiles, or the profile lacks one of the encoders.
        AudioError: A reference is unreadable, or none contains speech.
    """

    def __init__(
        self,
        references: Sequence[Path | ArrayRecording | Profile],
        preset: Preset,
        encoder_sources: Sequence[EncoderSource] = (),
        excluded_names: Sequence[str] = (),
        *,
        advance: Callable[[float], None] = lambda _: None,
        loading_lock: AbstractContextManager[object] | None = None,
    ) -> None:
        references = [load_profile(r) if isinstance(r, Path) and is_profile(r) else r for r in references]
        profiles = [reference for reference in references if isinstance(reference, Profile)]
        if len(profiles) > 1:
            raise UsageError(f"--voice takes at most one profile, but {len(profiles)} were given")
        recordings = expand_directories(reference for reference in references if not isinstance(reference, Profile))
        with loading_lock or nullcontext():
            self._encoders, self._unavailable_encoders = (
                load_profile_encoders(profiles[0], encoder_sources, excluded_names)
                if profiles
                else load_encoders(select_encoders(preset.encoders, encoder_sources, excluded_names))
            )
        self._method, self._detector = "" if profiles else preset.name, VoiceDetector()
        self._finders: list[OriginalFinder] = []

        enrolled = find_enrolled_speakers(profiles[0], self._encoders) if profiles else []
        self._speakers = _merge_speakers(enrolled, self._read_references(recordings, advance))
        missing = [e.name for e in self._encoders if not any(e in speaker.centroids for speaker in self._speakers)]
        if missing and profiles:
            raise UsageError(f"the profile was not made with {', '.join(missing)}: add a --voice with audio")
        if missing:
            raise AudioError(f"no speech was found in {', '.join(map(str, references))}")

    def check_recording(
        self, recording: AudioFile | ArrayRecording, advance: Callable[[float], None] = lambda _: None
    ) -> Report:
        """Score every track of `recording`. If a reference is its original, the report also predicts quality.

        `advance` receives each newly completed fraction of the recording.
        """
        scorer, quality = Scorer(self._speakers, decision_score=NORMALIZED_THRESHOLD), QualityMeter(with_stoi=True)
        tracks = [track.with_sample_rate(ENCODER_SAMPLE_RATE) for track in recording.tracks]
        chunk_count = _count_chunks(tracks)
        excerpt_interval = math.ceil(chunk_count / _QUALITY_EXCERPT_COUNT)

        def measure_pair(pair: tuple[Chunk, Floats | None]) -> tuple[Chunk, ChunkMeasurement]:
            chunk, original = pair
            measurement = self._measure_chunk(chunk.audio, original)
            is_sampled = chunk.index % excerpt_interval == 0
            if original is not None and measurement.output and is_sampled:
                excerpt = Excerpt.from_chunk(chunk.with_audio(original), measurement.segmentation)
                quality.add_pair(excerpt.waveform, excerpt.extract_from(chunk))
            return chunk, measurement

        chunks = (chunk for track in tracks for chunk in _split_track(track))
        pairs = ((chunk, self._find_original(chunk.audio, chunk.start_sample)) for chunk in chunks)
        for chunk, measurement in map_ordered(measure_pair, pairs, get_cpu_count()):
            scorer.add_chunk(chunk, measurement)
            advance(1 / chunk_count)
        duration_s = max(track.sample_count for track in tracks) / ENCODER_SAMPLE_RATE
        report = scorer.build_report(duration_s, self._unavailable_encoders, self._method)
        return replace(
            report, quality=quality.get_means(), unscored_tracks=recording.undecodable_tracks, operation=Operation.CHECK
        )

    def read_comparison(self, recording: AudioFile, start_s: float, end_s: float) -> tuple[Floats, Floats] | None:
        """Return that span of the original, if there is one, and of `recording`'s first track, mono at 16 kHz."""
        start, stop = round(start_s * ENCODER_SAMPLE_RATE), round(end_s * ENCODER_SAMPLE_RATE)
        position, blocks = 0, []
        for block in recording.tracks[0].with_sample_rate(ENCODER_SAMPLE_RATE).read_blocks():
            blocks.append(block[max(start - position, 0) : stop - position].copy())
            if (position := position + len(block)) >= stop:
                break
        audio = np.concatenate(blocks)
        original = self._find_original(audio, start) if len(audio) else None
        return None if original is None else (original.mean(axis=1), audio.mean(axis=1))

    def _read_references(
        self, recordings: Sequence[Path | ArrayRecording], advance: Callable[[float], None]
    ) -> Sequence[KnownSpeaker]:
        def generate_chunks() -> Iterator[tuple[str, Chunk]]:
            for recording in recordings:
                tracks = [track.with_sample_rate(ENCODER_SAMPLE_RATE) for track in read_source_tracks(recording)]
                fraction = 1 / _count_chunks(tracks)
                for track in tracks:
                    self._finders.append(OriginalFinder(track))
                    yield from (
                        (str(recording), replace(chunk, file_fraction=fraction)) for chunk in _split_track(track)
                    )

        def analyze_chunk(item: tuple[str, Chunk]) -> tuple[str, Chunk, CleanReference]:
            name, chunk = item
            return name, chunk, CleanReference.from_audio(chunk.audio, self._encoders, self._detector)

        collector = SpeakerCollector()
        for name, chunk, reference in map_ordered(analyze_chunk, generate_chunks(), get_cpu_count()):
            collector.add_chunk(name, chunk, reference)
            advance(chunk.file_fraction / len(recordings))
        return collector.find_speakers()

    def _find_original(self, audio: Floats, start: int) -> Floats | None:
        for index, finder in enumerate(self._finders):
            if (original := finder.find_original(audio, start)) is not None:
                self._finders.insert(0, self._finders.pop(index))  # The next chunk most likely continues it.
                return original
            if index:
                finder.close()
        return None

    def _measure_chunk(self, audio: Floats, original: Floats | None) -> ChunkMeasurement:
        restored, restoration = restore_audio(audio)
        if original is not None:
            reference = CleanReference.from_audio(original, self._encoders, self._detector)
            return replace(reference, restoration=restoration).measure_output(audio)
        segmentation = Segmentation.from_audio(restored, self._detector)
        if not segmentation.segments:
            return ChunkMeasurement(segmentation, {}, {}, np.zeros(0, bool))
        waveforms = segmentation.mixes @ restored.T
        output = embed_output(self._encoders, segmentation, restoration, audio, waveforms)
        unknown = {e: SegmentEmbeddings.from_embeddings(0 * output[e][:, 0], e.calibration) for e in self._encoders}
        noise_limited = frozenset(find_noise_limited_encoders(segmentation, waveforms, self._encoders))
        return ChunkMeasurement(
            segmentation, unknown, output, np.zeros(len(segmentation.segments), bool), noise_limited
        )


def _count_chunks(tracks: Sequence[Track]) -> int:
    return sum(count_chunks(track.sample_count, track.sample_rate, track.channel_count) for track in tracks)


def _split_track(track: Track) -> Iterator[Chunk]:
    return split_into_chunks(track.read_blocks(), track.sample_count, track.sample_rate, track.channel_count)


def _merge_speakers(enrolled: Sequence[KnownSpeaker], from_audio: Sequence[KnownSpeaker]) -> list[KnownSpeaker]:
    """Replace the profile's speaker with those in the audio who match it, keeping the profile's centroids."""
    if not enrolled:
        return list(from_audio)
    (profile_speaker,) = enrolled
    matches = [s for s in from_audio if profile_speaker.score_embeddings(s.centroids).min() >= NORMALIZED_THRESHOLD]
    centroids = (matches[0].centroids if matches else {}) | profile_speaker.centroids
    return [replace(profile_speaker, centroids=centroids), *(s for s in from_audio if s not in matches[:1])]
