"""Renders recordings without a profile: each speaker's guard first, then the optimizer where it does not suffice."""

from collections.abc import Generator, Iterable
from functools import partial

import numpy as np
import torch

from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import get_sample_indices
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.engine.guard import predict_gains_db
from streamguard.protection.renderers.base import ProgressCallback
from streamguard.protection.renderers.gains import GainResult, PreparedChunk, create_chunk_state
from streamguard.protection.renderers.optimizer import OptimizerRenderer
from streamguard.protection.speaker_guards import SpeakerGuards
from streamguard.scoring.speakers import cluster_speakers, compute_centroids, locate_segments


class AdaptiveRenderer(OptimizerRenderer):
    """For a preset with `adapt_after_s`. Speakers are followed across all the chunks of one call."""

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[GainResult, None, None]:
        assert self._preset.optimizer.adapt_after_s
        guards = SpeakerGuards(self.encoders, self._preset.optimizer.adapt_after_s, self._device)
        prepared_chunks = (self._apply_guards(chunk, guards, progress) for chunk in chunks)
        return super().analyze_chunks(prepared_chunks, duration_s, progress)

    def render_chunk(self, chunk: Chunk, result: GainResult) -> Chunk:
        return result.render_at_input_level(chunk, self._preset)

    @torch.inference_mode(False)  # The caller may be in inference mode.
    def _apply_guards(self, chunk: Chunk, guards: SpeakerGuards, progress: ProgressCallback) -> PreparedChunk:
        """Return `chunk` with each speaker's gains in their own frames. The speech that is not protected is active."""
        audio = self.resample_for_encoder(chunk)
        reference = self._analyze_resampled(audio)
        if not reference.clean:
            return PreparedChunk.from_chunk(chunk, reference, None)
        state = create_chunk_state(chunk, audio, reference, self._preset, self._seed)
        segmentation, mixes = reference.segmentation, reference.restore_mixes(audio)
        embeddings = {encoder: rows.embeddings for encoder, rows in reference.clean.items()}
        nearest_segments = segmentation.find_nearest_segments()
        for indices in cluster_speakers(embeddings, locate_segments(chunk, segmentation)):
            vad_mask = segmentation.vad_mask & np.isin(nearest_segments, indices)
            mix_index = vad_mask.sum(axis=1).argmax()
            speech = mixes[mix_index, get_sample_indices(np.flatnonzero(vad_mask[mix_index]), len(audio))]
            if not speech.any():
                continue
            profile = guards.add_speech(speech, compute_centroids(embeddings, indices), partial(progress, chunk, 0))
            frame_mask = state.convert_to_frame_mask(vad_mask).any(axis=0)
            gains_db = predict_gains_db(profile, self.shaping, state.shaper_input, ENCODER_SAMPLE_RATE)
            state.gains_db[frame_mask] = gains_db[frame_mask]
        state.verify_segments(self._preset.optimizer.stop_score)
        return PreparedChunk.from_chunk(chunk, reference, state)
