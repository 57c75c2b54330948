"""Selects the audited and the template speakers, and reads their speech. All waveforms are mono at 16 kHz."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import SILENT_RMS
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import UsageError
from streamguard.research.evaluation.corpus import Utterance, group_by_speaker, read_corpus
from streamguard.runtime.parallel import get_cpu_count, map_ordered

_MIN_TEMPLATE_COUNT, _MAX_TEMPLATE_COUNT = 20, 250
_MAX_TEMPLATE_S, _MAX_REFERENCE_S = 20, 90


@dataclass(frozen=True)
class ReferenceSpeech:
    """The two halves of an audited speaker's real speech."""

    enrollment_speech: Floats
    trial_speech: Floats


@dataclass(frozen=True)
class AuditSpeakers:
    audited_names: list[str]
    references: dict[str, ReferenceSpeech]  # for all audited speakers, or empty
    templates: dict[str, Floats]  # only speakers for whom the model has no token

    @classmethod
    def from_corpora(
        cls,
        model_speakers: Collection[str],
        requested_speakers: Sequence[str],
        reference_corpus: Path | None,
        template_corpus: Path | None,
    ) -> "AuditSpeakers":
        """Select the speakers and decode their speech.

        Args:
            model_speakers: The speakers for whom the model has a token.
            requested_speakers: The speakers to audit. Default: those of `model_speakers` in `reference_corpus`, or
                all of `model_speakers` without that corpus.
            reference_corpus: Real speech of the audited speakers.
            template_corpus: Speech of other speakers.

        Raises:
            UsageError: If an audited speaker has no token or no usable speech, or there are too few template speakers.
        """
        reference_utterances = group_by_speaker(read_corpus(reference_corpus)) if reference_corpus else {}
        template_utterances = group_by_speaker(read_corpus(template_corpus)) if template_corpus else {}
        default_names = [name for name in model_speakers if name in reference_utterances] or list(model_speakers)
        audited_names = list(dict.fromkeys(requested_speakers)) or default_names
        if unknown := [name for name in audited_names if name not in model_speakers]:
            raise UsageError(f"the model has no token for speaker {', '.join(unknown)}")
        if reference_corpus and (missing := [name for name in audited_names if name not in reference_utterances]):
            raise UsageError(f"{reference_corpus} has no speaker {missing[0]}: speaker names must match their tokens")
        template_names = [name for name in template_utterances if name not in model_speakers][:_MAX_TEMPLATE_COUNT]
        if template_corpus:
            validate_template_count(len(template_names))

        references = {name: _read_reference(reference_utterances[name]) for name in audited_names if reference_corpus}
        template_speech = map_ordered(
            lambda name: _read_speech(template_utterances[name], _MAX_TEMPLATE_S), template_names, get_cpu_count()
        )
        return cls(audited_names, references, dict(zip(template_names, template_speech, strict=True)))


def validate_template_count(template_count: int) -> None:
    """Raise UsageError if there are fewer than 20 template speakers."""
    if template_count < _MIN_TEMPLATE_COUNT:
        raise UsageError(
            f"--templates must contain at least {_MIN_TEMPLATE_COUNT} speakers who are unknown to the model, "
            f"found {template_count}"
        )


def slice_clips(speech: Floats, clip_count: int, clip_length: int) -> list[Floats]:
    """Return `clip_count` clips of `clip_length` samples at evenly spaced offsets, wrapping around the end."""
    starts = (index * len(speech) // clip_count for index in range(clip_count))
    return [speech.take(start + np.arange(clip_length), mode="wrap") for start in starts]


def _read_reference(utterances: list[Utterance]) -> ReferenceSpeech:
    first_half, second_half = np.array_split(_read_speech(utterances, _MAX_REFERENCE_S), 2)
    return ReferenceSpeech(enrollment_speech=first_half, trial_speech=second_half)


def _read_speech(utterances: list[Utterance], max_duration_s: int) -> Floats:
    """Return the first `max_duration_s` seconds of the concatenated `utterances`."""
    max_sample_count = max_duration_s * ENCODER_SAMPLE_RATE
    speech = np.zeros(0, np.float32)
    for utterance in utterances:
        if len(speech) >= max_sample_count:
            break
        speech = np.concatenate([speech, read_mono(utterance.path)])
    if len(speech) < ENCODER_SAMPLE_RATE or speech.std() < SILENT_RMS:
        raise UsageError(f"the speech of speaker {utterances[0].speaker} is silent or shorter than 1 s")
    return speech[:max_sample_count]
