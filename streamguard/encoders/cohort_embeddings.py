"""Embeddings of real speakers, shipped for some encoders. bench/speaker_bank.py makes them."""

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.preset import WEIGHTS_DIRECTORY

BANK = WEIGHTS_DIRECTORY / "cohort-embeddings.npz"


def bank_of(weights: str) -> Floats | None:
    """(speakers, size), for the encoder with these weights."""
    with np.load(BANK) as bank:
        return np.asarray(bank[weights], np.float32) if weights in bank else None
