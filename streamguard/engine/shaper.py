"""The shaper: time-varying band gains under the masking threshold, from the optimizer or a guard network."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats, subroutine
from streamguard_kernels.shaping import apply_gains

from streamguard.config.preset import ShapingConfig
from streamguard.engine.masking import PerturbationBound, compute_peak_power
from streamguard.engine.processor import render
from streamguard.engine.spectral_processor import SpectralProcessor
from streamguard.engine.stft import StftConfig
from streamguard.errors import StreamGuardError

_STRENGTH_RAMP_S = 0.25  # Time for the strength to change by 1.


@subroutine
def clamp_strength(strength: float, max_strength: float) -> float:
    """Return `strength` limited to between 1 and `max_strength`. NaN gives 1."""
    return min(strength, max_strength) if strength > 1 else 1.0


@subroutine
def compute_max_strength_step(hop_ms: float) -> float:
    """Return the largest change of the strength from one STFT frame to the next."""
    return hop_ms / 1000 / _STRENGTH_RAMP_S


class GainSource(Protocol):
    """Supplies a shaper's band gains, frame by frame."""

    def prepare(self, stft: StftConfig, max_stft_frames: int, channel_count: int) -> None: ...

    def reset(self) -> None: ...

    def compute_gains_db(self, power: Floats) -> Floats:
        """Return the gains (stft_frames, bands) for the next frames' `power` (stft_frames, channels, bins).

        A non-finite gain mutes its frame.
        """


class PrecomputedGains:
    """A `GainSource` that returns successive rows of `gains_db` (stft_frames, bands), and mutes any later frames."""

    def __init__(self, gains_db: Floats) -> None:
        self._gains_db = gains_db
        self._frame_index = 0

    def prepare(self, stft: StftConfig, max_stft_frames: int, channel_count: int) -> None:
        if self._gains_db.shape[1:] != (stft.band_count,):
            raise StreamGuardError(f"expected gains_db with {stft.band_count} bands, got shape {self._gains_db.shape}")

    def reset(self) -> None:
        self._frame_index = 0

    def compute_gains_db(self, power: Floats) -> Floats:
        gains_db = np.full((len(power), self._gains_db.shape[1]), np.nan, np.float32)
        available_gains_db = self._gains_db[self._frame_index : self._frame_index + len(power)]
        gains_db[: len(available_gains_db)] = available_gains_db
        self._frame_index += len(power)
        return gains_db


class Shaper(SpectralProcessor):
    """Applies the same band gains to all channels, clipped in each bin to the perturbation bound.

    Args:
        peak_power: The clip's level from `masking.compute_peak_power`, or None to track the level causally.

    Attributes:
        strength: Multiplies the gains in dB and the perturbation bound. It is clamped between 1 and
            `shaping.max_strength`. Any thread may set it, and the change is ramped.
    """

    def __init__(self, shaping: ShapingConfig, gain_source: GainSource, *, peak_power: float | None = None) -> None:
        super().__init__(shaping)
        self._gain_source = gain_source
        self._peak_power = peak_power
        self.strength = 1.0

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        super()._prepare(sample_rate, max_frames, channels)
        self._perturbation_bound = PerturbationBound(
            self._stft, self._shaping.margin_db, self._max_stft_frames, channels, peak_power=self._peak_power
        )
        self._band_scratch = np.zeros(self._stft.band_count, np.float32)
        self._gain_source.prepare(self._stft, self._max_stft_frames, channels)

    def reset(self) -> None:
        super().reset()
        self._current_strength = float(clamp_strength(self.strength, self._shaping.max_strength))
        self._perturbation_bound.reset()
        self._gain_source.reset()

    def _modify_spectra(self, spectra: NDArray[np.complex64]) -> None:
        power, bound = self._perturbation_bound.compute_bound(spectra)
        self._current_strength = apply_gains(
            self._gain_source.compute_gains_db(power),
            float(self._shaping.max_gain_db),
            self._stft.lower_band_indices,
            self._stft.band_weights,
            bound,
            self._current_strength,
            float(clamp_strength(self.strength, self._shaping.max_strength)),
            compute_max_strength_step(self._shaping.hop_ms),
            self._band_scratch,
            spectra,
        )


def apply_band_gains(audio: Floats, sample_rate: int, shaping: ShapingConfig, gains_db: Floats) -> Floats:
    """Shape a whole clip (samples, channels) with `gains_db` (stft_frames, bands). Missing frames get 0 dB."""
    stft = StftConfig(sample_rate, shaping)
    frame_count = stft.count_frames(len(audio))
    gains_db = np.pad(gains_db[:frame_count], ((0, max(frame_count - len(gains_db), 0)), (0, 0)))
    peak_power = compute_peak_power(stft, stft.compute_spectra(audio))
    shaped = render(Shaper(shaping, PrecomputedGains(gains_db), peak_power=peak_power), audio, sample_rate)
    # Copy the samples that no gain affects, or STFT rounding would alter their last bit. A frame spans two hops.
    is_hop_modified = np.convolve(gains_db.any(axis=1), [1, 1])[1:] > 0
    is_sample_modified = is_hop_modified.repeat(stft.hop_length)[: len(audio), None]
    return np.where(is_sample_modified, shaped, audio)
