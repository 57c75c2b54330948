"""Chooses the scale of a trained guard's gains: a trade of quality for protection, within fixed limits."""

from bisect import bisect
from collections.abc import Callable

_SCALE_RATIO = 1.04  # One step changes PESQ by about 0.04.
_MIN_EXPONENT, _MAX_EXPONENT = -24, 12


def find_quality_scale(measure_pesq: Callable[[float], float], target_pesq: float) -> float:
    """Return the largest scale that reaches `target_pesq`, or the smallest scale. `measure_pesq` maps a scale to it."""
    return _SCALE_RATIO ** _find_quality_exponent(measure_pesq, target_pesq)


def _find_quality_exponent(measure_pesq: Callable[[float], float], target_pesq: float) -> int:
    exponents = range(_MIN_EXPONENT + 1, _MAX_EXPONENT + 1)
    return _MIN_EXPONENT + bisect(
        exponents, False, key=lambda exponent: measure_pesq(_SCALE_RATIO**exponent) < target_pesq
    )


def find_gain_scale(
    measure_pesq: Callable[[float], float], is_recognized: Callable[[float], bool], target_pesq: float, min_pesq: float
) -> float:
    """Return the largest scale that reaches `target_pesq`, or the least larger one that protects the speaker.

    The scale is never raised to a PESQ under `min_pesq`, so the speaker may still be recognized at the result.

    Args:
        measure_pesq: Maps a scale to the PESQ of the guard with that scale.
        is_recognized: Maps a scale to whether an encoder recognizes the speaker through that guard.
    """
    exponent = _find_quality_exponent(measure_pesq, target_pesq)
    while (
        exponent < _MAX_EXPONENT
        and measure_pesq(_SCALE_RATIO ** (exponent + 1)) >= min_pesq
        and is_recognized(_SCALE_RATIO**exponent)
    ):
        exponent += 1
    return _SCALE_RATIO**exponent
