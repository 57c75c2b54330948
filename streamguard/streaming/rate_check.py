"""Detects 44.1 kHz audio declared as 48 kHz, or the reverse, which still resembles the enrolled speaker."""

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.audio.preprocessing import normalize_level
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.scoring.speakers import KnownSpeaker

_RATE_RATIOS = (1, 44_100 / 48_000, 48_000 / 44_100)
_MAX_WINDOW_COUNT = 8
_MIN_SCORE_GAIN = 0.2  # normalized


class RateCheck:
    def __init__(self, enrolled: KnownSpeaker) -> None:
        self._enrolled = enrolled
        self._scores: list[list[float]] = []  # (windows, rate ratios)

    def add_window(self, speech: Floats) -> None:
        """Score mono 16 kHz `speech` at each rate. Only a stream's first windows are needed."""
        if len(self._scores) < _MAX_WINDOW_COUNT:
            self._scores.append([self._score_at_rate(speech, ENCODER_SAMPLE_RATE * ratio) for ratio in _RATE_RATIOS])

    @property
    def is_rate_wrong(self) -> bool:
        """Whether the input matches the enrolled speaker clearly better at another rate."""
        if not self._scores:
            return False
        declared_score, *other_scores = np.mean(self._scores, axis=0)
        return bool(max(other_scores) > declared_score + _MIN_SCORE_GAIN)

    def _score_at_rate(self, speech: Floats, sample_rate: float) -> float:
        waveform = normalize_level(resample(speech, sample_rate, ENCODER_SAMPLE_RATE))
        embeddings = {encoder: encoder.embed(waveform, repeat_short=True) for encoder in self._enrolled.centroids}
        return float(self._enrolled.score_embeddings(embeddings).mean())
