"""The result of processing one input file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamguard.errors import StreamGuardError
from streamguard.scoring.report import Report


@dataclass(frozen=True)
class FileResult:
    """Exactly one of `report`, `error` and `previous_summary` is set; the last if an earlier run completed the file."""

    input_path: Path
    output_path: Path
    report: Report | None = None
    dropped_metadata: list[str] = field(default_factory=list)
    error: StreamGuardError | None = None
    previous_summary: dict[str, Any] | None = None

    @classmethod
    def from_write_error(cls, input_path: Path, output_path: Path, cause: Exception) -> "FileResult":
        reason = getattr(cause, "strerror", None) or cause
        return cls(input_path, output_path, error=StreamGuardError(f"cannot write {output_path}: {reason}"))

    def get_summary(self) -> dict[str, Any]:
        """Return the JSON fields without the paths, so that a completion record contains no file name."""
        if self.report is None:
            return self.previous_summary or {}
        return {**self.report.as_record(), "not_kept": self.dropped_metadata}

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        if self.error:
            return {"input": str(self.input_path), "output": None, "error": str(self.error)}
        paths = {"input": str(self.input_path), "output": str(self.output_path)}
        return {**paths, "skipped": self.report is None, **self.get_summary()}
