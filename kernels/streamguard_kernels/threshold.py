"""The masking threshold of Voice Guard (Li et al., IJCAI 2023), Appendix A.

The computation is on powers, not decibels, so a frame needs one logarithm for each masker and none for each bin.
"""

import math
from typing import NamedTuple

import numpy as np

from streamguard_kernels.jit import Elementwise, Floats, Ints, realtime_kernel, subroutine

_NEPERS_PER_DB = math.log(10) / 10
_PEAK_POWER = 10**9.6  # Eq. 5: the spectrogram's peak is normalized to 96 dB SPL.
_KNEE_POWER = 10**4.0  # Eq. 15: maskers above 40 dB spread further toward higher frequencies.
_SLOPE_DB_PER_BARK = 27.0
_MAX_ABSOLUTE_THRESHOLD_DB = 96.0  # Eq. 13 grows as f**4, and would overflow float32 above 25 kHz.
_MASKER_SPACING_BARK = 0.5


class MaskingTables(NamedTuple):
    """Values that depend only on the bins' frequencies. Each has shape (bins,)."""

    bark: Floats
    absolute_threshold: Floats  # Eq. 13, the absolute threshold of hearing, as a power.
    masking_index: Floats  # Eq. 17, as a power ratio.
    decay: Floats  # The power ratio of the downward slope from each bin to the one below.


class ScratchBuffers(NamedTuple):
    """Working memory for one frame. Each has shape (bins,)."""

    peak_bins: Ints
    peak_powers: Floats
    masker_powers: Floats


@subroutine
def hz_to_bark(frequency_hz: Elementwise) -> Elementwise:
    """Convert to the Bark scale by Eq. 14, with the square inside the arctangent."""
    return 13 * np.arctan(0.00076 * frequency_hz) + 3.5 * np.arctan((frequency_hz / 7500) ** 2)


@subroutine
def compute_masking_table_values(
    frequency_hz: Elementwise, lower_bin_hz: Elementwise
) -> tuple[Elementwise, Elementwise, Elementwise, Elementwise]:
    """Return the fields of `MaskingTables` for a bin at `frequency_hz`, above a bin at `lower_bin_hz`."""
    khz = np.maximum(frequency_hz, 20.0) / 1000  # Eq. 13 has a pole at 0 Hz.
    absolute_threshold_db = 3.64 * khz**-0.8 - 6.5 * np.exp(-0.6 * (khz - 3.3) ** 2) + 1e-3 * khz**4
    bark = hz_to_bark(frequency_hz)
    return (
        bark,
        10 ** (np.minimum(absolute_threshold_db, _MAX_ABSOLUTE_THRESHOLD_DB) / 10),
        10 ** ((-6.025 - 0.275 * bark) / 10),
        10 ** (-_SLOPE_DB_PER_BARK * (bark - hz_to_bark(lower_bin_hz)) / 10),
    )


def make_masking_tables(frequency_hz: np.ndarray) -> MaskingTables:
    """Return the tables for bins at the ascending frequencies `frequency_hz` (bins,)."""
    lower_bin_hz = np.concatenate([frequency_hz[:1], frequency_hz[:-1]])
    return MaskingTables(*np.array(compute_masking_table_values(frequency_hz, lower_bin_hz), np.float32))


def make_scratch_buffers(bin_count: int) -> ScratchBuffers:
    """Allocate the working memory of `compute_masking_threshold`."""
    return ScratchBuffers(
        peak_bins=np.zeros(bin_count, np.int64),
        peak_powers=np.zeros(bin_count, np.float32),
        masker_powers=np.zeros(bin_count, np.float32),
    )


@subroutine
def _add_upward_spread(out: Floats, bark: Floats, origin: np.float32, slope: np.float32, power: np.float32) -> None:
    """Add `power * exp(slope * (bark - origin))` to `out`.

    The exponential is a Taylor series of its 64th root, squared six times: unlike a call to exp, that vectorizes.
    """
    one = np.float32(1)
    root_slope = slope * np.float32(1 / 64)
    for k in range(out.size):
        x = max(root_slope * (bark[k] - origin), np.float32(-0.7))
        y = np.float32(1 / 24) + x * np.float32(1 / 120)
        y = one + x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * y)))
        for _ in range(6):
            y *= y
        out[k] += power * y


@subroutine
def _find_peaks(
    power: Floats, scale: np.float32, absolute_threshold: Floats, peak_bins: Ints, peak_powers: Floats
) -> int:
    """Eq. 12 and 13: find the local maxima whose sum with their neighbors exceeds the absolute threshold.

    Fills the start of `peak_bins` and `peak_powers`, and returns the number of peaks.
    """
    maximum_count = 0
    for k in range(1, power.size - 1):
        peak_bins[maximum_count] = k  # Branchless, because local maxima defeat branch prediction.
        maximum_count += int((power[k] >= power[k - 1]) & (power[k] >= power[k + 1]))
    peak_count = 0
    for i in range(maximum_count):
        k = int(peak_bins[i])
        summed_power = (power[k - 1] + power[k] + power[k + 1]) * scale
        peak_bins[peak_count] = k
        peak_powers[peak_count] = summed_power
        peak_count += int(summed_power > absolute_threshold[k])
    return peak_count


@realtime_kernel
def compute_masking_threshold(
    power: Floats, reference_power: Floats, tables: MaskingTables, scratch: ScratchBuffers, out: Floats
) -> None:
    """Write the masking threshold of each spectrum to `out`, in the units of `power`.

    Args:
        power, out: (spectra, bins).
        reference_power: (spectra,), the positive power that corresponds to 96 dB SPL.
    """
    bark, absolute_threshold, masking_index, decay = tables
    peak_bins, peak_powers, masker_powers = scratch
    bin_count = power.shape[1]
    min_power = np.float32(1e-9)  # Keeps the decaying sums out of the slow denormal range.
    for t in range(power.shape[0]):
        row = out[t]
        scale = np.float32(_PEAK_POWER / reference_power[t])
        peak_count = _find_peaks(power[t], scale, absolute_threshold, peak_bins, peak_powers)
        for k in range(bin_count):
            row[k] = absolute_threshold[k]
            masker_powers[k] = min_power
        for i in range(peak_count):
            # A peak is a masker only if no stronger peak lies within _MASKER_SPACING_BARK, above or below.
            k, level = int(peak_bins[i]), peak_powers[i]
            j = i + 1
            while j < peak_count and bark[peak_bins[j]] - bark[k] < _MASKER_SPACING_BARK and peak_powers[j] <= level:
                j += 1
            if j < peak_count and bark[peak_bins[j]] - bark[k] < _MASKER_SPACING_BARK:
                continue
            j = i - 1
            while j >= 0 and bark[k] - bark[peak_bins[j]] < _MASKER_SPACING_BARK and peak_powers[j] < level:
                j -= 1
            if j >= 0 and bark[k] - bark[peak_bins[j]] < _MASKER_SPACING_BARK:
                continue
            masker_powers[k] = level * masking_index[k]
            slope = -_SLOPE_DB_PER_BARK * _NEPERS_PER_DB + 0.37 * math.log(max(level / _KNEE_POWER, 1.0))
            _add_upward_spread(row[k + 1 :], bark[k + 1 :], bark[k], np.float32(slope), masker_powers[k])
        # The downward slope is the same for every masker, so one pass sums them all (Eq. 18).
        downward_spread = np.float32(0)
        inverse_scale = np.float32(1) / scale
        for k in range(bin_count - 1, -1, -1):
            row[k] = (row[k] + downward_spread + masker_powers[k]) * inverse_scale
            downward_spread = downward_spread * decay[k] + masker_powers[k] * decay[k]
