"""The result of every method that computes band gains before it renders, and its rendering. Needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.transforms.formants import shift_formants
from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import VAD_FRAME_S
from streamguard.config.preset import OptimizerPreset
from streamguard.engine.shaper import apply_band_gains
from streamguard.protection.renderers.base import ChunkResult
from streamguard.scoring.reference import CleanReference

_MAX_MAKEUP_GAIN = 1.5
_SHORT_SPEECH_S, _SHORT_QUALITY_WEIGHTS = (3, 4), (0.5, 1)


@dataclass(frozen=True)
class GainResult(ChunkResult):
    """The band gains of one chunk."""

    gains_db: Floats | None = None  # (stft_frames, bands); None without speech

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {} if self.gains_db is None else {"gains_db": self.gains_db}

    @classmethod
    def from_arrays(cls, reference: CleanReference, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(reference, arrays["gains_db"])

    def shape_voice(self, restored: Floats, sample_rate: int, preset: OptimizerPreset) -> Floats:
        """Apply the preset's formant shift and the gains to the chunk's `restored` audio (samples, channels)."""
        assert self.gains_db is not None
        shift_ratio = preset.optimizer.formant_shift
        shifted = shift_formants(restored, sample_rate, shift_ratio, self.reference.segmentation)
        return apply_band_gains(shifted, sample_rate, preset.shaping, self.gains_db)

    def render_at_input_level(self, chunk: Chunk, preset: OptimizerPreset) -> Chunk:
        """Apply `shape_voice` and restore the level of the speech, which a guard's gains do not preserve."""
        vad_gain = self.compute_vad_gain(chunk)

        def shape_and_scale(audio: Floats) -> Floats:
            shaped = self.shape_voice(audio, chunk.sample_rate, preset)
            level_ratio = np.linalg.norm(audio * vad_gain) / (np.linalg.norm(shaped * vad_gain) + 1e-12)
            return np.asarray(shaped * (1 + np.float32(min(level_ratio, _MAX_MAKEUP_GAIN) - 1) * vad_gain))

        return self.transform_voice(chunk, shape_and_scale)


@dataclass(frozen=True, kw_only=True)
class PreparedChunk(Chunk):
    """A chunk that has been analyzed, and is ready for the optimizer."""

    reference: CleanReference
    state: ChunkState | None  # None without speech

    @classmethod
    def from_chunk(cls, chunk: Chunk, reference: CleanReference, state: ChunkState | None) -> Self:
        return cls(**vars(chunk), reference=reference, state=state)

    @property
    def needs_optimization(self) -> bool:
        return self.state is not None and bool(self.state.active_mask.any())

    def get_result(self) -> GainResult:
        return GainResult(self.reference, self.state.gains_db if self.state else None)


def create_chunk_state(
    chunk: Chunk, audio: Floats, reference: CleanReference, preset: OptimizerPreset, seed: int
) -> ChunkState:
    """Return the initial state of `chunk`, which must contain speech. `audio` is from `resample_for_encoder`.

    A whole recording with little speech needs a larger perturbation to stay protected when it is concatenated with
    others, so its quality counts less.
    """
    speech_s = reference.segmentation.voice_mask.sum() * VAD_FRAME_S
    is_whole_recording = chunk.valid_region == slice(0, len(chunk.audio))
    quality_weight = float(np.interp(speech_s, _SHORT_SPEECH_S, _SHORT_QUALITY_WEIGHTS)) if is_whole_recording else 1
    valid_start_s, valid_end_s = (
        index / chunk.sample_rate for index in (chunk.valid_region.start, chunk.valid_region.stop)
    )
    valid_span_s = valid_start_s, valid_end_s if chunk.valid_region.stop < len(chunk.audio) else math.inf
    return ChunkState(
        audio, reference, preset, np.random.default_rng([seed, chunk.index]), quality_weight, valid_span_s
    )
