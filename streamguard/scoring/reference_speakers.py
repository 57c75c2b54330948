"""The speakers in unprotected audio, for `check --voice` and for enrollment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.scoring.reference import CleanReference
from streamguard.scoring.report import format_spans
from streamguard.scoring.scorer import MIN_ACTIVE_S
from streamguard.scoring.speakers import (
    SAME_SPEAKER_SCORE,
    KnownSpeaker,
    SegmentTiming,
    cluster_speakers,
    compute_centroids,
    find_turns,
    locate_segments,
    measure_active_s,
    measure_speech_s,
)

_MAX_LISTED_SOURCES, _MAX_LISTED_TURNS = 2, 3


@dataclass(frozen=True, eq=False)
class ReferenceSpeaker(KnownSpeaker):
    speech_s: float = 0


class SpeakerCollector:
    """Accumulates the embeddings of any number of recordings, and keeps no audio."""

    def __init__(self) -> None:
        self._embeddings: dict[Encoder, list[Floats]] = defaultdict(list)
        self._timings: list[SegmentTiming] = []  # on one timeline, with the recordings end to end
        self._sources: list[str] = []
        self._offsets_s: dict[str, float] = {}
        self._end_s = 0.0

    def add_chunk(self, source: str, chunk: Chunk, reference: CleanReference) -> None:
        """Add a chunk of the recording named `source`. A recording's chunks must come before the next recording's."""
        offset_s = self._offsets_s.setdefault(source, self._end_s)
        self._end_s = max(self._end_s, offset_s + (chunk.start_sample + len(chunk.audio)) / chunk.sample_rate)
        self._timings += locate_segments(chunk, reference.segmentation, offset_s)
        self._sources += [source] * len(reference.segmentation.segments)
        for encoder, clean in reference.clean.items():
            self._embeddings[encoder].append(clean.embeddings)

    def find_speakers(self, min_score: float = SAME_SPEAKER_SCORE) -> list[ReferenceSpeaker]:
        """Return the speakers in order of first appearance. `min_score` is that of `cluster_speakers`."""
        if not self._timings:
            return []
        embeddings = {encoder: np.concatenate(parts) for encoder, parts in self._embeddings.items()}
        speakers = []
        for indices in cluster_speakers(embeddings, self._timings, min_score):
            timings = [self._timings[index] for index in indices]
            is_short = measure_active_s(timings) < MIN_ACTIVE_S
            unusable = frozenset(e for e, rows in embeddings.items() if is_short or not _is_coherent(e, rows[indices]))
            centroids, location = compute_centroids(embeddings, indices), self._format_location(indices.tolist())
            speakers.append(ReferenceSpeaker(centroids, location, unusable, measure_speech_s(timings)))
        return speakers

    def _format_location(self, indices: Sequence[int]) -> str:
        sources, parts = list(dict.fromkeys(self._sources[index] for index in indices)), []
        for source in sources[:_MAX_LISTED_SOURCES]:
            turns = find_turns([self._timings[index] for index in indices if self._sources[index] == source])
            spans = [(start - self._offsets_s[source], end - self._offsets_s[source]) for start, end in turns]
            parts.append(f"{source} at {format_spans(spans, _MAX_LISTED_TURNS)}" if spans else source)
        more_count = len(sources) - len(parts)
        return "; ".join(parts) + (f"; and {more_count} more files" if more_count else "")


def _is_coherent(encoder: Encoder, embeddings: Floats) -> bool:
    """Return whether the median segment matches the mean of the others, as unprotected speech must."""
    if len(embeddings) < 2:
        return True
    similarities = (embeddings * l2_normalize(embeddings.sum(axis=0) - embeddings)).sum(axis=1)
    return bool(np.median(similarities) >= encoder.calibration.threshold)
