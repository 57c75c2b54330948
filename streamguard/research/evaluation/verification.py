"""Speaker verification decisions from embeddings, and their confidence intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.encoders.calibration import FALSE_ACCEPTANCE_RATE
from streamguard.encoders.encoder import l2_normalize

_RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class LabeledEmbeddings:
    embeddings: Floats  # (clips, size), or (clips, candidates, size) for a search; unit norm
    speaker_indices: np.ndarray  # (clips,), consecutive from 0

    def compute_cosines(self, centroids: Floats) -> Floats:
        """Return (clips, speakers). A search scores its best candidate for each of `centroids` (speakers, size)."""
        cosines = self.embeddings @ centroids.T
        return cosines.max(axis=1) if cosines.ndim == 3 else cosines

    def pool_by_speaker(self) -> "LabeledEmbeddings":
        """Return one unit-norm centroid per speaker, in order of speaker index."""
        unique_indices = np.unique(self.speaker_indices)
        membership = unique_indices[:, None] == self.speaker_indices
        return LabeledEmbeddings(l2_normalize(membership @ self.embeddings), unique_indices)


@dataclass(frozen=True)
class TrialResults:
    """One encoder's scores and decisions. Each array has one entry per trial."""

    threshold: float
    speaker_indices: np.ndarray
    cosines: Floats  # to the centroid of the trial's speaker
    identified: np.ndarray  # whether that centroid is the nearest

    @classmethod
    def from_embeddings(cls, trials: LabeledEmbeddings, centroids: Floats, threshold: float) -> "TrialResults":
        """Score `trials` against `centroids` (speakers, size), with the cosine `threshold` for acceptance."""
        cosines = trials.compute_cosines(centroids)
        target_cosines = cosines[np.arange(len(cosines)), trials.speaker_indices]
        identified = cosines.argmax(axis=1) == trials.speaker_indices
        return cls(threshold, trials.speaker_indices, target_cosines, identified)

    @property
    def accepted(self) -> np.ndarray:
        """A mask of the trials whose cosine is at least `threshold`."""
        return np.asarray(self.cosines >= self.threshold)


def compute_decision_threshold(clean_trials: LabeledEmbeddings, centroids: Floats) -> float:
    """Return the cosine at which the false acceptance rate of `clean_trials` against `centroids` is 1%."""
    is_nontarget = clean_trials.speaker_indices[:, None] != np.arange(len(centroids))
    nontarget_cosines = clean_trials.compute_cosines(centroids)[is_nontarget]
    return float(np.quantile(nontarget_cosines, 1 - FALSE_ACCEPTANCE_RATE))


def bootstrap_over_speakers(
    compute_statistics: Callable[[np.ndarray], np.ndarray | Sequence[float]], speaker_count: int, resample_count: int
) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of a statistic. The seed is fixed.

    Args:
        compute_statistics: Maps speaker indices (resample_count, speaker_count), drawn with replacement, to the
            statistic of each row.
        speaker_count: The number of speakers.
        resample_count: The number of bootstrap resamples.
    """
    draws = np.random.default_rng(0).integers(speaker_count, size=(resample_count, speaker_count))
    low, high = np.quantile(compute_statistics(draws), [0.025, 0.975])
    return float(low), float(high)


def bootstrap_interval(mask: np.ndarray, speaker_indices: np.ndarray) -> tuple[float, float]:
    """Return the 95% confidence interval of `mask.mean()`, by a bootstrap over speakers. Both arrays are (trials,)."""
    consecutive_indices = np.unique(speaker_indices, return_inverse=True)[1]
    positive_counts = np.bincount(consecutive_indices, mask)
    trial_counts = np.bincount(consecutive_indices)

    def compute_rates(draws: np.ndarray) -> np.ndarray:
        return np.asarray(positive_counts[draws].sum(axis=1) / trial_counts[draws].sum(axis=1))

    return bootstrap_over_speakers(compute_rates, len(trial_counts), _RESAMPLE_COUNT)
