"""The linear combinations of channels from which an attacker could take a voice."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import scipy.fft
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import compute_waveform_correlation

_MAX_DISTINCT_CORRELATION = 0.98
_MIN_POWER_RATIO = 1e-11  # of the channels' power: under it, a mix is rounding error
_MIN_PAIR_CORRELATION = 0.2  # The difference of channels that share no source isolates nothing.
_FRAME_LENGTH, _BAND_COUNT, _TREND_FRAME_COUNT = 512, 16, 15
_MAX_RESIDUAL_RATIO, _MAX_RESIDUAL_COHERENCE = 10 ** (-12 / 20), 0.15
_RESIDUAL_ENVELOPE_CORRELATION, _SAME_VOICE_ENVELOPE_CORRELATION = 0.5, 0.7
_MIN_FLATNESS_GAIN_DB = 0.5
_ANGLE_BIN_COUNT, _SOURCE_RADIUS = 180, np.radians(2)
_MAX_SOURCE_COUNT, _MIN_SOURCE_FRACTION = 2, 0.15


def find_channel_mixes(audio: Floats) -> Floats:
    """Return the weights (mixes, channels) of the distinct mixes of `audio` (samples, channels).

    The candidates are the downmix, each channel, and for pairs of channels the difference and the mixes that cancel
    a panned source. The downmix is always first.
    """
    channel_count = audio.shape[1]
    mixes = [np.full(channel_count, 1 / channel_count)]
    if channel_count == 1:
        return np.array(mixes, np.float32)
    covariance = audio.T.astype(np.float64) @ audio
    for candidate in _generate_candidates(audio, covariance):
        is_silent = candidate @ covariance @ candidate <= _MIN_POWER_RATIO * np.trace(covariance)
        if not is_silent and all(
            _compute_correlation(covariance, candidate, mix) <= _MAX_DISTINCT_CORRELATION for mix in mixes
        ):
            mixes.append(candidate)
    return np.array(mixes, np.float32)


def is_difference_mix(mix: Floats) -> bool:
    """Return whether `mix` (channels,) cancels a source, and so is neither the downmix nor a channel."""
    return bool(np.count_nonzero(mix) == 2 and np.ptp(mix))


def is_scaled_copy(frames: Floats, other_frames: Floats) -> bool:
    return abs(compute_waveform_correlation(frames.ravel(), other_frames.ravel())) > _MAX_DISTINCT_CORRELATION


def isolates_voice(frames: Floats, other_frames: Floats) -> bool:
    """Return whether one mix's `frames` (frames, 512) reveal more than `other_frames`, which hold a voice.

    They do if they hold another voice, or that voice with less background. They do not if they hold only its codec
    noise, which is weak and incoherent with the voice but follows its envelope.
    """
    spectra = scipy.fft.rfft(np.stack([frames, other_frames]) * np.hanning(_FRAME_LENGTH))[..., 1:]
    powers, band_shape = np.square(np.abs(spectra)) + 1e-30, (len(frames), _BAND_COUNT, -1)
    band_powers = powers.reshape(2, *band_shape).sum(axis=3)
    envelopes = np.log(band_powers + 0.01 * band_powers.mean(axis=1, keepdims=True))
    envelopes -= scipy.ndimage.uniform_filter1d(envelopes, _TREND_FRAME_COUNT, axis=1)  # Two voices may share a trend.
    envelope_correlation = compute_waveform_correlation(*envelopes)

    cross_powers = (spectra[0] * spectra[1].conj()).reshape(band_shape).sum(axis=(0, 2))
    coherence = (np.square(np.abs(cross_powers)) / band_powers.sum(axis=1).prod(axis=0)).mean()
    is_residual = frames.std() < _MAX_RESIDUAL_RATIO * other_frames.std() and coherence < _MAX_RESIDUAL_COHERENCE
    if envelope_correlation < (_RESIDUAL_ENVELOPE_CORRELATION if is_residual else _SAME_VOICE_ENVELOPE_CORRELATION):
        return True
    flatness_db, other_flatness_db = _compute_flatness_db(powers)
    return bool(not is_residual and flatness_db < other_flatness_db - _MIN_FLATNESS_GAIN_DB)


def _compute_flatness_db(powers: np.ndarray) -> np.ndarray:
    """Return the flatness over time of `powers` (2, frames, bins). A background fills quiet cells and raises it."""
    mean_powers = powers.mean(axis=1)
    bin_weights = np.sqrt(mean_powers / mean_powers.sum(axis=1, keepdims=True)).sum(axis=0)
    bin_flatness_db = 10 * np.log10(powers / mean_powers[:, None] + 1e-3).mean(axis=1)
    return np.asarray(np.average(bin_flatness_db, axis=1, weights=bin_weights))


def _compute_correlation(covariance: np.ndarray, first_mix: np.ndarray, second_mix: np.ndarray) -> float:
    """Return the absolute correlation of two mixes (channels,), or 0 if either is silent."""
    powers = (first_mix @ covariance @ first_mix) * (second_mix @ covariance @ second_mix)
    return float(abs(first_mix @ covariance @ second_mix) / np.sqrt(powers)) if powers > 0 else 0.0


def _generate_candidates(audio: Floats, covariance: np.ndarray) -> Iterator[np.ndarray]:
    channels = np.eye(audio.shape[1])
    yield from channels
    correlations = {
        (first, second): _compute_correlation(covariance, channels[first], channels[second])
        for first, second in combinations(range(len(channels)), 2)
    }
    for first, second in sorted(correlations, key=correlations.__getitem__, reverse=True)[: len(channels)]:
        if correlations[first, second] > _MIN_PAIR_CORRELATION:
            yield (channels[first] - channels[second]) / 2
        for angle in _find_source_angles(audio[:, [first, second]]):
            yield np.sin(angle) * channels[first] - np.cos(angle) * channels[second]


def _find_source_angles(pair: Floats) -> Iterator[float]:
    """Yield the panning angles in radians at which the time-frequency cells of `pair` (samples, 2) concentrate."""
    frames = pair[: len(pair) - len(pair) % _FRAME_LENGTH].T.reshape(2, -1, _FRAME_LENGTH)
    left, right = scipy.fft.rfft(frames * np.hanning(_FRAME_LENGTH).astype(np.float32)).reshape(2, -1)
    left_power, right_power = np.square(np.abs(left)), np.square(np.abs(right))
    angles = np.arctan2(2 * (left * right.conj()).real, left_power - right_power) / 2
    magnitudes = np.sqrt(left_power + right_power)
    min_magnitude = _MIN_SOURCE_FRACTION * magnitudes.sum()
    for _ in range(_MAX_SOURCE_COUNT):
        histogram, edges = np.histogram(angles, _ANGLE_BIN_COUNT, (-np.pi / 2, np.pi / 2), weights=magnitudes)
        center = edges[histogram.argmax() : histogram.argmax() + 2].mean()
        is_source = np.abs(angles - center) < _SOURCE_RADIUS
        if magnitudes[is_source].sum() <= min_magnitude:
            return
        # The weighted median is exact where most cells hold this source alone.
        weights = np.square(magnitudes[is_source], dtype=np.float64)
        yield float(np.quantile(angles[is_source], 0.5, weights=weights, method="inverted_cdf"))
        magnitudes = np.where(np.abs(angles - center) < 3 * _SOURCE_RADIUS, 0, magnitudes)
