import numpy as np
import pytest

from streamguard.audio.arrays import resample
from streamguard.research.evaluation import voice_shifts
from streamguard.research.evaluation.corpus import Utterance
from streamguard.research.evaluation.disk_cache import DiskCache
from streamguard.research.evaluation.purifier.network import Purifier
from streamguard.research.evaluation.split import Clip, EvaluationSplit
from streamguard.research.evaluation.verification import (
    LabeledEmbeddings,
    TrialResults,
    bootstrap_interval,
    compute_decision_threshold,
)
from streamguard.research.evaluation.verification_evaluator import CHANNELS, ConditionAudio, VerificationEvaluator


def test_decisions_interval_and_threshold_on_known_cosines():
    centroids = np.eye(2, dtype=np.float32)
    angles = np.radians([0, 10, 60, 90, 90, 90])
    trials = LabeledEmbeddings(np.stack([np.cos(angles), np.sin(angles)], axis=1), np.array([0, 0, 0, 1, 1, 1]))
    results = TrialResults.from_embeddings(trials, centroids, 0.9)
    assert results.accepted.tolist() == results.identified.tolist() == [True, True, False, True, True, True]
    assert bootstrap_interval(results.accepted, results.speaker_indices) == (2 / 3, 1)
    assert bootstrap_interval(results.accepted, 7 * results.speaker_indices) == (2 / 3, 1)
    assert compute_decision_threshold(trials, centroids) == pytest.approx(0.83, abs=0.01)


def test_search_scores_best_candidate_for_targets_and_for_threshold():
    centroids = np.eye(2, dtype=np.float32)
    trials = LabeledEmbeddings(np.array([[[1, 0], [0.8, 0.6]], [[0.6, 0.8], [0, 1]]]), np.array([0, 1]))
    assert TrialResults.from_embeddings(trials, centroids, 0.9).cosines.tolist() == [1, 1]
    assert compute_decision_threshold(trials, centroids) == pytest.approx(0.6)


@pytest.fixture(scope="module")
def verifier(ge2e_encoder, speech, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("cache")
    speaker_waveforms = [speech, resample(speech, 16_000, 24_000)]
    utterance = Utterance(tmp_path, "")
    enrollment = [Clip(utterance, index, waveform[:70_000]) for index, waveform in enumerate(speaker_waveforms)]
    trials = [Clip(utterance, index, waveform[70_000:120_000]) for index, waveform in enumerate(speaker_waveforms)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(voice_shifts, "SHIFT_GRID", voice_shifts.SHIFT_GRID[4::7])  # for speed
        yield VerificationEvaluator(EvaluationSplit(enrollment, trials, []), [ge2e_encoder], DiskCache(tmp_path))


def test_unshift_recovers_score_of_shifted_speech(verifier, ge2e_encoder):
    shifted = ConditionAudio([voice_shifts.shift_voice(verifier.clean_audio.trials[0], 1.19, 1.26)])
    clean_cosine, shifted_cosine, unshifted_cosine = (
        verifier.score_trials(audio, channel)[ge2e_encoder].cosines[0]
        for audio, channel in [(verifier.clean_audio, "direct"), (shifted, "direct"), (shifted, "unshift")]
    )
    assert clean_cosine - unshifted_cosine < 0.4 * (clean_cosine - shifted_cosine)


def test_every_channel_accepts_targets_and_impostors_are_not_identified(verifier, ge2e_encoder):
    for channel in CHANNELS:
        assert verifier.score_trials(verifier.clean_audio, channel, Purifier())[ge2e_encoder].accepted.all(), channel
    swapped_speakers = ConditionAudio(verifier.clean_audio.trials[::-1])
    assert not verifier.score_trials(swapped_speakers, "direct")[ge2e_encoder].identified.any()
