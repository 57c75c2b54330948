"""Applies each compared defense to a batch of trials. The outputs and their run times are cached in out/."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bench.common import DISK_CACHE, override_preset
from bench.papers.voice_guard.baselines import BaselineAttacks
from streamguard.audio.chunks import Chunk
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import OptimizerPreset, VoiceGuardPreset
from streamguard.protection.renderers.factory import create_renderer
from streamguard.research.voice_guard.targets import load_target_candidates

MEL_EPSILON, MEL_STEP_COUNT = 0.1, 1500  # from the code of Huang et al.
MEL_METHODS = ("emb", "fb", "e2e")
METHODS = ("rec", *MEL_METHODS, "fb in time", "e2e in time", "VG w/o P", "VG", "balanced")


@dataclass(frozen=True)
class DefenseConfig:
    voice_guard_preset: VoiceGuardPreset
    optimizer_preset: OptimizerPreset  # of the method "balanced"
    mel_step_count: int
    mel_epsilon: float = MEL_EPSILON

    def scale_for_sweep(self, epsilon_scale, step_divisor):
        """Return a copy with a scaled ε, and with proportionally fewer steps at a higher learning rate."""
        config = self.voice_guard_preset.voice_guard
        preset = override_preset(
            self.voice_guard_preset,
            "voice_guard",
            epsilon=config.epsilon * epsilon_scale,
            learning_rate=config.learning_rate * step_divisor,
            stage1_steps=config.stage1_steps // step_divisor,
            stage2_steps=config.stage2_steps // step_divisor,
        )
        return replace(
            self,
            voice_guard_preset=preset,
            mel_step_count=self.mel_step_count // step_divisor,
            mel_epsilon=self.mel_epsilon * epsilon_scale,
        )


class DefenseResult(NamedTuple):
    clips: list[np.ndarray]
    elapsed_s: float


class DefenseRunner:
    """Protects `clips` against one converter and its speaker encoder. `sources` supply the content of the clones."""

    def __init__(self, cloner, encoder, clips, sources, device):
        self._cloner, self._encoder, self._device = cloner, encoder, device
        self._clips, self._sources = clips, sources

    def run_method(self, method, config):
        """Return the `DefenseResult` of one of `METHODS`."""

        def compute_cache_entry(*_):
            if method == "balanced":  # The warm-up call keeps the loading of Whisper out of the time.
                self._protect_clips(method, config)
            start_time = time.perf_counter()
            clips = self._protect_clips(method, config)
            return np.append(np.concatenate(clips), np.float32(time.perf_counter() - start_time))

        if method == "balanced":
            settings = config.optimizer_preset.serialize_settings()
        else:
            settings = f"{config.voice_guard_preset.serialize_settings()} {config.mel_epsilon} {config.mel_step_count}"
        label = f"{method} {self._cloner.weights_digest} {settings}"
        cache_entry = DISK_CACHE.get_or_compute(label, compute_cache_entry, *self._clips, *self._sources)
        return DefenseResult(np.split(cache_entry[:-1], len(self._clips)), float(cache_entry[-1]))

    def _protect_clips(self, method, config):
        if method == "balanced":
            return self._render_clips(config.optimizer_preset)
        if method == "VG":
            return self._render_clips(config.voice_guard_preset)
        if method == "VG w/o P":  # Stage 1 alone, which is also `emb` in the time domain.
            return self._render_clips(override_preset(config.voice_guard_preset, "voice_guard", rounds=0))
        candidates = load_target_candidates(self._encoder, None, self._device)
        attack_config = config.voice_guard_preset.voice_guard
        attacks = BaselineAttacks(self._cloner.convert, self._clips, self._sources, candidates, attack_config)
        if method == "rec":
            return attacks.reconstruct_clips()
        if method in MEL_METHODS:
            return attacks.perturb_mels(method, config.mel_epsilon, config.mel_step_count)
        return attacks.perturb_waveforms(method.removesuffix(" in time"))

    def _render_clips(self, preset):
        renderer = create_renderer(preset, encoders=[self._encoder], device=self._device.type)
        chunks = [Chunk(0, ENCODER_SAMPLE_RATE, 0, clip[:, None], slice(0, len(clip))) for clip in self._clips]
        duration_s = sum(chunk.valid_duration_s for chunk in chunks)
        results = list(renderer.analyze_chunks(chunks, duration_s, lambda *_: None))
        return [renderer.render_chunk(chunk, result).audio[:, 0] for chunk, result in zip(chunks, results, strict=True)]
