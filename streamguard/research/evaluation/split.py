"""Splits a corpus into enrollment clips and trials, and decodes them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.anonymize.transcribe import MAX_DURATION_S
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import UsageError
from streamguard.research.evaluation.corpus import Utterance, group_by_speaker

DEFAULT_MAX_TRIALS = 8
_ENROLLMENT_DURATION_S = 50
_MIN_TRIAL_DURATION_S = 1


def format_speaker_name(speaker: str) -> str:
    """Return the name of `speaker`'s directories and profile."""
    return re.sub(r"[^\w -]", "_", speaker)


@dataclass(frozen=True, eq=False)
class Clip:
    """A decoded utterance."""

    utterance: Utterance
    speaker_index: int  # from 0; the measured speakers come first
    speech: Floats  # mono at 16 kHz

    @property
    def relative_path(self) -> Path:
        """SPEAKER/NAME.flac: the path of audio derived from this clip, relative to its output directory."""
        return Path(format_speaker_name(self.utterance.speaker), f"{self.utterance.path.stem}.flac")


@dataclass(frozen=True)
class EvaluationSplit:
    """The clips of an evaluation.

    Unmeasured speakers and trials still serve as impostors, set the thresholds and supply source speech for clones.
    """

    enrollment: list[Clip]
    trials: list[Clip]
    unmeasured_trials: list[Clip]

    @property
    def all_trials(self) -> list[Clip]:
        """The measured trials, followed by the unmeasured ones."""
        return self.trials + self.unmeasured_trials

    def select_source(self, trial: Clip, seed: int) -> Clip:
        """Return the other speaker's trial that supplies the content of `trial`'s clone.

        The choice does not depend on which trials are measured.
        """
        candidates = [clip for clip in self.all_trials if clip.speaker_index != trial.speaker_index]
        candidates.sort(key=lambda clip: clip.relative_path)
        rng = np.random.default_rng([seed, *trial.relative_path.as_posix().encode(errors="replace")])
        return candidates[rng.integers(len(candidates))]


def build_split(
    utterances: list[Utterance], speakers: Sequence[str] = (), max_trials: int = DEFAULT_MAX_TRIALS
) -> EvaluationSplit:
    """Decode the enrollment clips and the trials of every speaker who has both.

    Args:
        utterances: The corpus.
        speakers: The names of the speakers to measure. Default: all.
        max_trials: The maximum number of measured trials per speaker.

    Raises:
        UsageError: If a speaker is unknown, fewer than two are usable, or two clips have the same `relative_path`.
    """
    utterances_by_speaker = group_by_speaker(utterances)
    if unknown := [name for name in speakers if name not in utterances_by_speaker]:
        raise UsageError(f"the corpus has no speaker {', '.join(unknown)}")
    split = EvaluationSplit(enrollment=[], trials=[], unmeasured_trials=[])
    speaker_count = 0
    for name in sorted(utterances_by_speaker, key=lambda name: name not in speakers):
        enrollment, trials = _split_speaker(
            utterances_by_speaker[name], speaker_count, max(max_trials, DEFAULT_MAX_TRIALS)
        )
        if enrollment and trials:
            measured_count = max_trials if not speakers or name in speakers else 0
            split.enrollment.extend(enrollment)
            split.trials.extend(trials[:measured_count])
            split.unmeasured_trials.extend(trials[measured_count:])
            speaker_count += 1
    if speaker_count < 2 or not split.trials:
        raise UsageError(
            f"two or more speakers, including a measured one, must each have an enrollment file and a trial of "
            f"{_MIN_TRIAL_DURATION_S} to {MAX_DURATION_S} s: found {speaker_count} such speakers and "
            f"{len(split.trials)} trials to measure"
        )
    path_counts = Counter(str(clip.relative_path).casefold() for clip in split.enrollment + split.all_trials)
    duplicate_path, count = path_counts.most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} corpus files map to the same output path {duplicate_path}: give them distinct names")
    return split


def _split_speaker(utterances: list[Utterance], speaker_index: int, max_trials: int) -> tuple[list[Clip], list[Clip]]:
    """Return one speaker's enrollment clips and trials.

    Without roles, enrollment takes the first files and trials take the last, so that they tend to differ in chapter.
    """
    if any(utterance.role for utterance in utterances):
        enrollment_utterances = [utterance for utterance in utterances if utterance.role == "enroll"]
        enrollment = list(_read_clips(enrollment_utterances, speaker_index))
        candidates = [utterance for utterance in utterances if utterance.role == "trial"]
    else:
        enrollment, sample_count = [], 0
        for clip in _read_clips(utterances[: len(utterances) // 2], speaker_index):
            enrollment.append(clip)
            sample_count += len(clip.speech)
            if sample_count >= _ENROLLMENT_DURATION_S * ENCODER_SAMPLE_RATE:
                break
        candidates = utterances[len(enrollment) :][::-1]
    trials = filter(_has_trial_duration, _read_clips(candidates, speaker_index))
    return enrollment, list(islice(trials, max_trials))


def _has_trial_duration(clip: Clip) -> bool:
    return _MIN_TRIAL_DURATION_S <= len(clip.speech) / ENCODER_SAMPLE_RATE <= MAX_DURATION_S


def _read_clips(utterances: list[Utterance], speaker_index: int) -> Iterator[Clip]:
    """Decode lazily, because the callers stop early."""
    return (Clip(utterance, speaker_index, read_mono(utterance.path)) for utterance in utterances)
