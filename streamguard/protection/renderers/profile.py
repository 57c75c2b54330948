"""Renders recordings with a profile: the guard's gains first, then the optimizer where they do not suffice."""

import math
from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from streamguard.audio.chunks import Chunk
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import (
    GuardPreset,
    OptimizerPreset,
    load_preset,
)
from streamguard.config.profile import GuardSettings, Profile
from streamguard.encoders.encoder import Encoder
from streamguard.engine.guard import predict_gains_db
from streamguard.protection.renderers.base import ProgressCallback, Renderer
from streamguard.protection.renderers.gains import GainResult, PreparedChunk, create_chunk_state
from streamguard.runtime.parallel import get_cpu_count, limit_concurrency, map_ordered
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD
from streamguard.scoring.speakers import find_enrolled_speakers, substitute_known_speakers

if TYPE_CHECKING:
    from streamguard.protection.renderers.optimizer import OptimizerRenderer

_AUDIO_PER_WORKER_S = 5
_REFINEMENT_PRESET = "adaptive"


class ProfileRenderer(Renderer[GainResult]):
    """torch is imported only when the first chunk needs the optimizer. `device` is a name for `choose_device`."""

    result_type = GainResult
    min_pesq_duration_s = 60

    def __init__(
        self,
        preset: GuardPreset,
        profile: Profile,
        encoders: list[Encoder],
        unavailable_encoders: dict[str, str],
        *,
        seed: int,
        device: str,
    ) -> None:
        self._preset = _derive_optimizer_preset(preset, profile.settings)
        self._profile, self._seed, self._device = profile, seed, device
        identity, settings = f"{seed} ".encode() + profile.serialize_guard(), self._preset.serialize_settings()
        super().__init__(preset.name, encoders, unavailable_encoders, identity, self._preset.shaping, settings=settings)
        self.known_speakers = find_enrolled_speakers(profile, encoders)

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[GainResult, None, None]:
        worker_count = min(get_cpu_count(), math.ceil(duration_s / _AUDIO_PER_WORKER_S))
        prepared_chunks = map_ordered(limit_concurrency(self._apply_guard), chunks, worker_count)
        for chunk in prepared_chunks:
            if chunk.needs_optimization:
                yield from self._optimizer.analyze_chunks(chain([chunk], prepared_chunks), duration_s, progress)
                return
            progress(chunk, 1)
            yield chunk.get_result()

    def render_chunk(self, chunk: Chunk, result: GainResult) -> Chunk:
        return result.render_at_input_level(chunk, self._preset)

    @cached_property
    def _optimizer(self) -> "OptimizerRenderer":
        from streamguard.protection.renderers.optimizer import OptimizerRenderer
        from streamguard.runtime.torch_device import choose_device

        device = choose_device(self._device)
        return OptimizerRenderer(self._preset, self.encoders, {}, None, seed=self._seed, device=device)

    def _apply_guard(self, chunk: Chunk) -> PreparedChunk:
        """Return `chunk` with the guard's gains. The speech that they do not protect is active."""
        audio = self.resample_for_encoder(chunk)
        reference = self._analyze_resampled(audio)
        if not reference.clean:
            return PreparedChunk.from_chunk(chunk, reference, None)
        # The optimizer must lower the same scores that the scorer will report.
        clean = substitute_known_speakers(self.known_speakers, reference.clean, NORMALIZED_THRESHOLD)
        state = create_chunk_state(chunk, audio, replace(reference, clean=clean), self._preset, self._seed)
        gains_db = predict_gains_db(self._profile, self.shaping, state.shaper_input, ENCODER_SAMPLE_RATE)
        state.gains_db = gains_db * state.speech_frame_mask
        state.verify_segments(self._preset.optimizer.stop_score)
        return PreparedChunk.from_chunk(chunk, reference, state)


def _derive_optimizer_preset(preset: GuardPreset, settings: GuardSettings) -> OptimizerPreset:
    """Keep the guard's bounds and warp, so that the optimizer does not undo the guard's gains."""
    refinement = load_preset(_REFINEMENT_PRESET)
    assert isinstance(refinement, OptimizerPreset)
    config = refinement.optimizer.model_copy(update={"adapt_after_s": None})
    if settings.warp:
        config = config.with_warp(settings.warp)
    shaping = preset.shaping.add_margin(settings.extra_margin_db)
    return refinement.model_copy(update={"shaping": shaping, "optimizer": config})
