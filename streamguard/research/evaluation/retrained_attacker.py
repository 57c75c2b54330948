"""The VoicePrivacy challenges' semi-informed attacker, who trains on anonymized speech. Ours trains only a backend."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
from streamguard_kernels.jit import Floats

from streamguard.encoders.encoder import l2_normalize
from streamguard.research.evaluation.verification import LabeledEmbeddings


def train_lda_backend(training_set: LabeledEmbeddings) -> Callable[[LabeledEmbeddings], LabeledEmbeddings]:
    """Fit linear discriminant analysis with Ledoit-Wolf shrinkage to `training_set`.

    Returns:
        A function that centers embeddings, emphasizes the directions in which speakers differ, and L2-normalizes them.
    """
    from sklearn.covariance import ledoit_wolf

    embeddings, speaker_indices = training_set.embeddings, training_set.speaker_indices
    membership = np.unique(speaker_indices)[:, None] == speaker_indices
    global_mean: Floats = embeddings.mean(axis=0)
    speaker_means = membership @ embeddings / membership.sum(axis=1, keepdims=True)
    within_covariance = ledoit_wolf(embeddings - speaker_means[speaker_indices])[0]
    total_covariance = ledoit_wolf(embeddings)[0]
    variance_ratios, directions = scipy.linalg.eigh(total_covariance, within_covariance)
    between_speaker_fractions = np.maximum(1 - 1 / variance_ratios, 0.01)
    projection = directions * np.sqrt(between_speaker_fractions)

    def project_embeddings(clips: LabeledEmbeddings) -> LabeledEmbeddings:
        return LabeledEmbeddings(l2_normalize((clips.embeddings - global_mean) @ projection), clips.speaker_indices)

    return project_embeddings
