"""The renderer that adds Voice Guard's noise to recordings."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import pad_or_trim, resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import VAD_FRAME_LENGTH
from streamguard.config.preset import VoiceGuardPreset
from streamguard.encoders.encoder import Encoder
from streamguard.protection.renderers.base import ChunkResult, ProgressCallback
from streamguard.protection.renderers.gradient import GradientRenderer
from streamguard.research.voice_guard.attack import VoiceGuardAttack
from streamguard.research.voice_guard.targets import load_target_candidates
from streamguard.scoring.reference import CleanReference

_logger = logging.getLogger(__name__)

_SPEED_MEASUREMENT_S = 3


@dataclass(frozen=True)
class NoiseResult(ChunkResult):
    """The noise to add to one chunk."""

    noise: Floats | None  # (samples,) at about 16 kHz, for the level of the restored audio. None without speech.

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {} if self.noise is None else {"noise": self.noise}

    @classmethod
    def from_arrays(cls, reference: CleanReference, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(reference, arrays["noise"])


class VoiceGuardRenderer(GradientRenderer[NoiseResult]):
    """Runs `VoiceGuardAttack` on each batch of chunks. The arguments are those of `GradientRenderer`."""

    result_type = NoiseResult

    def __init__(
        self,
        preset: VoiceGuardPreset,
        encoders: list[Encoder],
        unavailable_encoders: dict[str, str],
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self._config = preset.voice_guard
        directory = Path(self._config.target_directory) if self._config.target_directory else None
        for encoder in encoders:
            encoder.module.to(device)
        self._target_candidates = {encoder: load_target_candidates(encoder, directory, device) for encoder in encoders}
        identity = b"".join(candidates.cpu().numpy().tobytes() for candidates in self._target_candidates.values())
        super().__init__(preset, encoders, unavailable_encoders, identity, seed=seed, device=device)

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[NoiseResult, None, None]:
        """Also log the expected run time, which can be hours, from the speed of the first seconds."""
        start_time, completed_s, is_logged = 0.0, 0.0, False

        def report_progress(chunk: Chunk, fraction: float) -> None:
            nonlocal start_time, completed_s, is_logged
            start_time = start_time or time.monotonic()
            completed_s += fraction * chunk.valid_duration_s
            elapsed_s = time.monotonic() - start_time
            if not is_logged and elapsed_s > _SPEED_MEASUREMENT_S:
                is_logged = True
                real_time_factor = elapsed_s / completed_s
                _logger.info(
                    "%s will take at least %.0f minutes for %.0f s of audio, %.0f times its duration",
                    self.method,
                    real_time_factor * duration_s / 60,
                    duration_s,
                    real_time_factor,
                )
            progress(chunk, fraction)

        return super().analyze_chunks(chunks, duration_s, report_progress)

    def render_chunk(self, chunk: Chunk, result: NoiseResult) -> Chunk:
        if result.noise is None:
            return chunk
        sample_count = len(chunk.audio)
        noise = pad_or_trim(resample(result.noise, len(result.noise), sample_count), sample_count)
        noise /= np.float32(result.reference.restoration.gain)
        speech_mask = result.compute_vad_gain(chunk) > 0
        return chunk.with_audio(chunk.audio + noise[:, None] * speech_mask)

    def _analyze_batch(
        self, batch: list[Chunk], advance: Callable[[float], None], core_count: int
    ) -> list[NoiseResult]:
        clips = list(map(self.resample_for_encoder, batch))
        references = list(map(self._analyze_resampled, clips))
        speech_indices = [index for index, reference in enumerate(references) if reference.clean]
        if not speech_indices:
            advance(1)
            return [NoiseResult(reference, None) for reference in references]
        noises = self._run_attack(
            [clips[index] for index in speech_indices],
            [references[index] for index in speech_indices],
            [self._create_rng(batch[index]) for index in speech_indices],
            advance,
        )
        noise_by_index = dict(zip(speech_indices, noises, strict=True))
        return [NoiseResult(reference, noise_by_index.get(index)) for index, reference in enumerate(references)]

    def _run_attack(
        self,
        clips: list[Floats],
        references: list[CleanReference],
        rngs: list[np.random.Generator],
        advance: Callable[[float], None],
    ) -> list[Floats]:
        """Return the noise for each of `clips` (samples, channels), which all contain speech."""
        config = self._config
        total_step_count = config.stage1_steps + config.rounds * config.stage2_steps
        restored_clips, downmix_matrices, noise_masks = [], [], []
        for clip, reference in zip(clips, references, strict=True):
            restored_clips.append(reference.restoration.apply(clip))
            downmix_matrices.append(reference.segmentation.mixes)
            sample_mask = reference.segmentation.voice_mask.astype(np.float32).repeat(VAD_FRAME_LENGTH)
            noise_masks.append(pad_or_trim(sample_mask, len(clip)))

        def check_protection(noises: list[Floats]) -> np.ndarray:
            is_protected = [
                reference.is_protected(clip + noise[:, None] / reference.restoration.gain, config.stop_score)
                for clip, reference, noise in zip(clips, references, noises, strict=True)
            ]
            return np.array(is_protected)

        def on_step() -> None:
            advance(1 / total_step_count)

        attack = VoiceGuardAttack(
            restored_clips, downmix_matrices, noise_masks, self._target_candidates, self.shaping, config, self._device
        )
        return attack.run_stage2(attack.run_stage1(rngs, on_step), check_protection, on_step)
