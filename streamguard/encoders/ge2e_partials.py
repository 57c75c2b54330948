"""Sizes of GE2E's 1.6 s partial utterances. Separate from the model, so that scoring does not import torch."""

PARTIAL_HOP_LENGTH = 160
PARTIAL_FRAMES, PARTIAL_STEP_FRAMES = 160, 77
PARTIAL_LENGTH = PARTIAL_FRAMES * PARTIAL_HOP_LENGTH
PARTIAL_STEP_LENGTH = PARTIAL_STEP_FRAMES * PARTIAL_HOP_LENGTH
MAX_PADDING = PARTIAL_LENGTH // 4  # A last partial with more padding than this is dropped.


def compute_padded_length(sample_count: int) -> int:
    """Return the greatest length with as many partials as `sample_count`. Padding to it has no effect."""
    min_length = PARTIAL_LENGTH - MAX_PADDING
    partial_count = max(sample_count - min_length, 0) // PARTIAL_STEP_LENGTH + 1
    return min_length + partial_count * PARTIAL_STEP_LENGTH - 1
