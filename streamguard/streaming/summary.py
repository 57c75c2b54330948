"""What the monitor found over a whole stream."""

from dataclasses import dataclass, field
from typing import Any

from streamguard.scoring.report import CAVEAT, Status, Verdict, combine_verdicts, format_spans
from streamguard.scoring.segments import Span, merge_spans
from streamguard.streaming.monitor import MonitorResult

_WINDOW_S, _MAX_GAP_S = 3, 1


@dataclass
class StreamSummary:
    unavailable_encoders: dict[str, str] = field(default_factory=dict)  # name -> cause
    duration_s: float = 0
    speech_s: float = 0  # that reached the monitor
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # each encoder's most severe
    recognized_at: dict[str, list[Span]] = field(default_factory=dict)
    other_speaker_at: list[Span] = field(default_factory=list)
    raw_input_clients: list[str] = field(default_factory=list)  # apps that recorded the unprotected input
    has_matched_profile: bool = False
    is_rate_wrong: bool = False
    unverified_cause: str | None = None

    def add_reading(self, reading: MonitorResult, time_s: float) -> None:
        """Record a reading of the window that ends `time_s` into the stream."""
        self.speech_s += reading.speech_s
        span = (max(time_s - _WINDOW_S, 0), time_s)
        if reading.scores:
            self.has_matched_profile |= reading.matches_profile
            self.is_rate_wrong = reading.is_rate_wrong
        for score in reading.scores:
            self.verdicts[score.encoder] = combine_verdicts(
                [score.verdict, self.verdicts.get(score.encoder, score.verdict)]
            )
            if score.verdict is Verdict.RECOGNIZED:
                self.recognized_at[score.encoder] = merge_spans(
                    [*self.recognized_at.get(score.encoder, []), span], _MAX_GAP_S
                )
        if reading.is_other_speaker:
            self.other_speaker_at = merge_spans([*self.other_speaker_at, span], _MAX_GAP_S)

    @property
    def status(self) -> Status:
        if self.recognized_at or self.other_speaker_at or self.raw_input_clients:
            return Status.RECOGNIZED
        if self._get_inconclusive_cause():
            return Status.INCONCLUSIVE
        if self.unavailable_encoders:
            return Status.NOT_COVERED
        return Status.PROTECTED if self.verdicts else Status.NO_VOICE

    def format_lines(self) -> list[str]:
        lines = [f"Monitored {self.speech_s:.0f} s of speech in {self.duration_s:.0f} s of audio."]
        if self.raw_input_clients:
            lines.append(
                f"NOT PROTECTED: {', '.join(self.raw_input_clients)} recorded your raw microphone. "
                'Choose "StreamGuard" as its microphone.'
            )
        if self.other_speaker_at:
            lines.append(
                f"NOT PROTECTED: the speaker at {format_spans(self.other_speaker_at)} is not the enrolled one. "
                "A guard covers only its own speaker: enroll the other, or use --preset broadcast."
            )
        lines += [
            f"NOT PROTECTED: {encoder} recognised the speaker at {format_spans(spans)}."
            for encoder, spans in self.recognized_at.items()
        ]
        if cause := self._get_inconclusive_cause():
            lines.append(f"INCONCLUSIVE: {cause}.")
        lines += [f"NOT SCORED: {name}: {cause}" for name, cause in self.unavailable_encoders.items()]
        if self.status in (Status.PROTECTED, Status.NOT_COVERED) and self.verdicts:
            lines.append(f"Not recognised by {', '.join(self.verdicts)} in the speech that was monitored. {CAVEAT}")
        elif self.status is Status.NO_VOICE:
            lines.append("No speech was found, so nothing was scored.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        return {
            "fully_protected": self.status is Status.PROTECTED,
            "status": self.status.value,
            "duration_s": self.duration_s,
            "speech_s": self.speech_s,
            "encoders": [
                {"encoder": name, "verdict": verdict.value, "recognised_at": self.recognized_at.get(name, [])}
                for name, verdict in self.verdicts.items()
            ],
            "other_speaker_at": self.other_speaker_at,
            "raw_recorders": self.raw_input_clients,
            "not_covered": self.unavailable_encoders,
            "verdict": " ".join(self.format_lines()[1:]),
        }

    def _get_inconclusive_cause(self) -> str | None:
        if Verdict.INCONCLUSIVE in self.verdicts.values():
            return "some of the output could not be verified"
        if self.is_rate_wrong:
            return "the input matches the profile better at another sample rate"
        if self.verdicts and not self.has_matched_profile:
            return "the input never matched the profile"
        if self.speech_s and not self.verdicts:
            return self.unverified_cause or "there was too little speech to score"
        return self.unverified_cause
