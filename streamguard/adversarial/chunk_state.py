"""The host's record of one chunk during optimization: its gains, its scores and the speech that is still active.

This module does not import torch, so a chunk that a guard already protects is scored without it.
"""

import copy
import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats

from streamguard.adversarial.transforms.formants import shift_formants
from streamguard.audio.vad import VAD_FRAME_LENGTH, VAD_FRAME_S
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import OptimizerPreset
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.engine.masking import analyze_clip
from streamguard.engine.shaper import apply_band_gains
from streamguard.engine.stft import StftConfig
from streamguard.scoring.reference import CleanReference, SegmentEmbeddings, embed_output
from streamguard.scoring.segments import Span

_INITIAL_GAIN_STD_DB = 0.3  # The cosine to the clean embedding has zero gradient at zero gain, so the start is random.
_CONTEXT_MARGIN = 0.25  # For a segment that is written partly with the gains of another chunk.
_MAX_KEPT_FRACTION = 0.8  # A smaller reduction of the active speech does not repay packing the batch again.


class ChunkSignals(NamedTuple):
    """The constant inputs of the differentiable shaper and the losses."""

    spectra: NDArray[np.complex64]  # (mixes, stft_frames, fft_bins), of `shaper_mixes`
    perturbation_bound: Floats  # (stft_frames, bins)
    shaper_mixes: Floats  # (mixes, samples), restored and formant-shifted
    clean_mixes: Floats  # (mixes, samples), restored
    alternative_offset: Floats | None  # (mixes, samples), the alternative restoration minus `clean_mixes`


class ChunkState:
    """Only the *active* speech, initially all of it, is optimized. The gains of the rest do not change.

    Args:
        audio: (samples, channels), the chunk from `resample_for_encoder`. It must contain speech.
        reference: The chunk's segmentation, and for each target encoder the embeddings to score against.
        preset: The shaping and optimizer settings.
        rng: The source of all random values for this chunk, so that they do not depend on its batch.
        quality_weight: Scales the perceptual loss and the ASR feature loss.
        valid_span_s: The part that is written with these gains. The rest is context, which adjacent chunks write.

    Attributes:
        gains_db: (stft_frames, bands), 0 outside speech.
        active_mask: (mixes, vad_frames).
        targets: For each encoder, the clean embeddings, pooled only where all encoders accept one speaker.
        anchor_segments: By encoder, the segment (mixes, vad_frames) that each frame moves away from.
        output_embeddings: For each encoder, the latest measured or estimated embeddings (segments, 2, size) of the
            output, with the default and the alternative restoration.
    """

    def __init__(
        self,
        audio: Floats,
        reference: CleanReference,
        preset: OptimizerPreset,
        rng: np.random.Generator,
        quality_weight: float = 1,
        valid_span_s: Span = (0, math.inf),
    ) -> None:
        self.reference, self.rng, self.quality_weight = reference, rng, quality_weight
        self._audio, self._shaping = audio, preset.shaping
        self.stft = StftConfig(ENCODER_SAMPLE_RATE, preset.shaping)
        self._restored = reference.restoration.apply(audio)
        shift_ratio = preset.optimizer.formant_shift
        self.shaper_input = shift_formants(self._restored, ENCODER_SAMPLE_RATE, shift_ratio, reference.segmentation)

        self.tiling_phase = rng.random()
        self.active_mask = reference.segmentation.vad_mask
        self.speech_frame_mask = np.asarray(self.convert_to_frame_mask(self.active_mask).any(axis=0))[:, None]
        noise = rng.standard_normal((len(self.speech_frame_mask), preset.shaping.bands), np.float32)
        self.gains_db: Floats = _INITIAL_GAIN_STD_DB * noise * self.speech_frame_mask
        self.output_embeddings = {
            encoder: clean.embeddings[:, None].repeat(2, axis=1) for encoder, clean in reference.clean.items()
        }
        same_speaker = np.all([clean.same_speaker for clean in reference.clean.values()], axis=0)
        self.targets = {
            encoder: SegmentEmbeddings(clean.embeddings, same_speaker, l2_normalize(same_speaker @ clean.embeddings))
            for encoder, clean in reference.clean.items()
        }
        self.anchor_segments: dict[Encoder, np.ndarray] = {}
        segment_count = len(reference.segmentation.segments)
        self._is_changed = np.ones(segment_count, bool)
        starts_s, ends_s = np.transpose([segment.span_s for segment in reference.segmentation.segments])
        self._score_margins = _CONTEXT_MARGIN * ((starts_s < valid_span_s[0]) | (ends_s > valid_span_s[1]))
        frame_starts_s = np.arange(self.active_mask.shape[1]) * VAD_FRAME_S
        self._is_frame_written = (frame_starts_s + VAD_FRAME_S > valid_span_s[0]) & (frame_starts_s < valid_span_s[1])
        self._max_cosines = {encoder: np.full(segment_count, -1.0) for encoder in reference.clean}

    def copy(self) -> Self:
        """Return a state that can be optimized without changing this one. Constant arrays are shared."""
        state = copy.copy(self)
        state.rng = copy.deepcopy(self.rng)
        state.output_embeddings = {encoder: rows.copy() for encoder, rows in self.output_embeddings.items()}
        return state

    @cached_property
    def signals(self) -> ChunkSignals:
        downmix_matrix = self.reference.segmentation.mixes
        spectra, bound = analyze_clip(self.shaper_input, self.stft, self._shaping.margin_db)
        clean_mixes = downmix_matrix @ self._restored.T
        # An attacker may or may not filter weak interference, so the encoders get both versions.
        alternative = self.reference.restoration.apply_alternative(self._audio)
        return ChunkSignals(
            np.einsum("mc,tck->mtk", downmix_matrix, spectra),
            bound,
            downmix_matrix @ self.shaper_input.T,
            clean_mixes,
            None if alternative is None else downmix_matrix @ alternative.T - clean_mixes,
        )

    def convert_to_frame_mask(self, vad_mask: np.ndarray) -> np.ndarray:
        """Return a (mixes, stft_frames) mask of the frames that touch `vad_mask` (mixes, vad_frames)."""
        stft_frame_count = self.stft.count_frames(len(self._audio))
        boundary_samples = np.arange(stft_frame_count)[:, None] * self.stft.hop_length + [-1, 0]
        vad_indices = np.clip(boundary_samples // VAD_FRAME_LENGTH, 0, vad_mask.shape[1] - 1).astype(np.int64)
        return np.asarray(vad_mask[:, vad_indices].any(axis=2))

    def drop_finished_segments(self, stop_score: float) -> bool:
        """Deactivate the speech whose `output_embeddings` score under `stop_score`. Return whether any was."""
        remaining_mask = self.active_mask & self._convert_to_vad_mask(self._find_unprotected(stop_score))
        if remaining_mask.sum() >= _MAX_KEPT_FRACTION * self.active_mask.sum():
            return False
        self.active_mask = remaining_mask
        return True

    def verify_segments(self, stop_score: float) -> None:
        """Make active the segments that score `stop_score` or more once rendered, except for their context.

        Every segment that has changed is embedded again. An estimate can be far too low, since its windows are
        degraded at random.
        """
        if len(indices := np.flatnonzero(self._is_changed)):
            self._measure_segments(indices)
        self.active_mask = self._convert_to_vad_mask(self._find_unprotected(stop_score)) & self._is_frame_written
        self.anchor_segments = {encoder: self._assign_anchors(encoder, stop_score) for encoder in self.targets}

    def invalidate_active_segments(self) -> None:
        """Record that the gains of the active speech are about to change."""
        is_frame_active, segments = np.asarray(self.active_mask.any(axis=0)), self.reference.segmentation.segments
        self._is_changed = self._is_changed | [is_frame_active[segment.frame_indices].any() for segment in segments]

    def _measure_segments(self, indices: np.ndarray) -> None:
        segmentation, restoration = self.reference.segmentation, self.reference.restoration
        shaped = apply_band_gains(self.shaper_input, ENCODER_SAMPLE_RATE, self._shaping, self.gains_db)
        output = restoration.transform_voice(self._audio, lambda _: shaped)
        mixes = self.reference.restore_mixes(output)
        embeddings = embed_output(list(self.targets), segmentation, restoration, output, mixes, indices)
        for encoder, rows in embeddings.items():
            self.output_embeddings[encoder][indices] = rows
        self._is_changed = np.zeros_like(self._is_changed)

    def _assign_anchors(self, encoder: Encoder, stop_score: float) -> np.ndarray:
        """Give each frame to the highest-scoring unprotected segment that covers it, or else to the nearest one.

        A segment that spans a change of speaker can resemble its original although each half has left its speaker.
        Its highest score in any round counts, or two overlapping segments would undo each other in turn.
        """
        clean, segmentation = self.reference.clean[encoder], self.reference.segmentation
        variants = self.output_embeddings[encoder].swapaxes(0, 1)
        cosines = np.max([self._max_cosines[encoder], *map(clean.compute_similarities, variants)], axis=0)
        self._max_cosines = self._max_cosines | {encoder: cosines}
        anchors = segmentation.find_nearest_segments()
        stop_cosines = self._get_stop_cosines(encoder, stop_score)
        for index in np.argsort(cosines):
            if cosines[index] >= stop_cosines[index]:
                anchors[segmentation.segments[index].mix_index, segmentation.segments[index].frame_indices] = index
        return anchors

    def _get_stop_cosines(self, encoder: Encoder, stop_score: float) -> np.ndarray:
        return np.asarray(encoder.calibration.denormalize_score(stop_score - self._score_margins))

    def _find_unprotected(self, stop_score: float) -> np.ndarray:
        """Return a mask (segments,). As in the scorer, only segments that all encoders match are pooled."""
        masks = []
        for encoder, embeddings in self.output_embeddings.items():
            clean, stop_cosines = self.reference.clean[encoder], self._get_stop_cosines(encoder, stop_score)
            for variant in embeddings.swapaxes(0, 1):
                masks += [
                    clean.compute_similarities(variant) >= stop_cosines,
                    self.targets[encoder].find_unprotected(variant, stop_cosines),
                ]
        return np.asarray(np.any(masks, axis=0))

    def _convert_to_vad_mask(self, segment_mask: np.ndarray) -> np.ndarray:
        """Return the speech (mixes, vad_frames) of those segments, in every mix, because the mixes share gains."""
        segmentation = self.reference.segmentation
        frame_mask = np.zeros(segmentation.vad_mask.shape[1], bool)
        for index in np.flatnonzero(segment_mask):
            frame_mask[segmentation.segments[index].frame_indices] = True
        return np.asarray(segmentation.vad_mask & frame_mask)
