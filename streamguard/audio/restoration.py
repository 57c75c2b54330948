"""The cheap restorations that an attacker applies first: DC removal, tone removal, a high-pass and normalization.

Voice is detected, optimized and scored in the restored signal. The interference is added back after shaping, so a
filter that removes it leaves the shaped voice. A chunk at a normal level with at most weak interference is
not modified.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.tones import find_tones, remove_tones
from streamguard.config.constants import ENCODER_SAMPLE_RATE

_NEGLIGIBLE_DB, _WEAK_DB, _DOMINANT_DB = -18, -7, 6  # the level of the interference over the rest
_MIN_DC_RATIO = 10 ** (-25 / 20)  # of the AC RMS
_NORMAL_PEAK_RANGE, _NORMALIZED_PEAK = (1 / 32, 2), 0.25
_MIN_RESIDUAL_RATIO = 1e-5  # A residual this far under the interference is rounding error, and is not amplified.

_RUMBLE_FRAME_LENGTH, _RUMBLE_HOP_LENGTH = 1024, 512
_CUTOFFS_HZ = np.array([0, 50, 80, 125, 200, 300])
# For the band under each cutoff: the ratio of its noise floor to the power above 300 Hz that counts as rumble.
_MIN_RUMBLE_RATIOS = np.array([0.01, 0.03, 0.1, 0.1, 0.1])
_RUMBLE_WINDOW_FRAMES, _VOICE_WINDOW_FRAMES, _CROSSFADE_FRAMES = 63, 125, 5  # 2 s, 4 s, 0.16 s
_HIGHPASS_ORDER, _HIGHPASS_PADDING_S, _EDGE_FADE_S = 16, 0.4, 0.08


@dataclass(frozen=True)
class InterferenceFilter:
    """The linear filter estimated for one chunk. It applies to that chunk at any sample rate."""

    duration_s: float
    removes_dc: bool
    tones_hz: np.ndarray
    cutoffs_hz: np.ndarray  # of the high-pass over time; 0 is off

    def apply(self, audio: Floats) -> Floats:
        sample_rate = len(audio) / self.duration_s
        audio = _remove_dc(audio) if self.removes_dc else audio
        return _apply_highpass(remove_tones(audio, sample_rate, self.tones_hz), sample_rate, self.cutoffs_hz)


@dataclass(frozen=True)
class Restoration:
    """The restoration of one chunk. All `audio` is (samples, channels) and spans that chunk, at any sample rate."""

    interference_filter: InterferenceFilter | None = None
    is_filtered: bool = False  # Weak interference is left in, and shaped with the voice.
    has_alternative: bool = False  # whether an encoder could recognize the voice both with and without the filter
    gain: float = 1

    def apply(self, audio: Floats) -> Floats:
        """Return the restored `audio`, in which voice is detected, optimized and scored."""
        return self._filter_and_scale(audio, self.is_filtered)

    def apply_alternative(self, audio: Floats) -> Floats | None:
        """Return `audio` with the opposite choice of filtering, if that must be protected too."""
        return self._filter_and_scale(audio, not self.is_filtered) if self.has_alternative else None

    def _filter_and_scale(self, audio: Floats, is_filtered: bool) -> Floats:
        audio = self.interference_filter.apply(audio) if self.interference_filter and is_filtered else audio
        return audio if self.gain == 1 else audio * np.float32(self.gain)

    def transform_voice(self, audio: Floats, transform: Callable[[Floats], Floats]) -> Floats:
        """Apply `transform` to the restored `audio`, then put the interference and the level back.

        A sample that `transform` does not change is returned bit for bit.
        """
        restored = self.apply(audio)
        transformed = transform(restored)
        return transformed if restored is audio else audio + (transformed - restored) / np.float32(self.gain)


def restore_audio(audio: Floats) -> tuple[Floats, Restoration]:
    """Estimate the restoration of `audio` (samples, channels) at 16 kHz. Return the restored audio with it."""
    if not audio.any():
        return audio, Restoration()
    removes_dc = bool((np.abs(audio.mean(axis=0, dtype=np.float64)) > _MIN_DC_RATIO * audio.std(axis=0)).any())
    filtered = _remove_dc(audio) if removes_dc else audio
    tones_hz = find_tones(filtered)
    filtered = remove_tones(filtered, ENCODER_SAMPLE_RATE, tones_hz)
    cutoffs_hz = _find_cutoffs(filtered)
    filtered = _apply_highpass(filtered, ENCODER_SAMPLE_RATE, cutoffs_hz)

    restoration = Restoration()
    if filtered is not audio:
        overall_db, local_db = _measure_interference_db(audio - filtered, filtered)
        if max(overall_db, local_db) > _NEGLIGIBLE_DB:
            interference_filter = InterferenceFilter(len(audio) / ENCODER_SAMPLE_RATE, removes_dc, tones_hz, cutoffs_hz)
            is_filtered = max(overall_db, local_db) > _WEAK_DB
            restoration = Restoration(interference_filter, is_filtered, has_alternative=overall_db < _DOMINANT_DB)
    restored = filtered if restoration.is_filtered else audio

    peak = float(np.abs(restored).max())
    if _NORMAL_PEAK_RANGE[0] <= peak <= _NORMAL_PEAK_RANGE[1] or peak <= _MIN_RESIDUAL_RATIO * np.abs(audio).max():
        return restored, restoration
    gain = 2.0 ** min(round(np.log2(_NORMALIZED_PEAK / peak)), 100)  # A power of two is exactly reversible.
    return restored * np.float32(gain), replace(restoration, gain=gain)


def _measure_interference_db(interference: Floats, filtered: Floats) -> tuple[float, float]:
    """Return the worst channel's level of `interference` over `filtered`: overall, and its upper quartile in time."""
    window_count = max(len(filtered) // (2 * ENCODER_SAMPLE_RATE), 1)
    noise, signal = (
        np.array([np.square(window, dtype=np.float64).mean(axis=0) for window in np.array_split(audio, window_count)])
        for audio in (interference, filtered)
    )
    signal += 1e-30
    ratios = (noise.sum(axis=0) / signal.sum(axis=0)).max(), np.quantile(noise / signal, 0.75, axis=0).max()
    overall_db, local_db = 10 * np.log10(np.maximum(ratios, 1e-30))
    return float(overall_db), float(local_db)


def _remove_dc(audio: Floats) -> Floats:
    return np.asarray(audio - audio.mean(axis=0, dtype=np.float64), np.float32)


def _find_cutoffs(audio: Floats) -> np.ndarray:
    """Return the high-pass cutoff in Hz for each 32 ms of `audio` (samples, channels) at 16 kHz.

    The cutoff follows the rumble in time: a fixed one would leave the fundamental of clean speech unshaped.
    """
    if len(audio) < _RUMBLE_FRAME_LENGTH:
        return np.zeros(0)
    frames = np.lib.stride_tricks.sliding_window_view(audio, _RUMBLE_FRAME_LENGTH, axis=0)[::_RUMBLE_HOP_LENGTH]
    spectra = scipy.fft.rfft(frames * np.blackman(_RUMBLE_FRAME_LENGTH).astype(np.float32))
    power = np.square(np.abs(spectra), dtype=np.float64).sum(axis=1)
    first_bins = np.ceil(_CUTOFFS_HZ * _RUMBLE_FRAME_LENGTH / ENCODER_SAMPLE_RATE).astype(int)
    band_power = np.add.reduceat(power, first_bins, axis=1)

    smoothed = scipy.ndimage.uniform_filter1d(band_power, _CROSSFADE_FRAMES, axis=0)
    noise_floors = scipy.ndimage.grey_opening(smoothed[:, :-1], (_RUMBLE_WINDOW_FRAMES, 1))
    voice_power = scipy.ndimage.uniform_filter1d(band_power[:, -1], _RUMBLE_WINDOW_FRAMES)
    voice_power = scipy.ndimage.maximum_filter1d(voice_power, _VOICE_WINDOW_FRAMES)
    has_rumble = noise_floors > _MIN_RUMBLE_RATIOS * np.maximum(voice_power, 1e-12 * band_power.max())[:, None]
    # Rumble extends below 80 Hz, and a sustained sung note does not.
    has_rumble[:, 1:] = np.logical_and.accumulate(has_rumble[:, 1:], axis=1)
    cutoffs_hz = (has_rumble * _CUTOFFS_HZ[1:]).max(axis=1)
    return np.asarray(scipy.ndimage.maximum_filter1d(cutoffs_hz, 2 * _CROSSFADE_FRAMES + 1))


def _apply_highpass(audio: Floats, sample_rate: float, cutoffs_hz: np.ndarray) -> Floats:
    """Crossfade between zero-phase high-passes, with `cutoffs_hz` spread evenly over `audio` (samples, channels)."""
    if not cutoffs_hz.any():
        return audio
    sample_count, padding = len(audio), round(_HIGHPASS_PADDING_S * sample_rate)
    padded = np.pad(audio, ((padding, padding), (0, 0)), "reflect", reflect_type="odd")
    taper = np.hanning(2 * padding).astype(np.float32)[:, None]
    padded[:padding] *= taper[:padding]
    padded[-padding:] *= taper[padding:]
    fft_length = scipy.fft.next_fast_len(len(padded), real=True)
    spectrum = scipy.fft.rfft(padded, fft_length, axis=0)
    frequency_hz = np.fft.rfftfreq(fft_length, 1 / sample_rate)
    positions = np.linspace(0, len(cutoffs_hz) - 1, sample_count)

    filtered = audio.copy()
    for cutoff_hz in np.unique(cutoffs_hz[cutoffs_hz > 0]):
        lowpass_response = (1 / (1 + (frequency_hz / cutoff_hz) ** _HIGHPASS_ORDER)).astype(np.float32)
        rumble = scipy.fft.irfft(spectrum * lowpass_response[:, None], fft_length, axis=0)[padding:][:sample_count]
        weights = scipy.ndimage.uniform_filter1d((cutoffs_hz == cutoff_hz).astype(float), _CROSSFADE_FRAMES)
        filtered -= np.interp(positions, np.arange(len(weights)), weights).astype(np.float32)[:, None] * rumble

    # The filter rings at the ends of the chunk, which can be louder than the voice.
    fade = np.linspace(0, 1, min(round(_EDGE_FADE_S * sample_rate), sample_count), dtype=np.float32)[:, None] ** 4
    if cutoffs_hz[0]:
        filtered[: len(fade)] *= fade
    if cutoffs_hz[-1]:
        filtered[-len(fade) :] *= fade[::-1]
    return filtered
