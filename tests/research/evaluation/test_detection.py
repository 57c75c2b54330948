"""Detection metrics and the LDA backend, on cases with known results."""

import numpy as np
import pytest
import scipy.stats

from streamguard.encoders.encoder import l2_normalize
from streamguard.research.evaluation.detection import DetectionScores, bootstrap_eer_interval
from streamguard.research.evaluation.retrained_attacker import train_lda_backend
from streamguard.research.evaluation.verification import LabeledEmbeddings

NORMAL_QUANTILES = scipy.stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)


def test_separable_scores_have_zero_cost():
    scores = DetectionScores(np.array([3.0, 4]), np.array([0.0, 1, 2]))
    assert (scores.eer, scores.compute_min_dcf(), scores.min_cllr) == (0, 0, 0)
    assert DetectionScores(scores.nontarget_scores, scores.target_scores).eer == 1


@pytest.mark.parametrize("values", [np.zeros(5), NORMAL_QUANTILES])
def test_identical_distributions_are_at_chance_level(values):
    scores = DetectionScores(values, values)
    assert (scores.eer, scores.compute_min_dcf(), scores.min_cllr) == pytest.approx((0.5, 1, 1), abs=1e-3)


def test_metrics_match_closed_form_on_small_example():
    scores = DetectionScores(np.array([2.0, 5, 6, 7]), np.array([0.0, 1, 3, 4]))
    assert (scores.eer, scores.compute_min_dcf(), scores.compute_min_dcf(0.9)) == pytest.approx((0.25, 0.25, 0.5))
    # Isotonic regression pools the scores 2, 3 and 4 at a likelihood ratio of 0.5.
    assert scores.min_cllr == pytest.approx((np.log2(3) / 4 + np.log2(1.5) / 2) / 2)
    assert DetectionScores(np.log([3.0]), np.log([1.0])).cllr == pytest.approx((np.log2(4 / 3) + 1) / 2)


def test_metrics_match_closed_form_on_gaussian_scores():
    scores = DetectionScores(NORMAL_QUANTILES + 1, NORMAL_QUANTILES - 1)
    assert scores.eer == pytest.approx(scipy.stats.norm.cdf(-1), abs=1e-3)
    thresholds = np.linspace(0, 5, 500)
    costs = scipy.stats.norm.cdf(thresholds - 1) + 99 * scipy.stats.norm.sf(thresholds + 1)
    assert scores.compute_min_dcf() == pytest.approx(costs.min(), abs=0.005)
    true_llrs = DetectionScores(2 * scores.target_scores, 2 * scores.nontarget_scores)
    assert scores.cllr > true_llrs.cllr == pytest.approx(scores.min_cllr, abs=0.003)
    np.testing.assert_allclose(scores.calibrate_on(scores).target_scores, true_llrs.target_scores, atol=0.02)


def test_lda_backend_recovers_speakers_under_strong_within_speaker_noise():
    rng = np.random.default_rng(0)

    def make_embeddings(speaker_count):
        speaker_indices = np.arange(speaker_count).repeat(6)
        noise = rng.normal(0, [8] * 4 + [0.3] * 12, (len(speaker_indices), 16))
        speaker_means = rng.normal(size=(speaker_count, 16))
        return LabeledEmbeddings(l2_normalize(speaker_means[speaker_indices] + noise + 3), speaker_indices)

    def split_trials_and_centroids(clips):
        trials = LabeledEmbeddings(clips.embeddings[::2], clips.speaker_indices[::2])
        enrollment = LabeledEmbeddings(clips.embeddings[1::2], clips.speaker_indices[1::2])
        return trials, enrollment.pool_by_speaker().embeddings

    test_set = make_embeddings(20)
    project_embeddings = train_lda_backend(make_embeddings(100))
    baseline_eer = DetectionScores.from_embeddings(*split_trials_and_centroids(test_set)).eer
    lda_eer = DetectionScores.from_embeddings(*split_trials_and_centroids(project_embeddings(test_set))).eer
    assert lda_eer < 0.1 < 0.3 < baseline_eer
    low, high = bootstrap_eer_interval(*split_trials_and_centroids(test_set))
    assert low < baseline_eer < high < low + 0.3
