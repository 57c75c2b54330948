"""Speaker clustering over the segments of whole recordings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import VAD_FRAME_S
from streamguard.config.profile import Profile
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.encoders.profile_encoders import get_enrollment_embeddings
from streamguard.scoring.reference import SegmentEmbeddings
from streamguard.scoring.segments import Segmentation, Span, merge_spans, sum_spans

# Mean normalized scores between the segments of two clusters. docs/protection.md has the error rates.
SAME_SPEAKER_SCORE, _BLEND_SCORE = 0.7, 0.3
_MIN_EXCLUSIVE_S = 0.5  # A cluster that others cover but for this much is a blend, if it resembles one of them.
_MIN_CLUSTER_S = 2
_BLOCK_SIZE = 256  # clusters compared at once, which bounds time and memory
_MAX_TURN_GAP_S = 1.5


@dataclass(frozen=True)
class SegmentTiming:
    span_s: Span
    owned_spans: list[Span]  # the speech that is nearer to this segment's center than to any other's
    active_fraction: float  # of the segment that is not a pause
    duration_s: float  # without the long pauses in `span_s`


def locate_segments(chunk: Chunk, segmentation: Segmentation, offset_s: float = 0) -> list[SegmentTiming]:
    """Return the times of the chunk's segments in a recording that starts at `offset_s`."""
    start_s, length_s = offset_s + chunk.start_sample / chunk.sample_rate, len(chunk.audio) / chunk.sample_rate
    valid_start_s = chunk.valid_region.start / chunk.sample_rate
    valid_end_s = chunk.valid_region.stop / chunk.sample_rate
    nearest, active_mask = segmentation.find_nearest_segments(), segmentation.active_mask
    timings = []
    for index, segment in enumerate(segmentation.segments):
        edges = np.flatnonzero(np.diff(nearest[segment.mix_index] == index, prepend=False, append=False))
        runs = start_s + np.clip(edges.reshape(-1, 2) * VAD_FRAME_S, valid_start_s, valid_end_s)
        timings.append(
            SegmentTiming(
                (start_s + segment.span_s[0], start_s + min(segment.span_s[1], length_s)),
                [(start, end) for start, end in runs.tolist() if end > start and segment.is_primary],
                float(active_mask[segment.mix_index, segment.frame_indices].mean()),
                len(segment.frame_indices) * VAD_FRAME_S,
            )
        )
    return timings


def find_turns(timings: Sequence[SegmentTiming]) -> list[Span]:
    """Return the times at which the speaker of these segments talks."""
    return merge_spans((span for timing in timings for span in timing.owned_spans), _MAX_TURN_GAP_S)


def measure_speech_s(timings: Sequence[SegmentTiming]) -> float:
    """Return the duration of the segments' union, short pauses included."""
    return sum_spans(span for timing in timings for span in timing.owned_spans)


def measure_active_s(timings: Sequence[SegmentTiming]) -> float:
    """Return the duration of the segments' union without pauses."""
    owned_s = measure_speech_s(timings) * float(np.mean([timing.active_fraction for timing in timings]))
    return max(owned_s, *(timing.duration_s * timing.active_fraction for timing in timings))


@dataclass(frozen=True, eq=False)
class KnownSpeaker:
    """A speaker from a profile or from reference audio."""

    centroids: dict[Encoder, Floats]  # unit vectors; a profile may lack some encoders
    source: str = ""  # for summaries
    unusable_encoders: frozenset[Encoder] = field(default_factory=frozenset)  # clean speech would not match it

    def score_embeddings(self, embeddings: dict[Encoder, Floats]) -> np.ndarray:
        """Return the normalized scores (encoders of this speaker, ...) of unit `embeddings` (..., size)."""
        return np.array([e.calibration.normalize_score(embeddings[e] @ c) for e, c in self.centroids.items()])


def match_known_speakers(
    known_speakers: Sequence[KnownSpeaker], embeddings: dict[Encoder, Floats], min_score: float
) -> np.ndarray:
    """Return, for each row, the index of the speaker that it matches best, or -1 if none reaches `min_score`."""
    row_count = len(next(iter(embeddings.values())))
    scores = [speaker.score_embeddings(embeddings).min(axis=0) for speaker in known_speakers]
    return np.asarray(np.argmax([np.full(row_count, min_score), *scores], axis=0) - 1)


def substitute_known_speakers(
    known_speakers: Sequence[KnownSpeaker], clean: dict[Encoder, SegmentEmbeddings], min_score: float
) -> dict[Encoder, SegmentEmbeddings]:
    """Return `clean` with the centroid of a known speaker in place of each segment that matches that speaker."""
    matches = match_known_speakers(known_speakers, {e: rows.embeddings for e, rows in clean.items()}, min_score)
    substituted = {}
    for encoder, rows in clean.items():
        embeddings, centroids = rows.embeddings.copy(), rows.centroids.copy()
        for index, speaker in enumerate(known_speakers):
            if encoder in speaker.centroids:
                embeddings[matches == index] = centroids[matches == index] = speaker.centroids[encoder]
        same_speaker = embeddings @ embeddings.T >= encoder.calibration.threshold
        substituted[encoder] = SegmentEmbeddings(embeddings, same_speaker, centroids)
    return substituted


def find_enrolled_speakers(profile: Profile, encoders: Sequence[Encoder]) -> list[KnownSpeaker]:
    """Return the profile's speaker, or nobody if the profile was made with none of `encoders`."""
    centroids = get_enrollment_embeddings(profile, encoders)
    return [KnownSpeaker(centroids, "the profile")] if centroids else []


def cluster_speakers(
    embeddings: dict[Encoder, Floats], timings: Sequence[SegmentTiming], min_score: float = SAME_SPEAKER_SCORE
) -> list[np.ndarray]:
    """Return each speaker's segment indices, in order of first appearance.

    `embeddings` holds unit vectors (segments, size). Two clusters are joined if their mean normalized score, over
    pairs of segments and encoders, reaches `min_score`.
    """
    score_scales = {e: len(embeddings) * (e.calibration.threshold - e.calibration.nontarget_mean) for e in embeddings}
    features = np.hstack([embeddings[encoder] / np.sqrt(scale) for encoder, scale in score_scales.items()])
    bias = sum(encoder.calibration.nontarget_mean / scale for encoder, scale in score_scales.items())

    clusters = [np.array([index]) for index in range(len(features))]
    block_size = _BLOCK_SIZE
    while True:
        blocks = [clusters[start : start + block_size] for start in range(0, len(clusters), block_size)]
        merged = [cluster for block in blocks for cluster in _merge_clusters(features, block, min_score + bias)]
        block_size *= 2 if 2 * len(merged) > len(clusters) else 1
        clusters = merged
        if len(blocks) <= 1:
            return sorted(map(np.sort, _absorb_fragments(features, clusters, timings, _BLEND_SCORE + bias)), key=min)


def _merge_clusters(features: Floats, clusters: list[np.ndarray], min_product: float) -> list[np.ndarray]:
    """Average linkage: the mean dot product between two clusters is the dot product of their means."""
    clusters = list(clusters)
    means = np.array([features[cluster].mean(axis=0) for cluster in clusters])
    products = means @ means.T
    np.fill_diagonal(products, -np.inf)
    while products.max() >= min_product:
        kept, removed = sorted(np.unravel_index(products.argmax(), products.shape))
        row = np.average(products[[kept, removed]], axis=0, weights=[len(clusters[kept]), len(clusters[removed])])
        products[kept], products[:, kept] = row, row
        products[removed], products[:, removed] = -np.inf, -np.inf
        clusters[kept], clusters[removed] = np.concatenate([clusters[kept], clusters[removed]]), clusters[removed][:0]
    return [cluster for cluster in clusters if len(cluster)]


def _absorb_fragments(
    features: Floats, clusters: list[np.ndarray], timings: Sequence[SegmentTiming], min_blend_product: float
) -> list[np.ndarray]:
    """Join to its nearest neighbor each cluster that is too short to be a speaker, or is a blend of others.

    Blends come from segments that span a change of speaker, and from mixes of channels that hold two sources.
    """
    spans = np.array([timing.span_s for timing in timings])
    frame_ranges = np.round(spans / VAD_FRAME_S).astype(int)

    def get_frame_indices(cluster: np.ndarray) -> np.ndarray:
        return np.unique(np.concatenate([np.arange(*frame_ranges[index]) for index in cluster]))

    clusters = sorted(clusters, key=len, reverse=True)
    coverage = np.bincount(np.concatenate(list(map(get_frame_indices, clusters))), minlength=frame_ranges.max() + 1)
    means = np.array([features[cluster].mean(axis=0) for cluster in clusters])
    targets = defaultdict(list, {index: [cluster] for index, cluster in enumerate(clusters)})
    for index in range(len(clusters) - 1, 0, -1):
        frame_indices = get_frame_indices(clusters[index])
        products = means[:index] @ means[index]
        is_short = len(frame_indices) * VAD_FRAME_S < _MIN_CLUSTER_S
        is_short |= not any(timings[row].owned_spans for part in targets[index] for row in part)
        is_covered = (coverage[frame_indices] == 1).sum() * VAD_FRAME_S < _MIN_EXCLUSIVE_S
        if is_short or (is_covered and products.max() >= min_blend_product):
            targets[int(products.argmax())] += targets.pop(index)
            coverage[frame_indices] -= 1
    return [np.concatenate(parts) for parts in targets.values()]


def compute_centroids(embeddings: dict[Encoder, Floats], indices: np.ndarray) -> dict[Encoder, Floats]:
    """Return each encoder's normalized mean of the rows at `indices`."""
    return {encoder: l2_normalize(rows[indices].sum(axis=0)) for encoder, rows in embeddings.items()}
