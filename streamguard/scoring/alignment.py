"""Finds the chunks of a recording in its original, although it was trimmed, edited or re-encoded."""

from collections.abc import Iterator

import numpy as np
import scipy.fft
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import compute_waveform_correlation, pad_or_trim
from streamguard.audio.track import Track
from streamguard.config.constants import ENCODER_SAMPLE_RATE

_MIN_CORRELATION = 0.8  # Two takes of the same words stay far below.
_MIN_WINDOW_CORRELATION, _PAUSE_RATIO = 0.3, 10 ** (-20 / 20)
_ENVELOPE_HOP_LENGTH, _TREND_HOP_COUNT = 256, 31
_MIN_ENVELOPE_CORRELATION = 0.4
_SEARCH_RADIUS = 8 * _ENVELOPE_HOP_LENGTH


def align_original(recording: Floats, candidate: Floats) -> tuple[int, Floats] | None:
    """Return the sample offset of `recording` in `candidate` and the matching audio, or None unless all of it is there.

    Both are (samples, channels). The result has the shape, the level and the polarity of `recording`.
    """
    if candidate.shape[1] != recording.shape[1]:
        candidate = candidate.mean(axis=1, keepdims=True).repeat(recording.shape[1], axis=1)
    # The first difference keeps DC and hum from deciding the offset.
    slopes, candidate_slopes = (np.diff(audio, axis=0, prepend=audio[:1]) for audio in (recording, candidate))
    offset = int(np.abs(_cross_correlate(candidate_slopes, slopes)).argmax()) + 1 - len(recording)
    original = pad_or_trim(np.pad(candidate[max(offset, 0) :], ((max(-offset, 0), 0), (0, 0))), len(recording))
    correlation = compute_waveform_correlation(original, recording)
    if abs(correlation) <= _MIN_CORRELATION:
        return None
    original *= np.float32(np.sign(correlation) * recording.std() / original.std())
    return None if _has_foreign_audio(recording, original) else (offset, original)


def _has_foreign_audio(recording: Floats, original: Floats) -> bool:
    """Return whether half a second of `recording` does not come from the aligned `original`."""
    window_count = max(2 * len(recording) // ENCODER_SAMPLE_RATE, 1)
    windows = np.array_split(np.stack([recording, original]), window_count, axis=1)
    levels, original_levels = np.array([window.std(axis=1).max(axis=1) for window in windows]).T
    # A codec replaces the noise in pauses, so a quiet window counts only if it has become much louder.
    is_audible = (levels > _PAUSE_RATIO * levels.max()) | (levels > 4 * original_levels + 1e-3 * levels.max())
    return any(compute_waveform_correlation(*windows[i]) < _MIN_WINDOW_CORRELATION for i in np.flatnonzero(is_audible))


class OriginalFinder:
    """Searches one 16 kHz track by its envelope, and decodes only the audio around a match."""

    def __init__(self, track: Track) -> None:
        self._track = track
        self._envelope = _compute_envelope(track.read_blocks())
        self._last_shift: int | None = None
        self._blocks: Iterator[Floats] | None = None
        self._buffer, self._buffer_start = np.zeros((0, track.channel_count), np.float32), 0

    def find_original(self, audio: Floats, start: int) -> Floats | None:
        """Return the original of `audio` (samples, channels), which begins at sample `start` of its recording."""
        for position in self._generate_positions(audio, start):
            first = max(position - _SEARCH_RADIUS, 0)
            candidate = self._read_samples(first, position + len(audio) + _SEARCH_RADIUS)
            if len(candidate) and (match := align_original(audio, candidate)):
                self._last_shift = first + match[0] - start
                return match[1]
        return None

    def close(self) -> None:
        """Release the decoder and the buffer. A later search decodes from the start."""
        self._blocks, self._buffer = None, self._buffer[:0].copy()

    def _generate_positions(self, audio: Floats, start: int) -> Iterator[int]:
        if self._last_shift is not None:
            yield start + self._last_shift
        envelope = _compute_envelope(iter([audio]))
        if not (envelope.any() and self._envelope.any()):
            return
        products = _cross_correlate(self._envelope[:, None], envelope[:, None])
        if products.max() > _MIN_ENVELOPE_CORRELATION * (envelope @ envelope):
            # The earliest of equal matches, so that repeated material is decoded forwards.
            yield (int(np.argmax(products >= 0.98 * products.max())) + 1 - len(envelope)) * _ENVELOPE_HOP_LENGTH

    def _read_samples(self, start: int, stop: int) -> Floats:
        if self._blocks is None or start < self._buffer_start:
            self._blocks, self._buffer, self._buffer_start = self._track.read_blocks(), self._buffer[:0], 0
        blocks, end = [self._buffer], self._buffer_start + len(self._buffer)
        while end < stop and (block := next(self._blocks, None)) is not None:
            if end <= start:
                blocks, self._buffer_start = [], end
            blocks.append(block)
            end += len(block)
        skipped = min(start, end) - self._buffer_start
        self._buffer, self._buffer_start = np.concatenate(blocks)[skipped:], self._buffer_start + skipped
        return self._buffer[: max(stop - start, 0)]


def _compute_envelope(blocks: Iterator[Floats]) -> Floats:
    """Return the detrended log power of the first difference, for each 16 ms. It does not depend on level."""
    powers, remainder = [], np.zeros(0, np.float32)
    for block in blocks:
        slopes = np.concatenate([remainder, np.square(np.diff(block, axis=0, prepend=block[:1])).sum(axis=1)])
        whole, remainder = np.split(slopes, [len(slopes) - len(slopes) % _ENVELOPE_HOP_LENGTH])
        powers.append(whole.reshape(-1, _ENVELOPE_HOP_LENGTH).mean(axis=1))
    power = np.concatenate(powers)
    if not power.any():
        return power
    floors = 1e-3 * scipy.ndimage.maximum_filter1d(power, ENCODER_SAMPLE_RATE // _ENVELOPE_HOP_LENGTH)
    log_power = np.log(power + floors + 1e-30)
    return np.asarray(np.clip(log_power - scipy.ndimage.uniform_filter1d(log_power, _TREND_HOP_COUNT), -4, 4))


def _cross_correlate(signal: Floats, probe: Floats) -> Floats:
    """Return the products summed over channels. Index `len(probe) - 1` is the offset 0."""
    length = len(signal) + len(probe) - 1
    fft_length = scipy.fft.next_fast_len(length, real=True)
    spectra = scipy.fft.rfft(signal.T, fft_length) * scipy.fft.rfft(probe[::-1].T, fft_length)
    return np.asarray(scipy.fft.irfft(spectra.sum(axis=0), fft_length)[:length])
