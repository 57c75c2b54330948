"""Synthetic test signals."""

import numpy as np


def make_noise(sample_count, channels=1, seed=0):
    """Return float32 white Gaussian noise of shape (sample_count, channels) with an RMS of 0.1."""
    return np.random.default_rng(seed).standard_normal((sample_count, channels), np.float32) * 0.1
