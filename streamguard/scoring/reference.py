"""The embeddings of a chunk before protection, and the measurement of its output against them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.restoration import Restoration, restore_audio
from streamguard.audio.vad import VoiceDetector
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import ShapingConfig
from streamguard.encoders.config import Calibration
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.engine.stft import StftConfig
from streamguard.scoring.segments import Segmentation, compute_frame_levels

_MAX_UNCHANGED_STEP_DB, _MIN_UNCHANGED_FRAMES = 0.003, 31  # 1 s


def resample_for_encoder(chunk: Chunk, shaping: ShapingConfig) -> Floats:
    """Return the chunk's audio at the rate nearest to 16 kHz at which its STFT hops align with the original's."""
    hop_ratio = StftConfig(ENCODER_SAMPLE_RATE, shaping).hop_length / StftConfig(chunk.sample_rate, shaping).hop_length
    audio = resample(chunk.audio, chunk.sample_rate, chunk.sample_rate * hop_ratio)
    return audio if len(audio) else np.zeros_like(chunk.audio[:1])


@dataclass(frozen=True)
class SegmentEmbeddings:
    """One encoder's embeddings of a chunk's unprotected segments."""

    embeddings: Floats  # (segments, size)
    same_speaker: np.ndarray  # (segments, segments), mask
    centroids: Floats  # (segments, size): the mean over the segments of the same speaker

    @classmethod
    def from_embeddings(cls, embeddings: Floats, calibration: Calibration) -> "SegmentEmbeddings":
        same_speaker = embeddings @ embeddings.T >= calibration.threshold
        return cls(embeddings, same_speaker, l2_normalize(same_speaker @ embeddings))

    def compute_similarities(self, output: Floats) -> Floats:
        """Return each row's cosine to its clean segment or to its speaker's centroid, whichever is higher."""
        return np.asarray(np.maximum((output * self.embeddings).sum(axis=1), (output * self.centroids).sum(axis=1)))

    def find_unprotected(self, output: Floats, stop_cosine: float | np.ndarray) -> np.ndarray:
        """Return a (segments,) mask of the rows of `output` whose own or speaker-pooled cosine is >= `stop_cosine`."""
        pooled = compute_pooled_similarities(self.same_speaker, self.embeddings, output)
        return np.asarray(np.maximum(self.compute_similarities(output), pooled) >= stop_cosine)


def compute_pooled_similarities(pools: np.ndarray, references: Floats, output: Floats) -> Floats:
    """Return, for each row of the mask `pools` (pools, segments), the cosine between the means of its segments."""
    return np.asarray((l2_normalize(pools @ references) * l2_normalize(pools @ output)).sum(axis=1))


@dataclass(frozen=True)
class ChunkMeasurement:
    """What the scorer needs of one chunk. Each array has one row a segment."""

    segmentation: Segmentation
    clean: dict[Encoder, SegmentEmbeddings]  # zero rows where the segment's original is unknown
    output: dict[Encoder, Floats]  # (segments, 2, size), from `embed_output`
    is_unchanged: np.ndarray
    noise_limited_encoders: frozenset[Encoder] = field(default_factory=frozenset)  # the background alone defeats them


@dataclass(frozen=True)
class CleanReference:
    """The analysis of one chunk. It holds no audio."""

    restoration: Restoration
    segmentation: Segmentation
    clean: dict[Encoder, SegmentEmbeddings]  # empty without voice

    @classmethod
    def from_audio(cls, audio: Floats, encoders: Sequence[Encoder], detector: VoiceDetector) -> "CleanReference":
        """Restore, segment and embed `audio` (samples, channels) at 16 kHz."""
        restored, restoration = restore_audio(audio)
        segmentation = Segmentation.from_audio(restored, detector)
        waveforms = segmentation.mixes @ restored.T
        clean = {
            encoder: SegmentEmbeddings.from_embeddings(
                segmentation.embed_segments(encoder, waveforms), encoder.calibration
            )
            for encoder in (encoders if segmentation.segments else [])
        }
        return cls(restoration, segmentation, clean)

    def restore_mixes(self, audio: Floats) -> Floats:
        """Return the restored mixes (mixes, samples) of the chunk or of its output, (samples, channels)."""
        return np.asarray(self.segmentation.mixes @ self.restoration.apply(audio).T)

    def measure_output(self, output_audio: Floats) -> ChunkMeasurement:
        """Embed the same segments of `output_audio` (samples, channels) at 16 kHz."""
        if not self.clean:
            return ChunkMeasurement(self.segmentation, {}, {}, np.zeros(0, bool))
        waveforms = self.restore_mixes(output_audio)
        output = embed_output(list(self.clean), self.segmentation, self.restoration, output_audio, waveforms)
        return ChunkMeasurement(self.segmentation, self.clean, output, _find_unchanged(self.segmentation, waveforms))

    def is_protected(self, output_audio: Floats, stop_score: float) -> bool:
        """Return whether every segment of `output_audio` (samples, channels) scores under `stop_score`."""
        output = self.measure_output(output_audio).output
        return not any(
            clean.find_unprotected(output[encoder][:, 0], encoder.calibration.denormalize_score(stop_score)).any()
            for encoder, clean in self.clean.items()
        )


def embed_output(
    encoders: Sequence[Encoder],
    segmentation: Segmentation,
    restoration: Restoration,
    audio: Floats,
    restored: Floats,
    indices: np.ndarray | None = None,
) -> dict[Encoder, Floats]:
    """Return embeddings (segments, 2, size) of the `restored` mixes (mixes, samples) and of `audio`'s alternative.

    If `restoration` has no alternative, the second repeats the first. `indices` selects the segments.
    """
    alternative = restoration.apply_alternative(audio)
    variants = [restored] if alternative is None else [restored, segmentation.mixes @ alternative.T]
    embeddings = {
        encoder: [segmentation.embed_segments(encoder, variant, indices) for variant in variants]
        for encoder in encoders
    }
    return {encoder: np.stack([rows[0], rows[-1]], axis=1) for encoder, rows in embeddings.items()}


def _find_unchanged(segmentation: Segmentation, waveforms: Floats) -> np.ndarray:
    """Return a (segments,) mask of those with a second of speech in which `waveforms` equals the segmented audio.

    Equal up to a gain means that the ratio of their frame levels is constant, so the original need not be kept.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios_db = 20 * np.log10(compute_frame_levels(waveforms) / segmentation.levels)
        is_constant = np.abs(np.diff(ratios_db, axis=1, prepend=np.nan)) < _MAX_UNCHANGED_STEP_DB
    is_unchanged = is_constant & segmentation.active_mask
    counts = [is_unchanged[segment.mix_index, segment.frame_indices].sum() for segment in segmentation.segments]
    return np.array(counts) >= _MIN_UNCHANGED_FRAMES
