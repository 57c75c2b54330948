"""Fits a secret formant warp to a speaker."""

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder
from streamguard.engine.processor import render
from streamguard.engine.warp import Warp, create_warp_shifter, sample_warp_shape, scale_warp
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD

_CANDIDATE_COUNT = 12  # Few, so that knowing the method and the voice says little about the result.
_SPEECH_LENGTH = 10 * ENCODER_SAMPLE_RATE
_SIZE_FRACTIONS = (0.8, 0.9)  # Of the maximum size.


def apply_warp(speech: Floats, warp: Warp) -> Floats:
    """Return mono 16 kHz `speech` with its formants warped."""
    return render(create_warp_shifter(warp), speech[:, None], ENCODER_SAMPLE_RATE)[:, 0]


def fit_warp(speech: Floats, centroids: dict[Encoder, Floats], max_size: float) -> Warp:
    """Return the best of some random shapes, at the smallest size at which every encoder rejects the speaker.

    A shape is scored both directly and after the inverse of its mean ratio, which an attacker can find. If no size
    suffices, the result has `max_size`, and the guard supplies the rest.

    Args:
        speech: Mono at 16 kHz.
        centroids: The speaker's, for the target encoders and the surrogates.
    """
    speech = speech[:_SPEECH_LENGTH]

    def score_speech(waveform: Floats) -> list[float]:
        return [e.calibration.normalize_score(float(e.embed(waveform) @ c)) for e, c in centroids.items()]

    def score_shape(shape: np.ndarray) -> float:
        warped = apply_warp(speech, scale_warp(shape, max_size))
        unshifted = apply_warp(warped, scale_warp(np.full_like(shape, -shape.mean()), max_size))
        return float(np.mean(score_speech(warped) + score_speech(unshifted)))

    rng = np.random.default_rng()  # Seeded by the operating system.
    shape = min((sample_warp_shape(rng) for _ in range(_CANDIDATE_COUNT)), key=score_shape)
    for warp in (scale_warp(shape, fraction * max_size) for fraction in _SIZE_FRACTIONS):
        if max(score_speech(apply_warp(speech, warp))) < NORMALIZED_THRESHOLD:
            return warp
    return scale_warp(shape, max_size)
