"""Detection metrics of target and non-target scores: EER, minDCF and Cllr."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from streamguard_kernels.jit import Floats

from streamguard.research.evaluation.verification import LabeledEmbeddings, bootstrap_over_speakers

_RESAMPLE_COUNT = 500


@dataclass(frozen=True)
class DetectionScores:
    """One-dimensional arrays of same-speaker and different-speaker scores. Higher means more similar."""

    target_scores: np.ndarray
    nontarget_scores: np.ndarray

    @classmethod
    def from_embeddings(
        cls, trials: LabeledEmbeddings, centroids: Floats, pair_mask: np.ndarray | bool = True
    ) -> "DetectionScores":
        """Score `trials` against `centroids` (speakers, size), for the pairs set in `pair_mask` (trials, speakers)."""
        cosines = trials.embeddings @ centroids.T
        is_target = trials.speaker_indices[:, None] == np.arange(len(centroids))
        return cls(cosines[is_target & pair_mask], cosines[~is_target & pair_mask])

    @property
    def eer(self) -> float:
        """The equal error rate, as a fraction."""
        miss_rates, false_alarm_rates = self._compute_det_curve()
        return float(np.interp(0, miss_rates - false_alarm_rates, miss_rates))

    def compute_min_dcf(self, target_prior: float = 0.01) -> float:
        """Return the minimum detection cost with equal error costs, normalized so that a constant decision costs 1."""
        miss_rates, false_alarm_rates = self._compute_det_curve()
        costs = target_prior * miss_rates + (1 - target_prior) * false_alarm_rates
        return float(costs.min() / min(target_prior, 1 - target_prior))

    @property
    def cllr(self) -> float:
        """The log-likelihood-ratio cost in bits (Brümmer and du Preez, 2006). The scores must be natural-log LLRs."""
        target_cost = np.logaddexp(0, -self.target_scores).mean()
        nontarget_cost = np.logaddexp(0, self.nontarget_scores).mean()
        return float((target_cost + nontarget_cost) / np.log(4))

    @property
    def min_cllr(self) -> float:
        """The Cllr after the optimal monotonic calibration, which isotonic regression gives."""
        all_scores = np.concatenate([self.target_scores, self.nontarget_scores])
        unique_scores, ranks = np.unique(all_scores, return_inverse=True)
        target_ranks, nontarget_ranks = np.split(ranks, [len(self.target_scores)])
        target_mass = np.bincount(target_ranks, minlength=len(unique_scores)) / len(target_ranks)
        nontarget_mass = np.bincount(nontarget_ranks, minlength=len(unique_scores)) / len(nontarget_ranks)
        total_mass = target_mass + nontarget_mass
        posterior = scipy.optimize.isotonic_regression(target_mass / total_mass, weights=total_mass).x
        with np.errstate(divide="ignore"):
            llrs = np.log(posterior) - np.log1p(-posterior)
        return DetectionScores(llrs[target_ranks], llrs[nontarget_ranks]).cllr

    def calibrate_on(self, calibration_scores: "DetectionScores") -> "DetectionScores":
        """Return these scores as LLRs, by the affine map that minimizes the Cllr of `calibration_scores`."""

        def compute_loss(parameters: np.ndarray) -> float:
            slope, offset = parameters
            # The L2 penalty keeps the slope finite if the calibration scores are separable.
            return float(calibration_scores._apply_affine(slope, offset).cllr + 1e-6 * slope**2)

        return self._apply_affine(*scipy.optimize.minimize(compute_loss, np.zeros(2)).x)

    def _apply_affine(self, slope: float, offset: float) -> "DetectionScores":
        return DetectionScores(
            target_scores=slope * self.target_scores.astype(float) + offset,
            nontarget_scores=slope * self.nontarget_scores.astype(float) + offset,
        )

    def _compute_det_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the miss rate and the false alarm rate at every threshold, in ascending order of threshold."""
        thresholds = np.append(np.unique(np.concatenate([self.target_scores, self.nontarget_scores])), np.inf)

        def compute_rejection_rates(scores: np.ndarray) -> np.ndarray:
            return np.searchsorted(np.sort(scores), thresholds) / len(scores)

        return compute_rejection_rates(self.target_scores), 1 - compute_rejection_rates(self.nontarget_scores)


def bootstrap_eer_interval(trials: LabeledEmbeddings, centroids: Floats) -> tuple[float, float]:
    """Return the 95% confidence interval of the EER against `centroids`, by a bootstrap over the trials' speakers."""
    speaker_rows = [np.flatnonzero(trials.speaker_indices == index) for index in np.unique(trials.speaker_indices)]

    def compute_eer(resampled_speakers: np.ndarray) -> float:
        rows = np.concatenate([speaker_rows[index] for index in resampled_speakers])
        resampled_trials = LabeledEmbeddings(trials.embeddings[rows], trials.speaker_indices[rows])
        return DetectionScores.from_embeddings(resampled_trials, centroids).eer

    return bootstrap_over_speakers(lambda draws: list(map(compute_eer, draws)), len(speaker_rows), _RESAMPLE_COUNT)
