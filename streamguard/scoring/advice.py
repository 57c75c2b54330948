"""The next step after each kind of result, for the commands and for other front ends."""

from dataclasses import dataclass
from enum import StrEnum

from streamguard.encoders.config import load_catalog


class Operation(StrEnum):
    """What produced a report. The next step depends on it."""

    PROTECT = "protect"
    PROTECT_WITH_PROFILE = "protect_with_profile"
    ANONYMIZE = "anonymize"
    CHECK = "check"
    ENROLL = "enroll"
    ENROLL_SHIFTED = "enroll_shifted"


class AdviceKind(StrEnum):
    SUCCESS = "success"
    NO_VOICE = "no_voice"
    RECOGNIZED = "recognized"
    TOO_LITTLE_SPEECH = "too_little_speech"
    REFERENCE_MISMATCH = "reference_mismatch"
    UNCHANGED = "unchanged"
    UNSCORED_TRACK = "unscored_track"
    NOT_COVERED = "not_covered"


@dataclass(frozen=True)
class Advice:
    """One next step."""

    kind: AdviceKind
    text: str  # without command-line options
    command_text: str  # as the commands print it


# A pair is the wording of `Advice.text` and of `Advice.command_text`. A string is common to both.
_Template = tuple[str | tuple[str, str], ...]

_PUBLISH: _Template = ("Listen to it, then publish this copy and no other. Do not edit it further.",)
_CUT = "Do not publish it. Cut the segments ", ("that are recognized", "listed above")
_REPEAT = *_CUT, ", or ", ("protect", "run"), " it again "
_OVERWRITE = (".", ", and add --overwrite.")
_ENROLL_AGAIN: _Template = (
    "The guard does not fully cover this voice. Enroll again with more speech from a quiet room, or ",
    ("protect recordings as files", "use `streamguard protect` and `--preset broadcast`"),
    ", which need no guard.",
)
_TEMPLATES_BY_OPERATION: dict[AdviceKind, dict[Operation, _Template]] = {
    AdviceKind.SUCCESS: {
        Operation.PROTECT: _PUBLISH,
        Operation.PROTECT_WITH_PROFILE: _PUBLISH,
        Operation.ANONYMIZE: _PUBLISH,
        Operation.CHECK: ("Nothing, as long as no unprotected recording of these speakers is public.",),
        Operation.ENROLL: (("Start the live microphone.", "Run `streamguard live`."),),
        Operation.ENROLL_SHIFTED: (
            ("Choose the preset shifted.", "Add --preset shifted to `streamguard live`, `pipe` or `protect`."),
        ),
    },
    AdviceKind.RECOGNIZED: {
        Operation.PROTECT: (*_REPEAT, ("with a stronger preset", "with --preset strong"), _OVERWRITE),
        Operation.PROTECT_WITH_PROFILE: (
            *_REPEAT,
            ("without the profile", "with --preset balanced and no --profile"),
            _OVERWRITE,
        ),
        Operation.ANONYMIZE: (
            *_CUT,
            (", or try a random speaker with another seed.", ", or try --speaker random with another --seed."),
        ),
        Operation.CHECK: (
            "Do not publish it. ",
            ("Protect", "Run `streamguard protect` on"),
            " the original, after any editing.",
        ),
        Operation.ENROLL: _ENROLL_AGAIN,
        Operation.ENROLL_SHIFTED: _ENROLL_AGAIN,
    },
}
_TEMPLATES: dict[AdviceKind, _Template] = {
    AdviceKind.NO_VOICE: ("If this recording does hold a voice, treat it as unprotected.",),
    AdviceKind.TOO_LITTLE_SPEECH: ("Join short clips first: each speaker needs about 3 s of speech.",),
    AdviceKind.REFERENCE_MISMATCH: (
        "Use longer, cleaner speech as the reference. For ",
        ("a check, add the original as a reference.", "`check`, add the original as a --voice."),
    ),
    AdviceKind.UNCHANGED: ("Make sure that this is the protected file, and that no original was spliced in.",),
    AdviceKind.UNSCORED_TRACK: (
        "A track that was not scored may hold an unprotected voice: remove it before publishing.",
    ),
}


def get_advice(kind: AdviceKind, operation: Operation) -> Advice:
    """Return the advice of any `kind` but `NOT_COVERED`, which depends on the encoder."""
    return _fill_template(kind, _TEMPLATES.get(kind) or _TEMPLATES_BY_OPERATION[kind][operation])


def get_not_covered_advice(name: str) -> Advice:
    """Return how to go on without the unavailable encoder `name`."""
    template: _Template = (
        (f"Restore the file of {name}", f"Pass the new path of {name} as --encoder"),
        ", or accept the gap",
        (".", f" with --without {name}."),
    )
    if config := load_catalog().get(name):
        template = (
            f"The other encoders' results hold, but nothing is known of {name} (used by: {config.used_by}). ",
            "To cover it, ",
            (
                "try again when its model can be downloaded.",
                f"run `streamguard models fetch {name}` and repeat this command; "
                f"to go on without it, add --without {name}.",
            ),
        )
    return _fill_template(AdviceKind.NOT_COVERED, template)


def _fill_template(kind: AdviceKind, template: _Template) -> Advice:
    texts, command_texts = zip(*((part, part) if isinstance(part, str) else part for part in template), strict=True)
    return Advice(kind, "".join(texts), "".join(command_texts))
