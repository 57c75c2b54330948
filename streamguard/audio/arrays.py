"""Validation, conversion and resampling of sample arrays."""

import numpy as np
import soxr
from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.engine.processor import MAX_CHANNEL_COUNT, MAX_SAMPLE_MAGNITUDE, validate_format
from streamguard.errors import AudioError


def validate_samples(audio: np.ndarray) -> None:
    """Raise `AudioError` if a sample of `audio` is not finite or its magnitude exceeds `MAX_SAMPLE_MAGNITUDE`."""
    peak = np.maximum(audio.max(initial=0), -audio.min(initial=0))  # Propagates NaN, and needs no copy of `audio`.
    if not np.isfinite(peak):
        raise AudioError("the audio contains NaN or infinite samples")
    if peak > MAX_SAMPLE_MAGNITUDE:
        raise AudioError(f"the peak sample magnitude is {peak:.0f}, but full scale is 1")


def validate_array(samples: ArrayLike, sample_rate: int) -> np.ndarray:
    """Validate a caller's array and return a view (samples, channels) of it, for `convert_to_float32`.

    Args:
        samples: floats with full scale 1, int16 or int32, of shape (samples,) or (samples, channels).
        sample_rate: in Hz. It is only validated.

    Raises:
        AudioError: if the dtype, shape, sample rate or sample values are not supported.
    """
    array = np.asarray(samples)
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise AudioError(f"audio must be floats in ±1, int16 or int32, got dtype {array.dtype}")
    if array.ndim not in (1, 2) or array.shape[1:] > (MAX_CHANNEL_COUNT,):
        raise AudioError(
            f"audio must have the shape (samples,) or (samples, channels) with at most {MAX_CHANNEL_COUNT} channels, "
            f"got {array.shape}. If the shape is (channels, samples), transpose the array"
        )
    audio = array[:, None] if array.ndim == 1 else array
    if not float(sample_rate).is_integer():
        raise AudioError(f"sample_rate must be an integer number of Hz, got {sample_rate}")
    validate_format(sample_rate, audio.shape[1])
    if audio.dtype.kind == "f":
        validate_samples(audio)
    return audio


def convert_to_float32(samples: np.ndarray) -> Floats:
    """Return floats, int16 or int32 `samples` as float32 with full scale 1. A float32 array is not copied."""
    if samples.dtype.kind == "f":
        return np.asarray(samples, np.float32)
    return np.asarray(np.divide(samples, -float(np.iinfo(samples.dtype).min), dtype=np.float32))


def convert_to_audio(samples: ArrayLike, sample_rate: int) -> Floats:
    """Return the result of `validate_array` as contiguous float32. This may copy all of `samples`."""
    return np.ascontiguousarray(convert_to_float32(validate_array(samples, sample_rate)))


def resample(audio: Floats, sample_rate: float, target_sample_rate: float) -> Floats:
    """Resample `audio` (samples,) or (samples, channels). If the rates are equal, return `audio` itself."""
    if sample_rate == target_sample_rate:
        return audio
    return np.asarray(soxr.resample(audio, sample_rate, target_sample_rate))


def pad_or_trim(audio: Floats, sample_count: int) -> Floats:
    """Return a copy of `audio` (samples, ...) with its end trimmed or zero-padded to `sample_count`."""
    padding = [(0, max(sample_count - len(audio), 0))] + [(0, 0)] * (audio.ndim - 1)
    return np.pad(audio[:sample_count], padding)


def quantize_samples(audio: Floats, bit_depth: int) -> np.ndarray:
    """Return `audio` quantized to `bit_depth` bits, left-justified in int32.

    Samples are rounded without dither, so silence and unmodified samples are reproduced exactly.
    """
    full_scale = 2.0 ** (bit_depth - 1)
    rounded = np.round(audio.astype(np.float64) * full_scale)
    return np.clip(rounded, -full_scale, full_scale - 1).astype(np.int32) << (32 - bit_depth)


def compute_waveform_correlation(first: Floats, second: Floats) -> float:
    """Return the signed correlation of two arrays of one shape, or 0 if either is constant."""
    first_values, second_values = (audio.astype(np.float64) - audio.mean(axis=0) for audio in (first, second))
    norms = np.linalg.norm(first_values) * np.linalg.norm(second_values)
    return float(np.vdot(first_values, second_values) / norms) if norms else 0.0
