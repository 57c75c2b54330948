"""Scores the last seconds of a stream with the file scorer, and tells whether the enrolled speaker is talking."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import soxr
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.audio.restoration import restore_audio
from streamguard.audio.vad import VAD_FRAME_LENGTH, VoiceDetector, get_sample_indices
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.scoring.reference import CleanReference
from streamguard.scoring.report import InconclusiveReason, Verdict
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD, Scorer
from streamguard.scoring.segments import SEGMENT_FRAMES, Segmentation
from streamguard.scoring.speakers import KnownSpeaker
from streamguard.streaming.rate_check import RateCheck

_WINDOW_LENGTH = SEGMENT_FRAMES * VAD_FRAME_LENGTH
_MIN_NEW_LENGTH = 3 * ENCODER_SAMPLE_RATE // 4  # of speech between two readings
_CONTEXT_LENGTH = 80 * VAD_FRAME_LENGTH  # long enough to tell a tone from a voice
# Normalized scores of the input against the profile. bench/speakers.py measures the error rates.
_MISMATCH_SCORE, _HYSTERESIS_MATCH_SCORE = 0.7, 0.6
_HISTORY_DECAY_S = 4
_MIN_MISMATCH_S = 4  # of speech before it is reported. Its output is scored against its own input from the start.


@dataclass(frozen=True)
class EncoderScore:
    """One encoder's score of the latest window."""

    encoder: str
    similarity: float
    threshold: float
    nontarget_mean: float
    verdict: Verdict

    @property
    def normalized_score(self) -> float:
        return (self.similarity - self.nontarget_mean) / (self.threshold - self.nontarget_mean)

    def to_dict(self) -> dict[str, object]:
        """Return an entry of `resemblances` in `live --json`. Its keys are released."""
        return {
            "encoder": self.encoder,
            "similarity": self.similarity,
            "threshold": self.threshold,
            "stranger": self.nontarget_mean,
            "verdict": self.verdict.value,
        }


@dataclass(frozen=True)
class MonitorResult:
    scores: list[EncoderScore] = field(default_factory=list)  # empty if too little was said since the last one
    is_other_speaker: bool = False  # whether the input is not the enrolled speaker
    matches_profile: bool = True  # whether the input is accepted as the enrolled speaker, if there is one
    is_rate_wrong: bool = False  # by all the evidence so far
    speech_s: float = 0  # since the last reading
    has_unscored_speech: bool = False  # whether speech has left the window, or the stream has ended, without a score


class StreamMonitor:
    """Without an `enrolled` speaker, or for anybody else, the output is compared with its own input."""

    def __init__(
        self, encoders: Sequence[Encoder], enrolled: KnownSpeaker | None, *, checks_rate: bool = False
    ) -> None:
        self._rate_check = RateCheck(enrolled) if enrolled and checks_rate else None
        self._encoders, self._enrolled, self._detector = encoders, enrolled, VoiceDetector()
        self._history: dict[Encoder, Floats] = {}  # a decaying sum of the input's embeddings
        self._speech: Floats | None = None  # (samples, 2 * channels): restored input and output, without pauses
        self._new_length, self._mismatch_s = 0, 0.0

    def start_stream(self, sample_rate: int, channel_count: int) -> None:
        """Call this before the first audio and after any gap in it."""
        self._resampler = soxr.ResampleStream(sample_rate, ENCODER_SAMPLE_RATE, 2 * channel_count)
        self._context = np.zeros((0, 2 * channel_count), np.float32)

    def score_audio(self, input_audio: Floats, output_audio: Floats) -> MonitorResult:
        """Take the next aligned input and output, each (samples, channels), and score the last 3 s of speech."""
        speech = self._extract_speech(self._resampler.resample_chunk(np.hstack([input_audio, output_audio])))
        self._speech = speech if self._speech is None else np.concatenate([self._speech, speech])
        self._new_length += len(speech)
        kept_length = min(self._new_length, _WINDOW_LENGTH + len(speech))  # of the speech that has no score yet
        has_unscored_speech, self._new_length = kept_length < self._new_length, kept_length
        self._speech = self._speech[-max(_WINDOW_LENGTH, kept_length) :]
        reading = (
            self._score_window(*np.hsplit(self._speech, 2)) if self._new_length >= _MIN_NEW_LENGTH else MonitorResult()
        )
        return replace(reading, speech_s=len(speech) / ENCODER_SAMPLE_RATE, has_unscored_speech=has_unscored_speech)

    def score_remaining_speech(self) -> MonitorResult:
        """At the end of the stream, score the speech that was too little for another reading, in the last window."""
        if self._speech is None or not self._new_length:
            return MonitorResult()
        reading = self._score_window(*np.hsplit(self._speech, 2))
        return replace(reading, has_unscored_speech=not reading.scores)

    def _extract_speech(self, pair: Floats) -> Floats:
        """Return the restored samples of `pair` (samples, 2 * channels) in which the input has voice."""
        first_new, pair = len(self._context), np.concatenate([self._context, pair])
        self._context = pair[-_CONTEXT_LENGTH:]
        input_audio, output_audio = np.hsplit(pair, 2)
        if len(pair) == first_new or not input_audio.any():
            return pair[:0]
        restored, restoration = restore_audio(input_audio)
        voice_mask = Segmentation.from_audio(restored, self._detector).voice_mask
        indices = get_sample_indices(np.flatnonzero(voice_mask), len(pair))
        restored_pair = np.hstack([restored, restoration.apply(output_audio)]) / np.float32(restoration.gain)
        return np.asarray(restored_pair[indices[indices >= first_new]])

    def _score_window(self, input_audio: Floats, output_audio: Floats) -> MonitorResult:
        reference = CleanReference.from_audio(input_audio, self._encoders, self._detector)
        if not reference.clean:
            return MonitorResult()
        latest = {encoder: l2_normalize(clean.embeddings.sum(axis=0)) for encoder, clean in reference.clean.items()}
        new_s = self._new_length / ENCODER_SAMPLE_RATE
        decay = np.float32(np.exp(-new_s / _HISTORY_DECAY_S))
        history = {encoder: decay * self._history.get(encoder, 0) + latest[encoder] for encoder in latest}
        matches_profile, mismatch_s = True, 0.0
        if self._enrolled:
            # One window of the enrolled speaker is often rejected, so the recent windows decide too.
            centroids = {encoder: l2_normalize(total) for encoder, total in history.items()}
            history_score = self._enrolled.score_embeddings(centroids).mean()
            latest_score = self._enrolled.score_embeddings(latest).mean()
            matches_profile = bool(history_score >= NORMALIZED_THRESHOLD)
            mismatch_s = self._mismatch_s + new_s if max(history_score, latest_score) < _MISMATCH_SCORE else 0

        match_score = _HYSTERESIS_MATCH_SCORE if matches_profile else NORMALIZED_THRESHOLD
        known_speakers = [self._enrolled] if self._enrolled else []
        scorer = Scorer(known_speakers, decision_score=NORMALIZED_THRESHOLD, match_score=match_score, min_speech_s=0)
        window = Chunk(0, ENCODER_SAMPLE_RATE, 0, input_audio, slice(0, len(input_audio)))
        scorer.add_chunk(window, reference.measure_output(output_audio))
        results = scorer.build_report(window.valid_duration_s, {}).scores
        if all(r.inconclusive_reason is InconclusiveReason.TOO_LITTLE_SPEECH for r in results):
            return MonitorResult()
        self._history, self._mismatch_s, self._new_length = history, mismatch_s, 0
        scores = [
            EncoderScore(
                encoder.name,
                result.max_segment.similarity,
                result.threshold,
                encoder.calibration.nontarget_mean,
                result.verdict,
            )
            for encoder, result in zip(self._encoders, results, strict=True)
        ]
        if self._rate_check:
            self._rate_check.add_window(
                reference.segmentation.segments[0].extract_waveform(reference.restore_mixes(input_audio))
            )
        is_rate_wrong = bool(self._rate_check and self._rate_check.is_rate_wrong)
        return MonitorResult(scores, mismatch_s >= _MIN_MISMATCH_S, matches_profile, is_rate_wrong)
