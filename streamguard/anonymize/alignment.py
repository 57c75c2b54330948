"""Monotonic alignment of a text's tokens to the frames of real speech."""

import numpy as np
from streamguard_kernels.alignment import search_monotonic_alignment
from streamguard_kernels.jit import Floats

_INVERSE_ERROR_STD = 0.7  # Converts the prior encoder's output to units of its prediction error.


def resize_frames(features: Floats, frame_count: int) -> Floats:
    """Interpolate `features` (frames, ...) linearly to (frame_count, ...) over the same duration."""
    last_index = len(features) - 1
    positions = np.clip((np.arange(frame_count) + 0.5) * len(features) / frame_count - 0.5, 0, last_index)
    lower_indices = positions.astype(int)
    upper_indices = np.minimum(lower_indices + 1, last_index)
    fractions = (positions - lower_indices).astype(np.float32).reshape(-1, *[1] * (features.ndim - 1))
    return np.asarray(features[lower_indices] * (1 - fractions) + features[upper_indices] * fractions)


def align_tokens(frame_features: Floats, token_means: Floats, mean_durations: Floats) -> np.ndarray:
    """Find the most likely monotonic alignment under unit-variance Gaussians and geometric durations.

    Args:
        frame_features: (frames, size), in units of their error's standard deviation.
        token_means: (tokens, size), in the same units.
        mean_durations: (tokens,), in frames.

    Returns:
        The token index of each frame, (frames,). If there are more tokens than frames, some are skipped.
    """
    upsampled = resize_frames(frame_features, max(len(frame_features), len(token_means)))
    log_likelihoods = np.asarray(upsampled @ token_means.T - (token_means**2).sum(axis=1) / 2, np.float32)
    self_loop_log_probabilities = np.log(mean_durations / (mean_durations + 1), dtype=np.float32)
    token_indices = np.empty(len(upsampled), np.int64)
    search_monotonic_alignment(log_likelihoods, self_loop_log_probabilities, token_indices)
    frame_indices = np.linspace(0, len(upsampled) - 1, len(frame_features)).round().astype(int)
    return np.asarray(token_indices[frame_indices])


def align_text_prior(predicted_means: Floats, token_means: Floats, durations: Floats) -> np.ndarray:
    """Return `align_tokens` for a prior encoder's output and a `TextPrior`, both in units of the prior's std."""
    return align_tokens(predicted_means * _INVERSE_ERROR_STD, token_means * _INVERSE_ERROR_STD, np.ceil(durations))
