"""The exceptions and the warning for a verdict other than protected."""

import warnings

from streamguard_kernels.jit import Floats

from streamguard.errors import StreamGuardError
from streamguard.scoring.report import Report, Status


class StillRecognisedError(StreamGuardError):
    """An encoder still recognizes the speaker. `audio` is the rejected array or None, and `report` has its scores."""

    def __init__(self, audio: Floats | None, report: Report) -> None:
        super().__init__(" ".join(report.verdict()))
        self.audio, self.report = audio, report

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool pickles exceptions, and the default would pass only the message to `__init__`."""
        return type(self), (self.audio, self.report)


class InconclusiveError(StillRecognisedError):
    """The protection could not be verified, for example because there is too little speech."""


class NotCoveredWarning(UserWarning):
    """An encoder is unavailable, so the audio is protected against the other encoders only."""


def raise_for_status(output: Floats | None, report: Report) -> None:
    """Raise if `output` is recognized or inconclusive, and warn if an encoder is unavailable."""
    if report.status is Status.RECOGNIZED:
        raise StillRecognisedError(output, report)
    if report.status is Status.INCONCLUSIVE:
        raise InconclusiveError(output, report)
    if report.unavailable_encoders:
        # The levels are this function, the public function, its `validate_arguments` wrapper and its caller.
        warnings.warn(" ".join(report.verdict()), NotCoveredWarning, stacklevel=4)
