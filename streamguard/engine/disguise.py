"""Real-time voice disguise by pitch and formant shifting."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats
from streamguard_kernels.splicing import shift_pitch

from streamguard.config.constants import WARP_FREQUENCIES_HZ
from streamguard.config.preset import PresetSource, ShapingConfig, load_disguise_preset
from streamguard.engine.arguments import describe_value, validate_preset_type
from streamguard.engine.filter_design import make_windowed_sinc
from streamguard.engine.limiter import Limiter
from streamguard.engine.processor import Chain, Processor
from streamguard.engine.spectral_processor import SpectralProcessor
from streamguard.errors import UsageError

_MIN_JUMP_S = 0.006
_MAX_JUMP_S = 0.016  # One pitch period of a very low voice.
_CROSSFADE_S = 0.006
_TAP_COUNT = 24
_PHASE_COUNT = 256

_ENVELOPE_SIGMA_HZ = 110  # Gaussian smoothing of this width removes harmonics and preserves formants.
_EQ_FREQUENCIES_HZ = np.array([150, 450, 1100, 2400, 5000])
_FLAT_EQ_DB = np.zeros(len(_EQ_FREQUENCIES_HZ))
_MAX_AMPLITUDE_GAIN = 10


class PitchShifter(Processor):
    """Multiplies every frequency by `ratio`. The instantaneous delay varies within 10 ms of `latency_samples`."""

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        offsets = np.arange(_TAP_COUNT) - _TAP_COUNT // 2 + (np.arange(_PHASE_COUNT)[:, None] + 0.5) / _PHASE_COUNT
        self._filters = make_windowed_sinc(offsets, cutoff=0.95 * min(1, 1 / ratio))

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        self._crossfade_length = round(sample_rate * _CROSSFADE_S)
        self._min_jump = round(sample_rate * _MIN_JUMP_S)
        self._max_jump = round(sample_rate * _MAX_JUMP_S)
        if self._ratio > 1:
            self._mean_delay = round(0.4 * self._max_jump + (self._ratio - 1) * self._crossfade_length)
        else:
            self._mean_delay = round(0.6 * self._max_jump)
        self.latency_samples = self._mean_delay + _TAP_COUNT // 2

    def reset(self) -> None:
        self._history = np.zeros((self._channels, 2 * self._max_jump + _TAP_COUNT), np.float32)
        self._state = np.array([self._mean_delay, 0, 0], np.float64)

    def _process(self, audio: Floats) -> Floats:
        delay_line = np.ascontiguousarray(np.concatenate([self._history, audio.T], axis=1))
        output = np.empty_like(audio)
        shift_pitch(
            delay_line,
            self._ratio,
            self._filters,
            self._crossfade_length,
            self._min_jump,
            self._max_jump,
            self._state,
            output,
        )
        self._history = delay_line[:, len(audio) :]
        return output


class FormantShifter(SpectralProcessor):
    """Warps and equalizes the spectral envelope, preserving the pitch and each frame's power.

    Args:
        ratio: Multiplies the formant frequencies. A sequence has one ratio for each of `WARP_FREQUENCIES_HZ`.
        eq_gain_db: (5,), the equalizer's gains at 150, 450, 1100, 2400 and 5000 Hz.
    """

    def __init__(
        self, shaping: ShapingConfig, ratio: float | Sequence[float], eq_gain_db: np.ndarray = _FLAT_EQ_DB
    ) -> None:
        super().__init__(shaping)
        self._ratios = np.broadcast_to(ratio, len(WARP_FREQUENCIES_HZ))
        self._eq_gain_db = eq_gain_db

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        super()._prepare(sample_rate, max_frames, channels)
        # One (bins, 2 * bins) matrix maps a power spectrum to its envelope and to the target envelope.
        frequency_hz = self._stft.frequency_hz
        bin_ratios = np.interp(frequency_hz, WARP_FREQUENCIES_HZ, self._ratios)
        warped_hz = np.minimum(frequency_hz / bin_ratios, frequency_hz[-1])
        distances = (frequency_hz[:, None, None] - np.stack([frequency_hz, warped_hz])) / _ENVELOPE_SIGMA_HZ
        smoothing = np.exp(-0.5 * np.minimum(distances**2, 40))
        smoothing /= smoothing.sum(axis=0)
        bin_gain_db = np.interp(np.log1p(frequency_hz), np.log(_EQ_FREQUENCIES_HZ), self._eq_gain_db)
        smoothing[:, 1] *= 10 ** (bin_gain_db / 10)
        self._envelope_matrix = smoothing.reshape(len(frequency_hz), -1).astype(np.float32)

    def _modify_spectra(self, spectra: NDArray[np.complex64]) -> None:
        bin_count = self._stft.bin_count
        power = (np.abs(spectra[..., :bin_count]) ** 2).sum(axis=1) + np.float32(1e-20)
        envelopes = np.einsum("tk,kn->tn", power, self._envelope_matrix)  # `@` would start BLAS threads.
        source_envelope, target_envelope = np.split(envelopes, 2, axis=1)
        power_gains = (target_envelope / source_envelope).clip(_MAX_AMPLITUDE_GAIN**-2, _MAX_AMPLITUDE_GAIN**2)
        normalization = power.sum(axis=1) / (power * power_gains).sum(axis=1)
        gains = np.sqrt(power_gains * normalization[:, None])[:, None]
        spectra[..., :bin_count] *= gains
        spectra[..., bin_count:] *= gains[..., -1:]


class Disguise(Chain):
    """A Processor that shifts the pitch and formants of any voice by random ratios. It needs no profile.

    Args:
        preset: "disguise", or the path of a preset that extends it.
        seed: Makes the sampled parameters reproducible. By default, each instance has different ones.

    Attributes:
        pitch, formants: The sampled ratios. An attacker who estimates them can invert much of the disguise.

    Raises:
        PresetError: The preset is invalid, or is not a disguise preset.
        UsageError: An argument has the wrong type.
    """

    def __init__(self, *, preset: PresetSource = "disguise", seed: int | None = None) -> None:
        validate_preset_type(preset)
        self.preset = load_disguise_preset(preset)
        try:
            config, rng = self.preset.disguise, np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise UsageError(f"seed must be a non-negative integer, got {describe_value(seed)}") from error
        self.pitch = _sample_ratio(config.pitch, rng)
        self.formants = _sample_ratio(config.formants, rng)
        eq_gain_db = config.color_db * rng.choice([-1, 1], len(_EQ_FREQUENCIES_HZ))
        # The pitch shifter also scales the formants, so the formant shifter applies only the remainder.
        formant_shifter = FormantShifter(self.preset.shaping, self.formants / self.pitch, eq_gain_db)
        super().__init__(formant_shifter, PitchShifter(self.pitch), Limiter())


def _sample_ratio(ratio_range: tuple[float, float], rng: np.random.Generator) -> float:
    start, end = ratio_range  # A preset may list the ends in either order, which `rng.uniform` rejects.
    return start + (end - start) * rng.random()
