"""The scorer's result: a verdict for each speaker and encoder, as sentences and as JSON."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, StrEnum
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from streamguard.encoders.config import load_catalog
from streamguard.errors import UsageError
from streamguard.scoring.advice import Advice, AdviceKind, Operation, get_advice, get_not_covered_advice
from streamguard.scoring.segments import Span, merge_spans

CAVEAT = (
    "A cloner built on another encoder may still work. So may one that copies from the audio, and a clone that an "
    "encoder rejects may still convince a listener."
)
_MAX_LISTED_SPANS = 8


class Verdict(StrEnum):
    """In order of severity."""

    PROTECTED = "protected"
    INCONCLUSIVE = "inconclusive"
    RECOGNIZED = "recognized"


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the most severe of `verdicts`. No verdict at all is inconclusive."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


class InconclusiveReason(Enum):
    TOO_LITTLE_SPEECH = "there is too little speech to score"
    REFERENCE_MISMATCH = "unprotected speech would not match the reference either"
    UNCHANGED = "some of the speech equals its original"


class Status(StrEnum):
    """Of a whole recording."""

    PROTECTED = "protected"
    NO_VOICE = "no_voice"
    NOT_COVERED = "not_covered"
    INCONCLUSIVE = "inconclusive"
    RECOGNIZED = "recognized"


@dataclass(frozen=True)
class TimeRange:
    """A part of a speaker's timeline, with the most severe verdict of any encoder."""

    start_s: float
    end_s: float
    verdict: Verdict


@dataclass(frozen=True)
class Coverage:
    """The result for one encoder, and so for the cloners that use it."""

    encoder: str
    cloners: str  # a sentence from the catalog; empty for the user's own encoder
    status: Status  # never `NO_VOICE`
    cause: str = ""  # of `INCONCLUSIVE` or `NOT_COVERED`


@dataclass(frozen=True)
class SegmentScore:
    start_s: float
    end_s: float
    similarity: float


@dataclass(frozen=True)
class EncoderScores:
    """One encoder's cosines between the scored audio and a speaker."""

    encoder: str
    threshold: float  # the cosine from which the speaker is recognized
    calibration_source: str
    used_by: str  # the cloners that use this encoder or a similar one
    clean_mean: float | None  # over the unprotected segments
    output_mean: float  # over the scored segments
    pooled_score: float  # of the mean embedding of one speaker's segments
    segments: list[SegmentScore] = field(repr=False)
    inconclusive_reason: InconclusiveReason | None = None

    @classmethod
    def from_speakers(cls, parts: Sequence["EncoderScores"]) -> "EncoderScores":
        """Combine one encoder's scores of several speakers."""
        paired = [part for part in parts if part.clean_mean is not None]
        clean_mean = _average_by_segment([part.clean_mean or 0 for part in paired], paired) if paired else None
        return replace(
            parts[0],
            clean_mean=clean_mean,
            output_mean=_average_by_segment([part.output_mean for part in parts], parts),
            pooled_score=max(part.pooled_score for part in parts),
            segments=[segment for part in parts for segment in part.segments],
            inconclusive_reason=next((part.inconclusive_reason for part in parts if part.inconclusive_reason), None),
        )

    @property
    def max_segment(self) -> SegmentScore:
        return max(self.segments, key=lambda segment: segment.similarity)

    @property
    def recognized_spans(self) -> list[Span]:
        return merge_spans((s.start_s, s.end_s) for s in self.segments if s.similarity >= self.threshold)

    @property
    def verdict(self) -> Verdict:
        if max(self.pooled_score, self.max_segment.similarity) >= self.threshold:
            return Verdict.RECOGNIZED
        return Verdict.INCONCLUSIVE if self.inconclusive_reason else Verdict.PROTECTED

    def to_dict(self) -> dict[str, Any]:
        """Return the scores under their released JSON keys."""
        reason = self.inconclusive_reason if self.verdict is Verdict.INCONCLUSIVE else None
        return {
            "encoder": self.encoder,
            "limit": self.threshold,
            "calibrated_on": self.calibration_source,
            "used_by": self.used_by,
            "before": self.clean_mean,
            "after": self.output_mean,
            "whole": self.pooled_score,
            "worst": asdict(self.max_segment),
            "recognised": self.verdict is Verdict.RECOGNIZED,
            "recognised_at": self.recognized_spans,
            "verdict": self.verdict.value,
            "reason": reason and reason.name.lower(),
        }


def _average_by_segment(means: Sequence[float], parts: Sequence[EncoderScores]) -> float:
    """Return the average of `means`, each weighted by the segment count of its part."""
    return float(np.average(means, weights=[len(part.segments) for part in parts]))


def _get_default_verdict(scores: EncoderScores) -> Verdict:
    """Return the verdict outside `recognized_spans`. A recognized pool may consist of any of the segments."""
    if scores.pooled_score >= scores.threshold:
        return Verdict.INCONCLUSIVE if scores.recognized_spans else Verdict.RECOGNIZED
    return Verdict.INCONCLUSIVE if scores.inconclusive_reason else Verdict.PROTECTED


def _contains_time(spans: Sequence[Span], time_s: float) -> bool:
    """`spans` are sorted, disjoint and exclude their ends."""
    index = bisect_right(spans, time_s, key=lambda span: span[0])
    return index > 0 and time_s < spans[index - 1][1]


@dataclass(frozen=True)
class SpeakerResult:
    number: int  # from 1
    times: list[Span]  # when the speaker talks; without the original, only where they are recognized
    speech_s: float
    source: str  # the profile or the reference audio of a known speaker
    scores: list[EncoderScores]

    @property
    def verdict(self) -> Verdict:
        return combine_verdicts(scores.verdict for scores in self.scores)

    @property
    def timeline(self) -> list[TimeRange]:
        """The speaker's speech as sorted, disjoint ranges. Without the original, it is all scored speech."""
        segment_spans = ((s.start_s, s.end_s) for scores in self.scores for s in scores.segments)
        recognized_spans = merge_spans(span for scores in self.scores for span in scores.recognized_spans)
        spans = merge_spans([*(self.times if self.speech_s else segment_spans), *recognized_spans])
        default_verdict = combine_verdicts(map(_get_default_verdict, self.scores))
        ranges: list[TimeRange] = []
        for start_s, end_s in pairwise(sorted({time_s for span in spans + recognized_spans for time_s in span})):
            if not _contains_time(spans, start_s):
                continue
            verdict = Verdict.RECOGNIZED if _contains_time(recognized_spans, start_s) else default_verdict
            is_continued = ranges and (ranges[-1].end_s, ranges[-1].verdict) == (start_s, verdict)
            ranges.append(TimeRange(ranges.pop().start_s if is_continued else float(start_s), float(end_s), verdict))
        return ranges

    def to_dict(self) -> dict[str, Any]:
        return {
            "speaker": self.number,
            "verdict": self.verdict.value,
            "times": self.times,
            "speech_s": self.speech_s,
            "source": self.source or None,
            "encoders": [scores.to_dict() for scores in self.scores],
        }


@dataclass(frozen=True)
class Report:
    """The scores and verdicts of one recording."""

    duration_s: float
    speech_s: float
    speakers: list[SpeakerResult]  # empty if no voice was found
    unavailable_encoders: dict[str, str]  # the cause, by encoder name
    method: str = ""  # the preset or the anonymization system
    quality: dict[str, float] = field(default_factory=dict)
    unscored_tracks: tuple[str, ...] = ()  # descriptions of the file's tracks that could not be decoded
    operation: Operation = Operation.PROTECT

    def with_operation(self, operation: Operation) -> "Report":
        return replace(self, operation=operation)

    @cached_property
    def scores(self) -> list[EncoderScores]:
        """Each encoder's scores over all speakers."""
        parts = [scores for speaker in self.speakers for scores in speaker.scores]
        names = dict.fromkeys(part.encoder for part in parts)
        return [EncoderScores.from_speakers([part for part in parts if part.encoder == name]) for name in names]

    @property
    def protected_against(self) -> list[str]:
        return [scores.encoder for scores in self.scores if scores.verdict is Verdict.PROTECTED]

    @property
    def status(self) -> Status:
        verdicts = [speaker.verdict for speaker in self.speakers] + [Verdict.INCONCLUSIVE] * len(self.unscored_tracks)
        if not verdicts:
            return Status.NO_VOICE
        verdict = combine_verdicts(verdicts)
        return Status.NOT_COVERED if verdict is Verdict.PROTECTED and self.unavailable_encoders else Status(verdict)

    @property
    def fully_protected(self) -> bool:
        return self.status is Status.PROTECTED

    @property
    def advice(self) -> list[Advice]:
        """What to do next, most urgent first."""
        all_scores = [scores for speaker in self.speakers for scores in speaker.scores]
        reasons = {scores.inconclusive_reason for scores in all_scores if scores.verdict is Verdict.INCONCLUSIVE}
        if self.status is Status.NO_VOICE:
            return [get_advice(AdviceKind.NO_VOICE, self.operation)]
        is_applicable = {
            AdviceKind.SUCCESS: self.status is Status.PROTECTED,
            AdviceKind.RECOGNIZED: self.status is Status.RECOGNIZED,
            **{AdviceKind[reason.name]: reason in reasons for reason in InconclusiveReason},
            AdviceKind.UNSCORED_TRACK: bool(self.unscored_tracks),
        }
        return [
            *(get_advice(kind, self.operation) for kind in is_applicable if is_applicable[kind]),
            *map(get_not_covered_advice, self.unavailable_encoders),
        ]

    def get_coverage(self, speaker: SpeakerResult | None = None) -> list[Coverage]:
        """Return the result of each scored or unavailable encoder, for `speaker` or for the whole recording."""
        if speaker is not None and not isinstance(speaker, SpeakerResult):
            raise UsageError(f"speaker must be an item of report.speakers, got {type(speaker).__name__}")
        coverage = []
        for scores in speaker.scores if speaker else self.scores:
            status, cause = Status(scores.verdict), ""
            if status is Status.INCONCLUSIVE and scores.inconclusive_reason:
                cause = scores.inconclusive_reason.value
            elif status is Status.PROTECTED and self.unscored_tracks:
                status, cause = Status.INCONCLUSIVE, f"{self.unscored_tracks[0]}, was not scored"
            coverage.append(Coverage(scores.encoder, scores.used_by, status, cause))
        for name, cause in self.unavailable_encoders.items():
            config = load_catalog().get(name)
            coverage.append(Coverage(name, config.used_by if config else "", Status.NOT_COVERED, cause))
        return coverage

    def verdict(self) -> list[str]:
        """Return the result in sentences that claim no more than the scores."""
        lines = [] if self.speakers else ["No speech was found, so nothing was scored."]
        for speaker in self.speakers:
            subject = "the speaker" if len(self.speakers) == 1 else f"speaker {speaker.number}"
            for scores in speaker.scores:
                if scores.verdict is Verdict.RECOGNIZED:
                    spans = scores.recognized_spans
                    location = f"at {format_spans(spans)}" if spans else "in the recording as a whole"
                    lines.append(f"NOT PROTECTED: {scores.encoder} recognises {subject} {location}.")
                elif scores.inconclusive_reason:
                    lines.append(f"INCONCLUSIVE: {scores.encoder}, {subject}: {scores.inconclusive_reason.value}.")
        lines += [f"INCONCLUSIVE: {description}, was not scored." for description in self.unscored_tracks]
        lines += [f"NOT COVERED: {name}: {cause}" for name, cause in self.unavailable_encoders.items()]
        if self.protected_against:
            lines.append(f"Not recognised by {', '.join(self.protected_against)}. {CAVEAT}")
        return lines

    def format_quality(self) -> str:
        formats = {
            "pesq": "PESQ {:.2f} (unchanged audio scores 4.64)",
            "stoi": "STOI {:.3f}",
            "audible_bins": "audible bins {:.1%}",
        }
        figures = ", ".join(text.format(self.quality[name]) for name, text in formats.items() if name in self.quality)
        return f"Predicted quality: {figures}. This is no listening test."

    def as_record(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "fully_protected": self.fully_protected,
            "status": self.status.value,
            "preset": self.method,
            "duration_s": self.duration_s,
            "speech_s": self.speech_s,
            "encoders": [scores.to_dict() for scores in self.scores],
            "speakers": [speaker.to_dict() for speaker in self.speakers],
            "not_covered": self.unavailable_encoders,
            "quality": self.quality,
            "verdict": " ".join(self.verdict()),
        }


def format_timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def format_spans(spans: Sequence[Span], max_count: int = _MAX_LISTED_SPANS) -> str:
    listed = ", ".join(f"{format_timestamp(start)}–{format_timestamp(end)}" for start, end in spans[:max_count])
    return listed + (f" and {len(spans) - max_count} more" if len(spans) > max_count else "")
