"""Estimation and storage of an encoder's decision threshold, from non-target trials."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.config.constants import DATA_DIRECTORY, ENCODER_SAMPLE_RATE
from streamguard.encoders.config import Calibration
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.errors import EncoderError, UsageError
from streamguard.runtime.atomic_write import write_atomically

FALSE_ACCEPTANCE_RATE = 0.01
# Three synthetic speakers model the tail of real non-target scores poorly. A higher rate gives a lower threshold,
# which is the conservative choice for protection.
_COHORT_FALSE_ACCEPTANCE_RATE = 0.05
_COHORT_SPEED_FACTORS = (0.8, 0.9, 1, 1.12, 1.25)
_TRIAL_LENGTH = 4 * ENCODER_SAMPLE_RATE
_MAX_TRIALS_PER_SPEAKER = 5
_MIN_SPEAKER_COUNT = 10


def compute_calibration(
    encoder: Encoder, speakers: Iterable[tuple[str, Floats]], false_acceptance_rate: float, source: str
) -> Calibration:
    """Score each speaker's trials against the centroids of all other speakers.

    Args:
        speakers: (name, mono waveform at 16 kHz) pairs. Entries with the same name are not scored against each other.
        false_acceptance_rate: Fraction of the non-target scores that is to exceed the threshold.
        source: Description of `speakers`, stored in the result.

    Raises:
        EncoderError: The scores do not vary between speakers.
    """
    names, trial_embeddings = [], []
    for name, speech in speakers:
        names.append(name)
        trial_embeddings.append(_embed_trials(encoder, speech))
    centroids = l2_normalize(np.array([embeddings.mean(axis=0) for embeddings in trial_embeddings]))
    scores_by_speaker = []
    for name, embeddings in zip(names, trial_embeddings, strict=True):
        nontarget_centroids = centroids[np.array(names) != name]
        scores_by_speaker.append((embeddings @ nontarget_centroids.T).ravel())
    scores = np.concatenate(scores_by_speaker)
    nontarget_mean = float(scores.mean())
    threshold = float(np.quantile(scores, 1 - false_acceptance_rate))
    if not nontarget_mean + 1e-5 < threshold < 1:
        raise EncoderError(
            f"{encoder.name} returns the same embedding for every speaker: check its front_end and output settings"
        )
    return Calibration(nontarget_mean=nontarget_mean, threshold=threshold, source=source)


def _embed_trials(encoder: Encoder, speech: Floats) -> Floats:
    trial_count = min(max(len(speech) // _TRIAL_LENGTH, 1), _MAX_TRIALS_PER_SPEAKER)
    trials = np.array_split(speech[: trial_count * _TRIAL_LENGTH], trial_count)
    return np.array([encoder.embed(trial) for trial in trials])


def read_cohort_speakers() -> Iterator[tuple[str, Floats]]:
    """Yield (name, waveform) for each bundled synthetic speaker at each of five speed factors."""
    for path in find_audio_files(DATA_DIRECTORY / "cohort"):
        speech = read_mono(path)
        for speed_factor in _COHORT_SPEED_FACTORS:
            yield path.stem, resample(speech, ENCODER_SAMPLE_RATE * speed_factor, ENCODER_SAMPLE_RATE)


def read_speaker_directories(directory: Path, *, min_speaker_count: int) -> list[tuple[str, Floats]]:
    """Return (name, up to 20 s of mono speech at 16 kHz) for each subdirectory of `directory`.

    Raises:
        UsageError: There are fewer than `min_speaker_count` subdirectories.
    """
    speaker_directories = sorted(filter(Path.is_dir, directory.glob("[!.]*")))
    if len(speaker_directories) < min_speaker_count:
        raise UsageError(
            f"{directory} must contain at least {min_speaker_count} speaker subdirectories, "
            f"found {len(speaker_directories)}"
        )
    return [(path.name, _read_trial_speech(path)) for path in speaker_directories]


def _read_trial_speech(speaker_directory: Path) -> Floats:
    paths = find_audio_files(speaker_directory)[:_MAX_TRIALS_PER_SPEAKER]
    speech = np.concatenate([read_mono(path) for path in paths])
    return speech[: _MAX_TRIALS_PER_SPEAKER * _TRIAL_LENGTH].copy()  # A view would keep the whole array in memory.


def calibrate_on_cohort(encoder: Encoder) -> Calibration:
    """Return a calibration on the bundled synthetic speakers. The result is not saved."""
    return compute_calibration(encoder, read_cohort_speakers(), _COHORT_FALSE_ACCEPTANCE_RATE, "synthetic voices")


def calibrate_on_directory(encoder: Encoder, directory: Path) -> Calibration:
    """Calibrate on real speech, with one subdirectory of `directory` per speaker, and save the result."""
    speakers = read_speaker_directories(directory, min_speaker_count=_MIN_SPEAKER_COUNT)
    source = f"{len(speakers)} speakers in {directory.name}"
    calibration = compute_calibration(encoder, speakers, FALSE_ACCEPTANCE_RATE, source)
    _save_calibration(encoder, calibration)
    return calibration


def load_calibration(encoder: Encoder) -> Calibration:
    """Return the saved calibration, else the configured one. If neither exists, calibrate on the cohort and save."""
    path = _get_calibration_path(encoder)
    if path.exists():
        return Calibration.model_validate_json(path.read_bytes())
    if encoder.config.calibration:
        return encoder.config.calibration
    calibration = calibrate_on_cohort(encoder)
    _save_calibration(encoder, calibration)
    return calibration


def _get_calibration_path(encoder: Encoder) -> Path:
    assert encoder.onnx_path
    return encoder.onnx_path.with_suffix(".json")


def _save_calibration(encoder: Encoder, calibration: Calibration) -> None:
    with write_atomically(_get_calibration_path(encoder)) as temporary_path:
        temporary_path.write_text(calibration.model_dump_json(), encoding="utf-8")
