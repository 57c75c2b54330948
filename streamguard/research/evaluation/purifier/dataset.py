"""Selects the speech on which a purifier is trained. None of it is from a speaker of the evaluation corpus."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import UsageError
from streamguard.research.evaluation.corpus import group_by_speaker, read_corpus
from streamguard.research.evaluation.split import Clip, format_speaker_name

_MIN_CLIP_LENGTH, _MAX_CLIP_LENGTH = ENCODER_SAMPLE_RATE, 8 * ENCODER_SAMPLE_RATE  # Short clips give more speakers.


@dataclass(frozen=True)
class PurifierConfig:
    """The `--purifier-*` options of `streamguard evaluate`."""

    corpus_path: Path | None = None  # default: the evaluation corpus
    profile_directory: Path | None = None  # SPEAKER.sgp files of the training speakers; default: the base guard
    duration_s: int = 1200  # an upper bound on the training speech
    step_count: int = 2000


def select_training_clips(
    config: PurifierConfig, evaluation_corpus_path: Path, excluded_speakers: Collection[str]
) -> list[Clip]:
    """Decode up to `config.duration_s` of speech, taking one clip from each speaker in turn.

    Raises:
        UsageError: If the clips have fewer than two speakers, who are needed for training and validation.
    """
    corpus_path = config.corpus_path or evaluation_corpus_path
    utterances_by_speaker = group_by_speaker(read_corpus(corpus_path, default_split="train"))
    speakers = [speaker for speaker in utterances_by_speaker if speaker not in excluded_speakers]
    if directory := config.profile_directory:
        speakers = [speaker for speaker in speakers if (directory / f"{format_speaker_name(speaker)}.sgp").is_file()]
    clips, remaining_length = [], config.duration_s * ENCODER_SAMPLE_RATE
    for utterance in filter(None, chain(*zip_longest(*map(utterances_by_speaker.__getitem__, speakers)))):
        if remaining_length < _MIN_CLIP_LENGTH:
            break
        speech = read_mono(utterance.path)[: min(_MAX_CLIP_LENGTH, remaining_length)].copy()
        if len(speech) >= _MIN_CLIP_LENGTH and speech.any():
            clips.append(Clip(utterance, speakers.index(utterance.speaker), speech))
            remaining_length -= len(speech)
    speaker_count = len({clip.speaker_index for clip in clips})
    if speaker_count < 2:
        with_profile = f" with a profile in {directory}" if directory else ""
        raise UsageError(
            f"the channel purify needs two or more speakers who are not in the evaluation corpus, but {corpus_path} "
            f"has {speaker_count}{with_profile}: pass other speakers as --purifier-corpus"
        )
    return clips
