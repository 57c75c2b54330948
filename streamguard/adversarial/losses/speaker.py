"""The speaker verification loss, which the chunk optimizer and the guard trainer share."""

import torch
from torch import Tensor, nn

from streamguard.encoders.config import Calibration
from streamguard.encoders.encoder import Encoder
from streamguard.errors import EncoderError
from streamguard.runtime.torch_device import autocast_bf16

_HINGE_TEMPERATURE = 0.4  # In normalized scores, where the non-target mean is 0 and the decision threshold is 1.


def compute_speaker_loss(
    embeddings: Tensor,
    anchor_embeddings: Tensor,
    speaker_centroids: Tensor,
    same_speaker: Tensor,
    calibration: Calibration,
    target_score: float,
    subspace_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute a softplus hinge on the normalized cosine scores of each window and of its speaker's pooled windows.

    The pooled term is needed because windows that are each far from their anchor can still average to the centroid.

    Args:
        embeddings: (windows, size), of the perturbed speech.
        anchor_embeddings: (windows, size), the unit vector against which each window is scored.
        speaker_centroids: (windows, size), the unit vector against which each window's pool is scored.
        same_speaker: (windows, windows), 1 where two windows are pooled and 0 elsewhere.
        calibration: Normalizes the cosines.
        target_score: The normalized score at the hinge.
        subspace_offsets: (2, windows, size), added to the anchors and the centroids in the backward pass only.

    Returns:
        The scalar loss, and each window's adaptive weight in [0, 1], which falls as its pool passes `target_score`.
    """
    window_embeddings = nn.functional.normalize(embeddings, dim=1)
    pools = same_speaker @ window_embeddings
    return compute_hinge_loss(
        window_embeddings, pools, anchor_embeddings, speaker_centroids, calibration, target_score, subspace_offsets
    )


def compute_hinge_loss(
    window_embeddings: Tensor,
    pools: Tensor,
    anchor_embeddings: Tensor,
    speaker_centroids: Tensor,
    calibration: Calibration,
    target_score: float,
    subspace_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `compute_speaker_loss` for unit `window_embeddings` and the sum of each one's pool (windows, size)."""
    pooled_embeddings = nn.functional.normalize(pools, dim=1)
    cosines = torch.stack([window_embeddings * anchor_embeddings, pooled_embeddings * speaker_centroids]).sum(dim=2)
    if subspace_offsets is not None:
        offset_scores = (torch.stack([window_embeddings, pooled_embeddings]) * subspace_offsets).sum(dim=2)
        cosines = cosines + offset_scores - offset_scores.detach()
    score_margins = (calibration.normalize_score(cosines) - target_score) / _HINGE_TEMPERATURE
    loss = nn.functional.softplus(score_margins).mean()
    return loss, score_margins[1].detach().sigmoid()


def embed_with_grad(encoder: Encoder, windows: Tensor) -> Tensor:
    """Return differentiable float32 embeddings (windows, size) of `windows` (windows, samples) at 16 kHz.

    Raises:
        EncoderError: If the encoder's output has no gradient.
    """
    with autocast_bf16(windows.device):
        embeddings: Tensor = encoder.module(windows)
    if not embeddings.requires_grad:
        raise EncoderError(f"{encoder.name} has no gradient with respect to its input")
    return embeddings.float()
