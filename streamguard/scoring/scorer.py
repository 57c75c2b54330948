"""The scorer: accumulates measured chunks, clusters their speakers and gives each speaker and encoder a verdict.

It keeps embeddings and times, a few kilobytes for each second of speech, and no audio.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.scoring.reference import ChunkMeasurement, compute_pooled_similarities
from streamguard.scoring.report import EncoderScores, InconclusiveReason, Report, SegmentScore, SpeakerResult
from streamguard.scoring.segments import merge_spans
from streamguard.scoring.speakers import (
    KnownSpeaker,
    SegmentTiming,
    cluster_speakers,
    compute_centroids,
    find_turns,
    locate_segments,
    match_known_speakers,
    measure_active_s,
    measure_speech_s,
    substitute_known_speakers,
)

# Normalized scores. A segment's own original is an easier match than an attacker's reference would be, but the
# decision score for rendered files keeps a margin. docs/protection.md has the evidence for all of these.
RENDER_DECISION_SCORE, NORMALIZED_THRESHOLD = 0.8, 1.0
MIN_ACTIVE_S = 1.6  # for each speaker, without pauses
MIN_SPEECH_S = 2.75  # for a recording. Shorter ones that pass separately can be recognized once they are joined.
_MAX_POOL_COUNT = 400  # segments around which a speaker's speech is pooled


@dataclass(frozen=True)
class _EncoderRows:
    """One row a segment. All but `output` and `is_noise_limited` are zero where the segment's original is unknown."""

    clean: Floats
    references: Floats  # the centroid of the known speaker that `clean` matches, or else `clean`
    output: Floats  # (segments, 2, size): with and without the interference filter. The higher score counts.
    similarities: Floats
    clean_centroid_scores: Floats  # cosines to the speaker's centroid
    output_centroid_scores: Floats
    is_noise_limited: np.ndarray

    @classmethod
    def from_chunks(cls, chunks: Sequence["_EncoderRows"]) -> "_EncoderRows":
        return cls(*(np.concatenate([getattr(chunk, entry.name) for chunk in chunks]) for entry in fields(cls)))


class Scorer:
    """Scores one recording.

    A segment with an original is compared with the known speaker whom that original matches, or else with the original
    itself. A segment without one is compared with every known speaker.

    Args:
        known_speakers: From a profile or from reference audio.
        decision_score: The normalized score from which a speaker is recognized.
        match_score: The normalized score that an original needs from every encoder to match a known speaker.
        requires_match: Whether the result is inconclusive for a speaker who matches no known speaker.
        min_speech_s: With less speech in all, the result is inconclusive.
    """

    def __init__(
        self,
        known_speakers: Sequence[KnownSpeaker] = (),
        *,
        decision_score: float = RENDER_DECISION_SCORE,
        match_score: float = NORMALIZED_THRESHOLD,
        requires_match: bool = False,
        min_speech_s: float = MIN_SPEECH_S,
    ) -> None:
        self._known_speakers, self._decision_score = known_speakers, decision_score
        self._match_score, self._requires_match, self._min_speech_s = match_score, requires_match, min_speech_s
        self._timings: list[SegmentTiming] = []
        self._is_unchanged: list[bool] = []
        self._chunks: dict[Encoder, list[_EncoderRows]] = defaultdict(list)

    def add_chunk(self, chunk: Chunk, measurement: ChunkMeasurement) -> None:
        """Add the segments of `chunk`. Only its position and length are used, not its audio."""
        if not measurement.output:
            return
        self._timings += locate_segments(chunk, measurement.segmentation)
        self._is_unchanged += measurement.is_unchanged.tolist()
        substituted = substitute_known_speakers(self._known_speakers, measurement.clean, self._match_score)
        for encoder, clean in measurement.clean.items():
            output = measurement.output[encoder]
            references, centroids = substituted[encoder].embeddings, substituted[encoder].centroids
            output_centroid_scores = (output * centroids[:, None]).sum(axis=2).max(axis=1)
            rows = _EncoderRows(
                clean=clean.embeddings,
                references=references,
                output=output,
                similarities=np.maximum(output_centroid_scores, (output * references[:, None]).sum(axis=2).max(axis=1)),
                clean_centroid_scores=(clean.embeddings * centroids).sum(axis=1),
                output_centroid_scores=output_centroid_scores,
                is_noise_limited=np.full(len(output), encoder in measurement.noise_limited_encoders),
            )
            self._chunks[encoder].append(rows)

    def build_report(self, duration_s: float, unavailable_encoders: dict[str, str], method: str = "") -> Report:
        """Return the report on all added chunks. The arguments are copied into it."""
        if not self._timings:
            return Report(duration_s, 0, [], unavailable_encoders, method)
        rows = {encoder: _EncoderRows.from_chunks(chunks) for encoder, chunks in self._chunks.items()}
        has_original = next(iter(rows.values())).clean.any(axis=1)
        unpaired = np.flatnonzero(~has_original)
        groups = self._group_by_speaker(rows, np.flatnonzero(has_original))
        if len(unpaired):
            found = {speaker for speaker, _ in groups}
            groups += [(speaker, unpaired[:0]) for speaker in self._known_speakers if speaker not in found]
        speakers = [
            self._score_speaker(number, speaker, rows, paired, unpaired if speaker else unpaired[:0])
            for number, (speaker, paired) in enumerate(groups, 1)
        ]
        speech_s = min(measure_speech_s(self._timings), duration_s)
        return Report(duration_s, speech_s, speakers, unavailable_encoders, method)

    def _group_by_speaker(
        self, rows: dict[Encoder, _EncoderRows], paired: np.ndarray
    ) -> list[tuple[KnownSpeaker | None, np.ndarray]]:
        """Cluster the segments at `paired`. Clusters that match one known speaker are joined."""
        if not len(paired):
            return []
        clean = {encoder: encoder_rows.clean[paired] for encoder, encoder_rows in rows.items()}
        groups: dict[KnownSpeaker | int, np.ndarray] = defaultdict(lambda: paired[:0])
        for cluster_index, cluster in enumerate(cluster_speakers(clean, [self._timings[index] for index in paired])):
            centroids = {encoder: centroid[None] for encoder, centroid in compute_centroids(clean, cluster).items()}
            (match,) = match_known_speakers(self._known_speakers, centroids, self._match_score)
            key = self._known_speakers[match] if match >= 0 else cluster_index
            groups[key] = np.union1d(groups[key], paired[cluster])
        return [(key if isinstance(key, KnownSpeaker) else None, indices) for key, indices in groups.items()]

    def _score_speaker(
        self,
        number: int,
        known: KnownSpeaker | None,
        rows: dict[Encoder, _EncoderRows],
        paired: np.ndarray,
        unpaired: np.ndarray,
    ) -> SpeakerResult:
        paired_pools = _find_pools({encoder: encoder_rows.references[paired] for encoder, encoder_rows in rows.items()})
        unpaired_pools = _find_pools(
            {encoder: encoder_rows.output[unpaired, 0] for encoder, encoder_rows in rows.items()}
        )
        unpaired_pools = np.vstack([unpaired_pools, np.ones((min(len(unpaired), 1), len(unpaired)), bool)])
        timings = [self._timings[index] for index in (*paired, *unpaired)]
        is_too_short = measure_active_s(timings) < MIN_ACTIVE_S or measure_speech_s(self._timings) < self._min_speech_s
        spans, results = [timing.span_s for timing in timings], []
        for encoder, encoder_rows in rows.items():
            # A zero centroid scores 0: that speaker's reference is unusable for this encoder.
            centroid = known.centroids.get(encoder) if known else None
            centroid = np.zeros_like(encoder_rows.clean[0]) if centroid is None else centroid
            unpaired_similarities = (encoder_rows.output[unpaired] @ centroid).max(axis=1)
            similarities = np.concatenate([encoder_rows.similarities[paired], unpaired_similarities])
            pooled: list[float] = []
            for output in encoder_rows.output.swapaxes(0, 1):
                pooled += compute_pooled_similarities(
                    paired_pools, encoder_rows.references[paired], output[paired]
                ).tolist()
                pooled += (l2_normalize(unpaired_pools @ output[unpaired]) @ centroid).tolist()
            is_unusable = not centroid.any() or (known and encoder in known.unusable_encoders)
            reason = None
            if any(self._is_unchanged[index] for index in paired):
                reason = InconclusiveReason.UNCHANGED
            elif is_too_short:
                reason = InconclusiveReason.TOO_LITTLE_SPEECH
            elif (is_unusable and (len(unpaired) or self._requires_match)) or encoder_rows.is_noise_limited[
                unpaired
            ].any():
                reason = InconclusiveReason.REFERENCE_MISMATCH
            results.append(
                EncoderScores(
                    encoder=encoder.name,
                    threshold=encoder.calibration.denormalize_score(self._decision_score),
                    calibration_source=encoder.calibration.source,
                    used_by=encoder.config.used_by,
                    clean_mean=float(encoder_rows.clean_centroid_scores[paired].mean()) if len(paired) else None,
                    output_mean=float(
                        np.concatenate([encoder_rows.output_centroid_scores[paired], unpaired_similarities]).mean()
                    ),
                    pooled_score=max(pooled),
                    segments=[
                        SegmentScore(start, end, score)
                        for (start, end), score in zip(spans, similarities.tolist(), strict=True)
                    ],
                    inconclusive_reason=reason,
                )
            )
        own_timings = timings[: len(paired)]
        turns = find_turns(own_timings) or merge_spans(span for scores in results for span in scores.recognized_spans)
        return SpeakerResult(number, turns, measure_speech_s(own_timings), known.source if known else "", results)


def _find_pools(embeddings: dict[Encoder, Floats]) -> np.ndarray:
    """Return a mask (pools, segments) of the segments that every encoder accepts as the speaker of a probe segment.

    Pooling a whole cluster could blend two people, and any blend resembles any other.
    """
    masks = [
        rows[:: len(rows) // _MAX_POOL_COUNT + 1] @ rows.T >= encoder.calibration.threshold
        for encoder, rows in embeddings.items()
    ]
    return np.asarray(np.all(masks, axis=0))
