"""A look-ahead peak limiter, which prevents clipping after the other stages, and true peak measurement."""

import math

import numpy as np
from streamguard_kernels.jit import Floats, subroutine
from streamguard_kernels.limiter import accumulate_true_peaks, limit_peaks

from streamguard.engine.filter_design import make_windowed_sinc
from streamguard.engine.processor import Processor

FULL_SCALE = 1 - 2 / 32768  # One step below the 16-bit maximum, so that rounding cannot clip.
_RELEASE_S = 0.02
_TRUE_PEAK_MARGIN = 1.005  # Gain modulation creates small inter-sample peaks of its own.

_TAP_COUNT = 32
_PHASE_COUNT = 8  # The oversampling factor.
_OVERSAMPLING_FILTERS = make_windowed_sinc(
    np.arange(_TAP_COUNT) - (_TAP_COUNT // 2 - 1) - np.arange(_PHASE_COUNT)[:, None] / _PHASE_COUNT
)
_MAX_FILTER_GAIN = float(np.abs(_OVERSAMPLING_FILTERS).sum(axis=1).max())  # Bounds true peak / sample peak.
_SCRATCH_LENGTH = 256


def _compute_true_peaks(audio: Floats, min_peak: float) -> Floats:
    """Return the true peaks (samples - _TAP_COUNT + 1,) of `audio` (samples, channels).

    Regions that cannot reach `min_peak` are skipped, and return 0.
    """
    peaks = np.zeros(len(audio) - _TAP_COUNT + 1, np.float32)
    scratch = np.empty(_SCRATCH_LENGTH, np.float32)
    skip_threshold = min_peak / _MAX_FILTER_GAIN
    accumulate_true_peaks(np.ascontiguousarray(audio.T), _OVERSAMPLING_FILTERS, skip_threshold, scratch, peaks)
    return peaks


def compute_true_peak(audio: Floats, min_peak: float = 0) -> float:
    """Return the inter-sample peak of `audio` (samples, channels), or `min_peak` if that is higher.

    The first and last 16 samples serve only as filter context.
    """
    return float(_compute_true_peaks(audio, min_peak).max(initial=min_peak))


@subroutine
def compute_limiter_release_factor(sample_rate: int) -> float:
    """Return the factor by which the gain reduction decays at each sample."""
    return math.exp(-1 / (_RELEASE_S * sample_rate))


class Limiter(Processor):
    """Limits peaks with one gain for all channels. Audio below both ceilings passes unchanged.

    Args:
        ceiling: The maximum sample magnitude.
        look_ahead_ms: The duration of the gain ramp before a peak, which adds to the latency.
        true_peak_ceiling: The maximum inter-sample magnitude, or 0 for no limit. A limit adds 16 samples of latency.
    """

    def __init__(self, ceiling: float = FULL_SCALE, *, look_ahead_ms: float = 0, true_peak_ceiling: float = 0) -> None:
        self._ceiling = ceiling
        self._look_ahead_ms = look_ahead_ms
        self._true_peak_ceiling = true_peak_ceiling

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        look_ahead_samples = round(sample_rate * self._look_ahead_ms / 1000)
        self.latency_samples = look_ahead_samples + (_TAP_COUNT // 2 if self._true_peak_ceiling else 0)
        self._zero_peaks = np.zeros(max_frames, np.float32)
        self._release_factor = compute_limiter_release_factor(sample_rate)
        self._delay_line = np.zeros((look_ahead_samples + 1, channels), np.float32)
        self._scheduled_reductions = np.zeros(look_ahead_samples + 1, np.float32)

    def reset(self) -> None:
        self._filter_history = np.zeros((_TAP_COUNT - 1, self._channels), np.float32)
        self._delay_line[:] = 0
        self._scheduled_reductions[:] = 0
        self._write_index = 0
        self._gain_reduction = 0.0

    def _process(self, audio: Floats) -> Floats:
        output, min_peaks = np.empty_like(audio), self._zero_peaks
        if self._true_peak_ceiling:
            audio, min_peaks = self._detect_true_peaks(audio)
        self._write_index, self._gain_reduction = limit_peaks(
            audio,
            min_peaks,
            self._ceiling,
            self._release_factor,
            self._delay_line,
            self._scheduled_reductions,
            self._write_index,
            self._gain_reduction,
            output,
        )
        return output

    def _detect_true_peaks(self, audio: Floats) -> tuple[Floats, Floats]:
        """Return `audio` delayed to the filters' center, and its excessive true peaks rescaled to `ceiling`."""
        extended = np.concatenate([self._filter_history, audio])
        self._filter_history = extended[len(audio) :]
        delayed = extended[_TAP_COUNT // 2 - 1 : -(_TAP_COUNT // 2)]
        peak_ratios = _compute_true_peaks(extended, self._true_peak_ceiling) / np.float32(self._true_peak_ceiling)
        rescaled_peaks = peak_ratios * np.float32(self._ceiling * _TRUE_PEAK_MARGIN)
        return delayed, np.where(peak_ratios > 1, rescaled_peaks, np.float32(0))
