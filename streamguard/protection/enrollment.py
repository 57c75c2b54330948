"""Trains a speaker's guard and saves their profile."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.guard_trainer import GuardTrainer, TrainingSpeaker
from streamguard.adversarial.quality_controller import (
    adjust_quality_weight,
    estimate_pesq,
    measure_or_estimate_pesq,
    measure_quality,
)
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.config.constants import ENCODER_SAMPLE_RATE, GUARD_HOPS_MS
from streamguard.config.preset import GuardPreset
from streamguard.config.profile import EnrolledEncoder, GuardSettings, Profile
from streamguard.encoders.encoder import Encoder
from streamguard.engine.guard import Guard
from streamguard.engine.processor import render
from streamguard.engine.warp import Warp
from streamguard.protection.enrollment_checkpoint import EnrollmentCheckpoint
from streamguard.protection.file_guard import add_file_guard
from streamguard.protection.gain_scale_search import find_gain_scale
from streamguard.protection.renderers.guard import GuardRenderer
from streamguard.protection.track_pipeline import protect_array
from streamguard.protection.warp_search import apply_warp, fit_warp
from streamguard.scoring.report import Report, Status

logger = logging.getLogger(__name__)

_VALIDATION_FRACTION = 0.15
_MIN_VALIDATION_LENGTH, _MAX_VALIDATION_LENGTH = 5 * ENCODER_SAMPLE_RATE, 20 * ENCODER_SAMPLE_RATE
_UTTERANCE_LENGTH = 6 * ENCODER_SAMPLE_RATE
_CHECKPOINT_INTERVAL_STEPS, _VALIDATION_INTERVAL_STEPS = 20, 100
_FEEDBACK_INTERVAL_STEPS = 10
_MAX_QUALITY_CLIP_COUNT = 6
_INITIAL_QUALITY_WEIGHT = 0.3
_WARP_KEY = "warp"


class EnrollmentJob:
    """One enrollment. It resumes from the checkpoint beside `profile_path` if that has the same speaker and encoders.

    Args:
        speech: (samples,) at 16 kHz, from `extract_enrollment_speech`. Its end is held out for validation.
        profile_path: Where `train_guard` saves the profile.
        encoders: The target encoders.
        unavailable_encoders: The cause for each encoder that could not be loaded, for the report.
    """

    def __init__(
        self,
        speech: Floats,
        profile_path: Path,
        preset: GuardPreset,
        encoders: Sequence[Encoder],
        unavailable_encoders: dict[str, str],
        device: torch.device,
    ) -> None:
        self._profile_path, self._preset, self._unavailable_encoders = profile_path, preset, unavailable_encoders
        self.total_steps = preset.enrollment.steps * len(encoders)

        validation_length = np.clip(_VALIDATION_FRACTION * len(speech), _MIN_VALIDATION_LENGTH, _MAX_VALIDATION_LENGTH)
        training_speech, self._validation_speech = np.split(speech, [-int(validation_length)])
        utterances = np.array_split(training_speech, max(len(training_speech) // _UTTERANCE_LENGTH, 1))
        self._centroids = {encoder: encoder.compute_centroid(utterances) for encoder in encoders}
        self._checkpoint = EnrollmentCheckpoint(profile_path, self._centroids)
        for encoder in encoders:
            encoder.module.to(device)
            _ = encoder.calibration  # Loaded lazily, so load it before training starts.

        config = preset.enrollment.model_copy(update={"steps": self.total_steps})
        if len(encoders) == 1 and config.surrogate_weight and config.single_target_surrogate_weight is not None:
            config = config.model_copy(update={"surrogate_weight": config.single_target_surrogate_weight})
        training_centroids = dict(self._centroids)
        if config.surrogate_weight:
            surrogates = load_surrogates(device)
            training_centroids[surrogates] = surrogates.compute_centroid(utterances)
        trimmed_speech = np.concatenate(list(map(normalize_and_trim, utterances)))
        checkpoint = self._checkpoint.load_arrays()
        self._warp: Warp | None = None
        if preset.is_shifted:
            saved_warp = tuple(checkpoint.get(_WARP_KEY, np.zeros(0)).tolist())
            self._warp = saved_warp or fit_warp(trimmed_speech, training_centroids, config.max_warp_size)

        # A shifted guard learns from warped speech, and is held to the quality of that, but moves from the true voice.
        speaker = TrainingSpeaker(self._warp_speech(trimmed_speech), training_centroids)
        shaping = preset.shaping.add_margin(config.extra_margin_db)
        self._trainer = GuardTrainer(load_base_guard(training_centroids), [speaker], shaping, config, device)
        if config.target_pesq:  # The feedback settles near this fraction of the speaker losses' weights.
            self._trainer.quality_weight.fill_(_INITIAL_QUALITY_WEIGHT * (len(encoders) + config.surrogate_weight))
        self._original_clips = _select_quality_clips(speech)
        self._quality_clips = np.stack(list(map(self._warp_speech, self._original_clips)))
        shapes = {key: array.shape for key, array in self._get_state().items()}
        if all(key in checkpoint and checkpoint[key].shape == shape for key, shape in shapes.items()):
            self._trainer.load_state_dict(checkpoint)

    @property
    def completed_steps(self) -> int:
        return self._trainer.completed_steps

    def train_guard(self, progress: Callable[[float], None] = lambda _: None) -> Report:
        """Train until the validation speech is below the stop score or `total_steps` is reached; save the profile.

        `progress` is called with 1 after each step. Returns the report on the validation speech, with the quality of
        excerpts of all the speech.
        """
        self._run_training_steps(progress)
        gain_scale = self._choose_gain_scale()
        report = self._validate_guard(gain_scale)
        outputs = self._render_quality_clips(gain_scale)
        quality = measure_quality(self._original_clips, outputs)
        if "pesq" not in quality:
            estimate = estimate_pesq(self._original_clips, outputs)
            logger.warning("PESQ is estimated at %.1f. Measuring it needs streamguard[evaluation]", estimate)
        network = self._trainer.averaged_network.scale_gains(gain_scale)
        profile = self._build_profile(gain_scale, report.protected_against)
        add_file_guard(profile, network, self._preset, self._quality_clips).save(self._profile_path)
        self._checkpoint.remove_file()
        return replace(report, quality=quality)

    def _warp_speech(self, speech: Floats) -> Floats:
        return apply_warp(speech, self._warp) if self._warp else speech

    def _get_state(self) -> dict[str, np.ndarray]:
        return self._trainer.state_dict() | {_WARP_KEY: np.array(self._warp or ())}

    def _run_training_steps(self, progress: Callable[[float], None]) -> None:
        target_pesq = self._preset.enrollment.target_pesq
        while self.completed_steps < self.total_steps:
            self._trainer.step()
            progress(1)
            if target_pesq and self.completed_steps % _FEEDBACK_INTERVAL_STEPS == 0:
                adjust_quality_weight(self._trainer, self._quality_clips, target_pesq)
            if self.completed_steps % _CHECKPOINT_INTERVAL_STEPS == 0:
                self._checkpoint.save_arrays(self._get_state())
            validates = (
                self.completed_steps % _VALIDATION_INTERVAL_STEPS == 0 and self.completed_steps < self.total_steps
            )
            if validates and self._compute_score_margin(self._validate_guard(gain_scale=1)) < 0:
                return

    def _choose_gain_scale(self) -> float:
        config = self._preset.enrollment
        if config.target_pesq is None:
            return 1

        @cache
        def measure_pesq(gain_scale: float) -> float:
            return measure_or_estimate_pesq(self._quality_clips, self._render_quality_clips(gain_scale))

        def is_recognized(gain_scale: float) -> bool:
            return self._validate_guard(gain_scale).status is Status.RECOGNIZED

        return find_gain_scale(measure_pesq, is_recognized, config.target_pesq, config.min_pesq)

    def _render_quality_clips(self, gain_scale: float) -> Floats:
        guard = Guard(self._build_profile(gain_scale), preset=self._preset)
        return np.stack([render(guard, clip[:, None], ENCODER_SAMPLE_RATE)[:, 0] for clip in self._original_clips])

    def _build_profile(self, gain_scale: float, protected_against: Sequence[str] = ()) -> Profile:
        entries = tuple(
            EnrolledEncoder(
                name=encoder.name,
                source=encoder.source,
                weights_digest=encoder.weights_digest,
                embedding=tuple(centroid.tolist()),
                threshold=encoder.calibration.threshold,
                nontarget_mean=encoder.calibration.nontarget_mean,
                protected=encoder.name in protected_against,
            )
            for encoder, centroid in self._centroids.items()
        )
        settings = GuardSettings(extra_margin_db=self._preset.enrollment.extra_margin_db, warp=self._warp)
        return Profile(entries, self._trainer.averaged_network.scale_gains(gain_scale).to_onnx(), settings=settings)

    def _validate_guard(self, gain_scale: float) -> Report:
        """Render the validation speech with the production engine at each supported hop. Return the worst report."""
        profile, reports = self._build_profile(gain_scale), []
        for hop_ms in GUARD_HOPS_MS:
            shaping = self._preset.shaping.model_copy(update={"hop_ms": hop_ms})
            preset = self._preset.model_copy(update={"shaping": shaping})
            renderer = GuardRenderer(preset, profile, list(self._centroids), self._unavailable_encoders)
            _, report = protect_array(renderer, self._validation_speech[:, None], ENCODER_SAMPLE_RATE)
            reports.append(report)
        return max(reports, key=self._compute_score_margin)

    def _compute_score_margin(self, report: Report) -> float:
        """Return the largest excess of a cosine over its encoder's stop score, or 1 if nothing was scored."""
        margins = []
        for encoder, scores in zip(self._centroids, report.scores, strict=False):
            max_cosine = max(scores.pooled_score, scores.max_segment.similarity)
            margins.append(max_cosine - encoder.calibration.denormalize_score(self._preset.enrollment.stop_score))
        return max(margins, default=1)


def _select_quality_clips(speech: Floats) -> Floats:
    """Return evenly spaced excerpts (clips, _UTTERANCE_LENGTH) of `speech`, which include its start and its end."""
    clip_count = min(len(speech) // _UTTERANCE_LENGTH, _MAX_QUALITY_CLIP_COUNT)
    starts = np.linspace(0, len(speech) - _UTTERANCE_LENGTH, clip_count).astype(int)
    return np.stack([speech[start : start + _UTTERANCE_LENGTH] for start in starts])
