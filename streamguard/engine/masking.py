"""The psychoacoustic masking threshold, and the bound that it sets on the perturbation of each STFT bin."""

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels import level, shaping, threshold
from streamguard_kernels.jit import Floats, subroutine

from streamguard.engine.stft import StftConfig

_PEAK_RELEASE_DB_PER_S = 1.5  # Limits how long a loud passage affects the bound for the speech after it.
_MIN_PEAK_DB = -70  # Relative to full scale. Quieter audio is not assumed to be amplified further on playback.


@subroutine
def compute_playback_tracking(hop_s: float, full_scale_power: float) -> tuple[float, float]:
    """Return the factor by which the tracked playback peak decays in each frame, and its minimum power."""
    return 10 ** (-_PEAK_RELEASE_DB_PER_S * hop_s / 10), full_scale_power * 10 ** (_MIN_PEAK_DB / 10)


class MaskingModel:
    """Computes the masking thresholds of successive STFT frames.

    Args:
        frequency_hz: (bins,), the frequency of each bin.
        hop_s: The interval between frames.
        full_scale_power: The peak spectral power of a full-scale sine.
        max_shape: The maximum frame count in one call, and the channel count.
        peak_power: The clip's peak spectral power, which sets the playback level, or None to track it causally.
    """

    def __init__(
        self,
        frequency_hz: np.ndarray,
        *,
        hop_s: float,
        full_scale_power: float,
        max_shape: tuple[int, ...],
        peak_power: float | None,
    ) -> None:
        self._tables = threshold.make_masking_tables(frequency_hz)
        self._scratch = threshold.make_scratch_buffers(len(frequency_hz))
        self._release_factor, min_peak_power = compute_playback_tracking(hop_s, full_scale_power)
        self._min_peak_power = max(min_peak_power, peak_power or 0.0)
        self._is_causal = peak_power is None
        self._peak_powers = np.full(max_shape, self._min_peak_power, np.float32)
        self._thresholds = np.zeros((*max_shape, len(frequency_hz)), np.float32)
        self.reset()

    def reset(self) -> None:
        self._tracked_peak = 0.0

    def compute_threshold(self, power: Floats) -> Floats:
        """Return the threshold, in the shape and units of `power` (stft_frames, channels, bins).

        The result is a view of a buffer that the next call overwrites.
        """
        stft_frame_count, _, bin_count = power.shape
        peak_powers, thresholds = self._peak_powers[:stft_frame_count], self._thresholds[:stft_frame_count]
        if self._is_causal:
            self._tracked_peak = level.track_peak(
                power, self._tracked_peak, self._release_factor, self._min_peak_power, peak_powers
            )
        threshold.compute_masking_threshold(
            power.reshape(-1, bin_count),
            peak_powers.reshape(-1),
            self._tables,
            self._scratch,
            thresholds.reshape(-1, bin_count),
        )
        return thresholds


class PerturbationBound:
    """Computes each bin's largest relative amplitude change that stays within `margin_db` of the masking threshold.

    `peak_power` has the same meaning as for `MaskingModel`.
    """

    def __init__(
        self, stft: StftConfig, margin_db: float, max_stft_frames: int, channel_count: int, *, peak_power: float | None
    ) -> None:
        self._margin = 10 ** (margin_db / 10)
        self._masking_model = MaskingModel(
            stft.frequency_hz,
            hop_s=stft.hop_length / stft.sample_rate,
            full_scale_power=stft.full_scale_power,
            max_shape=(max_stft_frames, channel_count),
            peak_power=peak_power,
        )
        self._power = np.zeros((max_stft_frames, channel_count, stft.bin_count), np.float32)
        self._bound = np.zeros((max_stft_frames, stft.bin_count), np.float32)

    def reset(self) -> None:
        self._masking_model.reset()

    def compute_bound(self, spectra: NDArray[np.complex64]) -> tuple[Floats, Floats]:
        """Analyze the next frames' `spectra` (stft_frames, channels, fft_bins).

        Returns:
            The power (stft_frames, channels, bins) and the bound (stft_frames, bins), which holds for all channels.
            Both are views of buffers that the next call overwrites.
        """
        power, bound = self._power[: len(spectra)], self._bound[: len(spectra)]
        level.compute_spectral_power(spectra.reshape(-1, spectra.shape[2]), power.reshape(-1, power.shape[2]))
        thresholds = self._masking_model.compute_threshold(power)
        shaping.compute_perturbation_bound(power, thresholds, self._margin, bound)
        return power, bound


def compute_peak_power(stft: StftConfig, spectra: NDArray[np.complex64]) -> float:
    """Return the highest power in the shaped bins of a clip's `spectra`: the playback level in Eq. 5 of Voice Guard."""
    return float(np.abs(spectra[..., : stft.bin_count]).max()) ** 2


def analyze_clip(audio: Floats, stft: StftConfig, margin_db: float) -> tuple[NDArray[np.complex64], Floats]:
    """Return the shaper's spectra (stft_frames, channels, fft_bins) and bound (stft_frames, bins) for a whole clip."""
    spectra = stft.compute_spectra(audio)
    peak_power = compute_peak_power(stft, spectra)
    bound = PerturbationBound(stft, margin_db, len(spectra), audio.shape[1], peak_power=peak_power)
    return spectra, bound.compute_bound(spectra)[1]
