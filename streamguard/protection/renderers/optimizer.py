"""Renders recordings with band gains that are optimized for each chunk."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from streamguard.adversarial.gain_optimizer import GainOptimizer
from streamguard.adversarial.losses.asr_features import load_whisper_features
from streamguard.adversarial.optimizer import optimize_chunks
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.adversarial.warm_start import predict_initial_gains
from streamguard.audio.chunks import Chunk
from streamguard.config.preset import OptimizerPreset
from streamguard.encoders.encoder import Encoder
from streamguard.protection.renderers.gains import GainResult, PreparedChunk, create_chunk_state
from streamguard.protection.renderers.gradient import GradientRenderer
from streamguard.protection.warp_key import resolve_secret_warp
from streamguard.runtime.parallel import get_cpu_count, map_ordered


class OptimizerRenderer(GradientRenderer[GainResult]):
    """`asr_weights` is the checkpoint for the ASR feature loss, or None to disable that loss."""

    result_type = GainResult

    def __init__(
        self,
        preset: OptimizerPreset,
        encoders: list[Encoder],
        unavailable_encoders: dict[str, str],
        asr_weights: Path | None,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self._preset = preset = resolve_secret_warp(preset)
        self._whisper = load_whisper_features(asr_weights, device) if asr_weights else None
        self._surrogates = load_surrogates(device) if preset.optimizer.surrogate_weight else None
        identity = str(bool(asr_weights)) + (self._surrogates.weights_digest if self._surrogates else "")
        if preset.optimizer.formant_shift_ratio == "secret":
            identity += str(preset.optimizer.formant_shift)
        super().__init__(preset, encoders, unavailable_encoders, identity.encode(), seed=seed, device=device)

    def render_chunk(self, chunk: Chunk, result: GainResult) -> Chunk:
        return result.transform_voice(chunk, lambda audio: result.shape_voice(audio, chunk.sample_rate, self._preset))

    def _analyze_batch(self, batch: list[Chunk], advance: Callable[[float], None], core_count: int) -> list[GainResult]:
        prepared = list(map_ordered(self._prepare_chunk, batch, min(core_count, len(batch))))
        if states := [chunk.state for chunk in prepared if chunk.state and chunk.needs_optimization]:
            # With several cores, this batch's torch threads already use those that would seem idle.
            max_borrowed_cpus = get_cpu_count() - 1 if core_count == 1 else 0
            optimizer = GainOptimizer(
                states, self._preset, self._device, self._whisper, self._surrogates, max_borrowed_cpus
            )
            optimize_chunks(optimizer, advance, core_count)
        else:
            advance(1)
        return [chunk.get_result() for chunk in prepared]

    def _prepare_chunk(self, chunk: Chunk) -> PreparedChunk:
        if isinstance(chunk, PreparedChunk):
            # A copy, so that a retry after an out-of-memory error starts from the same state.
            return replace(chunk, state=chunk.state and chunk.state.copy())
        audio = self.resample_for_encoder(chunk)
        reference = self._analyze_resampled(audio)
        if not reference.clean:
            return PreparedChunk.from_chunk(chunk, reference, None)
        state = create_chunk_state(chunk, audio, reference, self._preset, self._seed)
        warm_start_db = self._preset.optimizer.warm_start_db
        if warm_start_db and any(encoder.config.architecture == "ge2e" for encoder in self.encoders):
            state.gains_db += warm_start_db * predict_initial_gains(state)
        return PreparedChunk.from_chunk(chunk, reference, state)
