"""Random nonlinear formant warps: one ratio for each of `WARP_FREQUENCIES_HZ`."""

import numpy as np

from streamguard.config.constants import MAX_WARP_SIZE, WARP_FREQUENCIES_HZ
from streamguard.config.preset import ShapingConfig
from streamguard.engine.disguise import FormantShifter

Warp = tuple[float, ...]

_SHAPING = ShapingConfig(hop_ms=4, margin_db=0)  # 8 ms late, so that a guard can follow within 25 ms.
# The first two formants carry the words, and the higher ones more of the speaker.
_FREQUENCY_WEIGHTS = np.array([0.35, 0.35, 0.6, 1, 1, 1, 1])
_MIN_SLOPE = 0.3  # Of the source frequency over the output frequency. A lower slope smears one formant over a band.


def sample_warp_shape(rng: np.random.Generator) -> np.ndarray:
    """Return log ratios with a root mean square of 1, which stay invertible up to `MAX_WARP_SIZE`.

    The mean is positive, since raised formants move encoders further and sound clearer than lowered ones. As large a
    part varies with frequency, so that no single ratio undoes the warp.
    """
    while True:
        variation = rng.standard_normal(len(WARP_FREQUENCIES_HZ))
        shape = _FREQUENCY_WEIGHTS * (1 + (variation - variation.mean()) / variation.std())
        shape /= np.sqrt(np.mean(np.square(shape)))
        source_hz = np.divide(WARP_FREQUENCIES_HZ, scale_warp(shape, MAX_WARP_SIZE))
        if (np.diff(source_hz) > _MIN_SLOPE * np.diff(WARP_FREQUENCIES_HZ)).all():
            return np.asarray(shape)


def scale_warp(shape: np.ndarray, size: float) -> Warp:
    """Return the ratios whose logarithms are `shape` with a root mean square of `size`."""
    return tuple(np.exp(size * shape).tolist())


def create_warp_shifter(warp: Warp) -> FormantShifter:
    """Return the processor that applies `warp`, not yet prepared."""
    return FormantShifter(_SHAPING, warp)
