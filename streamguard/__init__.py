"""Adversarial protection of speech: the same voice to listeners, a different speaker to speaker encoders.

The public names are imported lazily, so importing the package loads neither numpy nor torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamguard.api.arrays import anonymize_audio as anonymize_audio
    from streamguard.api.arrays import protect as protect
    from streamguard.api.arrays import protect_and_report as protect_and_report
    from streamguard.api.checker import Checker as Checker
    from streamguard.api.checker import check as check
    from streamguard.api.enrollment import Enroller as Enroller
    from streamguard.api.enrollment import enroll as enroll
    from streamguard.api.masking import masking_threshold as masking_threshold
    from streamguard.api.monitor import Monitor as Monitor
    from streamguard.api.outcomes import InconclusiveError as InconclusiveError
    from streamguard.api.outcomes import NotCoveredWarning as NotCoveredWarning
    from streamguard.api.outcomes import StillRecognisedError as StillRecognisedError
    from streamguard.api.protector import Protector as Protector
    from streamguard.engine.disguise import Disguise as Disguise
    from streamguard.engine.guard import Guard as Guard
    from streamguard.engine.processor import Chain as Chain
    from streamguard.errors import StreamGuardError as StreamGuardError
    from streamguard.protection.progress import JobCancelledError as JobCancelledError
    from streamguard.research.leakage.run import leakage as leakage
    from streamguard.scoring.report import Report as Report

__version__ = "0.2.0"

# ONNX Runtime sends telemetry to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_EXPORT_MODULES = {
    "anonymize_audio": "api.arrays",
    "Chain": "engine.processor",
    "check": "api.checker",
    "Checker": "api.checker",
    "Disguise": "engine.disguise",
    "enroll": "api.enrollment",
    "Enroller": "api.enrollment",
    "Guard": "engine.guard",
    "InconclusiveError": "api.outcomes",
    "JobCancelledError": "protection.progress",
    "leakage": "research.leakage.run",
    "masking_threshold": "api.masking",
    "Monitor": "api.monitor",
    "NotCoveredWarning": "api.outcomes",
    "protect": "api.arrays",
    "protect_and_report": "api.arrays",
    "Protector": "api.protector",
    "Report": "scoring.report",
    "StillRecognisedError": "api.outcomes",
    "StreamGuardError": "errors",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'streamguard' has no attribute {name!r}")
    return getattr(import_module(f"streamguard.{_EXPORT_MODULES[name]}"), name)
