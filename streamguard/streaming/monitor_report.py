"""A monitor's verdict on a stream so far."""

from dataclasses import dataclass, field
from typing import Any

from streamguard.scoring.report import Status
from streamguard.scoring.segments import Span
from streamguard.streaming.summary import StreamSummary


@dataclass
class MonitorReport(StreamSummary):
    """A snapshot. Its `status` covers the stream up to `scored_until_s`, and is never protected after a gap."""

    scored_until_s: float = 0
    unscored_at: list[Span] = field(default_factory=list)  # sound that was dropped, or on which scoring failed
    is_final: bool = False  # whether the stream has ended, and the monitor has finished

    @property
    def fully_protected(self) -> bool:
        """Whether the whole stream was scored and is protected. It is False until `Monitor.finish`."""
        return self.is_final and self.status is Status.PROTECTED

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "fully_protected": self.fully_protected,
            "scored_until_s": self.scored_until_s,
            "unscored_at": self.unscored_at,
        }
