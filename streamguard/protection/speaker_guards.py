"""A guard for each speaker of recordings that have no profile."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.preprocessing import normalize_level
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import DEFAULT_LIVE_PRESET, load_guard_preset
from streamguard.config.profile import GuardSettings, Profile, load_profile
from streamguard.encoders.encoder import Encoder
from streamguard.protection.enrollment import EnrollmentJob
from streamguard.protection.file_guard import add_file_guard
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD
from streamguard.scoring.speakers import KnownSpeaker, match_known_speakers

logger = logging.getLogger(__name__)

_MAX_KEPT_LENGTH = 60 * ENCODER_SAMPLE_RATE  # of each speaker, for adaptation
_CALIBRATION_LENGTH = 8 * ENCODER_SAMPLE_RATE
_MAX_SPEAKER_COUNT = 16  # Bounds the memory. The speaker who talked least recently is dropped.


@dataclass(eq=False)
class _SpeakerState:
    speaker: KnownSpeaker
    profile: Profile
    speech: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    speech_s: float = 0
    is_adapted: bool = False


class SpeakerGuards:
    """Gives a new speaker the base guard, and trains it once they have talked for `adapt_after_s` seconds.

    A trained guard leaves less to the optimizer, which repays the training only if the speaker goes on for long.
    No profile is kept.
    """

    def __init__(self, encoders: Sequence[Encoder], adapt_after_s: float, device: torch.device) -> None:
        self._encoders, self._adapt_after_s, self._device = encoders, adapt_after_s, device
        self._preset = load_guard_preset(DEFAULT_LIVE_PRESET)
        self._states: list[_SpeakerState] = []

    def add_speech(self, speech: Floats, centroids: dict[Encoder, Floats], on_step: Callable[[], None]) -> Profile:
        """Return the profile for one speaker's next `speech`, mono at 16 kHz. `on_step` is called while it trains."""
        embeddings = {encoder: centroid[None] for encoder, centroid in centroids.items()}
        (index,) = match_known_speakers([state.speaker for state in self._states], embeddings, NORMALIZED_THRESHOLD)
        speech = normalize_level(speech)
        if index >= 0:
            state = self._states.pop(index)
        else:
            state = _SpeakerState(KnownSpeaker(centroids), self._build_base_profile(speech, centroids))
        self._states = [*self._states, state][-_MAX_SPEAKER_COUNT:]
        state.speech = np.concatenate([state.speech, speech])[-_MAX_KEPT_LENGTH:]
        state.speech_s += len(speech) / ENCODER_SAMPLE_RATE
        if state.speech_s >= self._adapt_after_s and not state.is_adapted:
            logger.info("Adapting the guard to a speaker who has talked for %.0f s", state.speech_s)
            state.profile, state.is_adapted = self._train_profile(state.speech, on_step), True
        return state.profile

    def _build_base_profile(self, speech: Floats, centroids: dict[Encoder, Floats]) -> Profile:
        surrogates, clip = load_surrogates(self._device), np.resize(speech, _CALIBRATION_LENGTH)
        network = load_base_guard(centroids | {surrogates: surrogates.embed(clip)})
        settings = GuardSettings(extra_margin_db=self._preset.enrollment.extra_margin_db)
        return add_file_guard(Profile((), network.to_onnx(), settings=settings), network, self._preset, clip[None])

    def _train_profile(self, speech: Floats, on_step: Callable[[], None]) -> Profile:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "speaker.sgp")
            EnrollmentJob(speech, path, self._preset, self._encoders, {}, self._device).train_guard(lambda _: on_step())
            return load_profile(path)
