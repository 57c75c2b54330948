"""Cloner references of a fixed duration, joined from a speaker's separately processed trials."""

from collections.abc import Sequence

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import UsageError
from streamguard.research.evaluation.split import Clip


def validate_reference_duration(trials: Sequence[Clip], duration_s: int) -> None:
    """Raise `UsageError` unless every speaker's `trials` last at least `duration_s` in total."""
    for speaker in dict.fromkeys(trial.utterance.speaker for trial in trials):
        total_s = sum(len(trial.speech) for trial in trials if trial.utterance.speaker == speaker) / ENCODER_SAMPLE_RATE
        if total_s < duration_s:
            raise UsageError(
                f"--reference-seconds {duration_s} exceeds the {total_s:.1f} s of trials of speaker {speaker}: "
                "lower it, raise --trials, or select other speakers with --speaker"
            )


def build_references(trials: Sequence[Clip], clips: Sequence[Floats], duration_s: int) -> list[Floats]:
    """Return one reference per trial: its clip, then its speaker's following clips cyclically, cut at `duration_s`.

    Args:
        clips: The audio of each of `trials` under one condition, mono at 16 kHz.
    """
    references = []
    for index, trial in enumerate(trials):
        rotated_indices = [*range(index, len(trials)), *range(index)]
        speaker_clips = [
            clips[other] for other in rotated_indices if trials[other].speaker_index == trial.speaker_index
        ]
        references.append(np.concatenate(speaker_clips)[: duration_s * ENCODER_SAMPLE_RATE].copy())
    return references
