"""Training targets of the prior encoder: the token of the text prior that each frame of a real clip belongs to."""

import numpy as np
import scipy.linalg
import torch

from bench.recipes.anonymizers.dataset import PHONETIC_LAYER
from streamguard.anonymize.alignment import align_text_prior, align_tokens, resize_frames
from streamguard.anonymize.piper_vits import VITS_HOP_LENGTH, VITS_SAMPLE_RATE
from streamguard.anonymize.prior import PriorEncoder
from streamguard.config.system import load_system
from streamguard.runtime.torch_device import autocast_bf16

FRAME_RATE_HZ = 100  # twice that of the content model
CCA_COMPONENT_COUNT, DISTANCE_SCALE = 48, 0.6
REFINEMENT_CLIP_COUNTS = (60, 120, 200)  # real clips in each round of refitting the aligner


def count_target_frames(example):
    return 2 * len(example["logits"])


def extract_phonetic_features(example):
    """Return (frames at `FRAME_RATE_HZ`, feature_size)."""
    return resize_frames(example[f"layer {PHONETIC_LAYER}"].float().numpy(), count_target_frames(example))


def compute_whitening_matrix(rows):
    """Return the regularized PCA whitening of centered `rows` (count, size)."""
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    return axes / np.sqrt(variances + 0.01 * np.median(variances) + 1e-3 * variances.mean())


class CcaAligner:
    """Aligns phonetic features with prior means along their canonical directions, where the two correlate most."""

    def __init__(self, aligned_pairs):
        """`aligned_pairs` holds (phonetic features, prior means) for each clip, both with one row per frame."""
        features, means = (np.concatenate(arrays)[::2] for arrays in zip(*aligned_pairs, strict=True))
        self._feature_center, self._mean_center = features.mean(axis=0), means.mean(axis=0)
        features, means = features - self._feature_center, means - self._mean_center
        feature_whitening, mean_whitening = compute_whitening_matrix(features), compute_whitening_matrix(means)
        cross_covariance = features.T @ means / len(means)
        left, correlations, right = scipy.linalg.svd(feature_whitening.T @ cross_covariance @ mean_whitening)
        correlations = correlations[:CCA_COMPONENT_COUNT]
        scale = DISTANCE_SCALE / np.sqrt(1 - correlations**2)
        self._feature_projection = feature_whitening @ left[:, :CCA_COMPONENT_COUNT] * scale
        self._mean_projection = mean_whitening @ right[:CCA_COMPONENT_COUNT].T * correlations * scale
        print(f"mean canonical correlation {correlations.mean():.3f}", flush=True)

    def align_clip(self, clip):
        """Return the token index of each frame of a real clip."""
        features = extract_phonetic_features(clip) - self._feature_center
        means = clip["means"].float().numpy() - self._mean_center
        durations = np.ceil(clip["durations"].numpy()) * FRAME_RATE_HZ * VITS_HOP_LENGTH / VITS_SAMPLE_RATE
        return align_tokens(features @ self._feature_projection, means @ self._mean_projection, durations)


def align_with_cca(clips, syntheses):
    """Return the token indices of each clip.

    The first aligner is fitted on `syntheses`, whose alignment is known. Each later one adds the real clips as the
    previous one aligns them.
    """
    synthetic_pairs = [
        (extract_phonetic_features(example), resize_frames(example["means"].numpy(), count_target_frames(example)))
        for example in syntheses
    ]
    aligner = CcaAligner(synthetic_pairs)
    for clip_count in REFINEMENT_CLIP_COUNTS:
        real_pairs = [
            (extract_phonetic_features(clip), clip["means"].float().numpy()[aligner.align_clip(clip)])
            for clip in clips[:clip_count]
        ]
        aligner = CcaAligner(synthetic_pairs + real_pairs)
    return [torch.from_numpy(aligner.align_clip(clip)) for clip in clips]


def align_with_prior_encoder(clips, contents, prior_stds):
    """Return the token indices of each clip, from the prior encoder of the system `features`.

    That encoder aligns more accurately than the `CcaAligner` that produced its own targets.
    """
    system = load_system("features")
    encoder = PriorEncoder.from_weights(system.bottleneck, system.weights_path)
    alignments = []
    for clip, content in zip(clips, contents, strict=True):
        with torch.no_grad(), autocast_bf16(torch.device("cpu")):
            predicted_means = encoder(encoder.apply_bottleneck(content)[None])[0].float().numpy()
        token_means = (clip["means"] / prior_stds).float().numpy()
        alignments.append(align_text_prior(predicted_means, token_means, clip["durations"].numpy()))
    return alignments
