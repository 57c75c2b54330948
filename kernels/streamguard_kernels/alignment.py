"""Forced alignment of tokens to frames."""

import numpy as np

from streamguard_kernels.jit import Floats, Ints, kernel


@kernel
def search_monotonic_alignment(scores: Floats, self_loop_scores: Floats, out: Ints) -> None:
    """Find the most likely alignment that visits every token in order, for at least one frame each, as in VITS.

    Args:
        scores: (frames, tokens), log likelihoods, with at least as many frames as tokens. Overwritten.
        self_loop_scores: (tokens,), the log probability that each token continues for another frame.
        out: (frames,), receives each frame's token index.
    """
    frame_count, token_count = scores.shape
    scores[0, 1:] = -np.inf
    for t in range(1, frame_count):
        scores[t, 0] += scores[t - 1, 0] + self_loop_scores[0]
        for n in range(1, token_count):
            scores[t, n] += max(scores[t - 1, n] + self_loop_scores[n], scores[t - 1, n - 1])
    n = token_count - 1
    for t in range(frame_count - 1, 0, -1):
        out[t] = n
        if n and scores[t - 1, n - 1] > scores[t - 1, n] + self_loop_scores[n]:
            n -= 1
    out[0] = 0
