"""Biases the speaker loss's gradient towards the principal directions of between-speaker variation.

The smallest perturbation that lowers a cosine moves the embedding out of the subspace of real speakers. A voice
conversion decoder, trained only on real speakers, ignores that component and recovers the speaker from the rest.
"""

from functools import cache

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.encoders.cohort_embeddings import load_cohort_embeddings

_SUBSPACE_RANK = 24
_MEAN_SUBTRACTION_WEIGHT = 0.6  # At 1, the uncentered cosine falls too little.


@cache
def _fit_speaker_subspace(weights_digest: str) -> tuple[Floats, Floats] | None:
    """Return the mean (size,) and principal components (rank, size) of an encoder's cohort, if it has one."""
    cohort_embeddings = load_cohort_embeddings(weights_digest)
    if cohort_embeddings is None:
        return None
    mean = cohort_embeddings.mean(axis=0)
    _, _, components = np.linalg.svd(cohort_embeddings - mean, full_matrices=False)
    return mean, components[:_SUBSPACE_RANK]


def compute_subspace_offsets(weights_digest: str, embeddings: Floats) -> Floats:
    """Return the offset to add to each of the unit `embeddings` (..., size) when the loss moves away from it.

    The offsets are zero if no cohort embeddings are shipped for the encoder with `weights_digest`.
    """
    subspace = _fit_speaker_subspace(weights_digest)
    if subspace is None:
        return np.zeros_like(embeddings)
    mean, components = subspace
    projections = (embeddings - mean) @ components.T @ components
    return np.asarray(projections - _MEAN_SUBTRACTION_WEIGHT * mean, np.float32)
