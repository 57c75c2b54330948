"""Applies a preset to an evaluation split through the product's own code paths. Outputs are saved, so runs resume."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import AnyPreset, GuardPreset, load_preset
from streamguard.config.profile import GuardSettings, Profile, load_profile
from streamguard.encoders.encoder import Encoder
from streamguard.engine.guard import Guard
from streamguard.engine.processor import render
from streamguard.engine.warp import sample_warp_shape, scale_warp
from streamguard.errors import UsageError
from streamguard.protection.enrollment import EnrollmentJob
from streamguard.protection.enrollment_audio import extract_enrollment_speech, read_audio_inputs
from streamguard.protection.files import FileOptions, protect_files
from streamguard.protection.renderers.factory import create_renderer
from streamguard.research.evaluation.degradations import assign_degradations
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.research.evaluation.purifier.dataset import PurifierConfig
from streamguard.research.evaluation.purifier.network import Purifier
from streamguard.research.evaluation.purifier.training import TrainedPurifier, TrainingPair, get_or_train_purifier
from streamguard.research.evaluation.saved_audio import save_and_reload
from streamguard.research.evaluation.split import Clip, EvaluationSplit
from streamguard.research.evaluation.verification_evaluator import ConditionAudio

logger = logging.getLogger(__name__)

_DEGRADED_BIT_DEPTH = 24  # With 16 bits, speech that is 60 dB down would be lost in quantization noise.


@dataclass(frozen=True)
class ProtectedSet:
    """The audio of one condition, and the encoders that its protection targeted."""

    name: str
    audio: ConditionAudio
    target_encoders: Sequence[Encoder]
    purifier: TrainedPurifier | None = None  # required only by the channel `purify`

    @property
    def purifier_network(self) -> Purifier | None:
        return self.purifier.network if self.purifier else None


@dataclass(frozen=True)
class PresetRunner:
    """Writes protected audio to `output_directory`/protected and enrolled profiles to `output_directory`/profiles."""

    split: EvaluationSplit
    output_directory: Path
    channels: Sequence[str]
    seed: int
    device: torch.device
    profile_directory: Path | None  # contains SPEAKER.sgp files; None to enroll each speaker
    renders_files: bool = False  # whether a guard preset runs through `protect` instead of a stream
    uses_base_guard: bool = False  # instead of any profile

    def apply_preset(self, preset: AnyPreset, encoders: list[Encoder]) -> ProtectedSet:
        """Protect the trials against `encoders`, and any further audio that `channels` requires.

        Raises:
            UsageError: If a speaker's profile was enrolled with other encoders.
        """

        def protect_clips(clips: list[Clip], seed: int) -> list[Floats]:
            return self._protect_clips(clips, preset, encoders, seed)

        audio = ConditionAudio(
            trials=protect_clips(self.split.trials, self.seed),
            enrollment=protect_clips(self.split.enrollment, self.seed) if "re-enrol" in self.channels else [],
            second_render=protect_clips(self.split.trials, self.seed + 1) if "two-renders" in self.channels else [],
            restored=self._protect_degraded_trials(preset, encoders) if "restore" in self.channels else [],
        )
        return ProtectedSet(preset.name, audio, encoders)

    def train_purifier(
        self, preset: AnyPreset, encoders: list[Encoder], clips: list[Clip], config: PurifierConfig
    ) -> TrainedPurifier:
        """Protect other speakers' `clips` as an attacker can, and return a purifier that is trained on the pairs."""
        runner = replace(
            self,
            output_directory=self.output_directory / "purifier",
            profile_directory=config.profile_directory,
            uses_base_guard=not config.profile_directory,
        )
        inputs = [runner._save_input(clip, clip.speech, "clean") for clip in clips]
        outputs = runner._protect_clips(inputs, preset, encoders, self.seed + 1)  # The attacker lacks the user's seed.
        pairs = [
            TrainingPair(clip.utterance.speaker, clip.speech, output)
            for clip, output in zip(inputs, outputs, strict=True)
        ]
        return get_or_train_purifier(pairs, config.step_count, self.seed, self.device, runner.output_directory)

    def get_or_enroll_profile(self, clip: Clip, preset: GuardPreset, encoders: list[Encoder]) -> Path:
        """Return the path of the profile of `clip`'s speaker, after enrolling the speaker if necessary."""
        speaker_name = clip.relative_path.parent.name
        if self.profile_directory:
            return self.profile_directory / f"{speaker_name}.sgp"
        enrollment_clips = [other for other in self.split.enrollment if other.speaker_index == clip.speaker_index]
        # A guard runs at every hop size, so presets that differ only in hop_ms share one profile.
        shaping = preset.shaping.model_copy(update={"hop_ms": load_preset("live").shaping.hop_ms})
        digests = [encoder.weights_digest for encoder in encoders]
        label = f"{shaping.model_dump_json()} {preset.enrollment.model_dump_json()} {digests}"
        cache_key = compute_cache_key(label, *(other.speech for other in enrollment_clips))
        profile_path = self.output_directory / "profiles" / f"{speaker_name}-{cache_key[:8]}.sgp"
        if not profile_path.exists():
            logger.info("Enrolling speaker %s", clip.utterance.speaker)
            inputs = read_audio_inputs([other.utterance.path for other in enrollment_clips])
            speech = extract_enrollment_speech(inputs, encoders)
            EnrollmentJob(speech, profile_path, preset, encoders, {}, self.device).train_guard()
        return profile_path

    def _protect_degraded_trials(self, preset: AnyPreset, encoders: list[Encoder]) -> list[Floats]:
        """Return each trial after its degradation, the protection and the removal of that degradation."""
        cases = list(zip(self.split.trials, assign_degradations(self.split.all_trials), strict=False))
        inputs = [
            self._save_input(trial, degradation.degrade_speech(trial.speech), degradation.name, _DEGRADED_BIT_DEPTH)
            for trial, degradation in cases
        ]
        outputs = self._protect_clips(inputs, preset, encoders, self.seed, _DEGRADED_BIT_DEPTH)
        return [
            degradation.restore_speech(output, trial.speech)
            for (trial, degradation), output in zip(cases, outputs, strict=True)
        ]

    def _save_input(self, clip: Clip, speech: Floats, label: str, bit_depth: int = 16) -> Clip:
        """Return a clip of the same speaker whose file holds `speech`."""
        stem = f"{clip.relative_path.stem}-{label}-{compute_cache_key(label, speech)[:8]}"
        path = self.output_directory / "inputs" / clip.relative_path.with_stem(stem)
        # Writing the file again would invalidate the completion record of its protected copy.
        saved = read_mono(path) if path.exists() else save_and_reload(path, speech, bit_depth)
        return Clip(replace(clip.utterance, path=path), clip.speaker_index, saved)

    def _protect_clips(
        self, clips: list[Clip], preset: AnyPreset, encoders: list[Encoder], seed: int, bit_depth: int = 16
    ) -> list[Floats]:
        """`bit_depth` is that of a guard's output. Other presets keep the bit depth of each file."""
        if not isinstance(preset, GuardPreset):
            return self._protect_files(clips, preset, None, encoders, seed)
        outputs = []
        for _, group in groupby(clips, lambda clip: clip.speaker_index):
            speaker_clips = list(group)
            profile = self._load_speaker_profile(speaker_clips[0], preset, encoders)
            if self.renders_files:
                outputs += self._protect_files(speaker_clips, preset, profile, encoders, seed)
            else:
                outputs += [self._apply_guard(clip, preset, profile, encoders, bit_depth) for clip in speaker_clips]
        return outputs

    def _protect_files(
        self, clips: list[Clip], preset: AnyPreset, profile: Profile | None, encoders: list[Encoder], seed: int
    ) -> list[Floats]:
        renderer = create_renderer(preset, profile=profile, encoders=encoders, seed=seed, device=self.device.type)
        directory = self.output_directory / "protected" / f"{preset.name}-{renderer.fingerprint[:8]}"
        logger.info("Protecting %d files into %s", len(clips), directory)
        output_paths = {clip.utterance.path: directory / clip.relative_path for clip in clips}
        options = FileOptions(overwrite=True, use_completion_records=True, skip_unprotected=True)
        unprotected_count = 0
        for result in protect_files(output_paths, lambda: renderer, options):
            if result.error:
                raise result.error
            if not result.get_summary()["fully_protected"]:
                unprotected_count += 1
        logger.info("`protect` reported %d of %d files as not fully protected", unprotected_count, len(clips))
        return [read_mono(output_paths[clip.utterance.path]) for clip in clips]

    def _load_speaker_profile(self, clip: Clip, preset: GuardPreset, encoders: list[Encoder]) -> Profile:
        if self.uses_base_guard:
            return self._build_base_profile(clip, preset, encoders)
        profile = load_profile(self.get_or_enroll_profile(clip, preset, encoders))
        enrolled_digests = {enrolled.weights_digest for enrolled in profile.encoders}
        if enrolled_digests != {encoder.weights_digest for encoder in encoders}:
            names = ", ".join(enrolled.name for enrolled in profile.encoders)
            raise UsageError(
                f"the profile of speaker {clip.utterance.speaker} was enrolled with {names}: pass those as --encoder"
            )
        return profile

    def _build_base_profile(self, clip: Clip, preset: GuardPreset, encoders: list[Encoder]) -> Profile:
        """Return what an attacker gets without training: the base guard for `clip`'s voice, and a random warp."""
        centroids = {encoder: encoder.embed(clip.speech) for encoder in (*encoders, load_surrogates(self.device))}
        config, warp = preset.enrollment, None
        if preset.is_shifted:
            shape = sample_warp_shape(np.random.default_rng([self.seed, clip.speaker_index]))
            warp = scale_warp(shape, config.max_warp_size)
        settings = GuardSettings(extra_margin_db=config.extra_margin_db, warp=warp)
        return Profile((), load_base_guard(centroids).to_onnx(), settings=settings)

    def _apply_guard(
        self, clip: Clip, preset: GuardPreset, profile: Profile, encoders: list[Encoder], bit_depth: int
    ) -> Floats:
        """Stream `clip` through the guard of its speaker's `profile`."""
        digests = sorted(encoder.weights_digest for encoder in encoders)
        cache_key = compute_cache_key(f"{preset.shaping.model_dump_json()} {digests} {self.profile_directory}")
        directory = self.output_directory / "protected" / f"{preset.name}-{cache_key[:8]}"
        speech = render(Guard(profile, preset=preset), clip.speech[:, None], ENCODER_SAMPLE_RATE)[:, 0]
        return save_and_reload(directory / clip.relative_path, speech, bit_depth)
