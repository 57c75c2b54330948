"""Initial gains from a speaker-independent guard, which saves the optimizer the steps that would find a direction.

That guard is trained against GE2E. For other targets alone, its gains only lower the quality.
"""

from functools import cache

import numpy as np
import scipy.ndimage
import torch
from streamguard_kernels.jit import Floats

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.guard_network import STATE_SIZE, GuardNetwork
from streamguard.config.constants import ENCODER_SAMPLE_RATE, GUARD_STEP_MS, WARM_START_WEIGHTS_PATH
from streamguard.config.preset import ShapingConfig
from streamguard.engine.stft import StftConfig

_GUARD_STFT = StftConfig(ENCODER_SAMPLE_RATE, ShapingConfig(hop_ms=GUARD_STEP_MS, margin_db=0))
_PEAK_POWER = 10 ** (-15 / 10)  # of the network's input: the level of normal speech


def predict_initial_gains(state: ChunkState) -> Floats:
    """Return the guard's normalized gains in the shape of `state.gains_db`, less each band's mean over speech."""
    spectra = _GUARD_STFT.compute_spectra(state.shaper_input)
    power = (np.square(spectra.real) + np.square(spectra.imag)).mean(axis=1)
    with torch.no_grad():
        network_input = torch.from_numpy(power / (power.max() + 1e-30) * _PEAK_POWER)
        gains = _load_guard()(network_input[None], torch.zeros(1, STATE_SIZE))[0][0].numpy()

    frame_count, band_count = state.gains_db.shape
    frame_positions = np.arange(frame_count) * state.stft.hop_length / _GUARD_STFT.hop_length
    positions = np.meshgrid(frame_positions, np.linspace(0, gains.shape[1] - 1, band_count), indexing="ij")
    smoothed = scipy.ndimage.convolve1d(gains, [0.25, 0.5, 0.25], axis=0)
    resampled = scipy.ndimage.map_coordinates(smoothed, positions, order=1, mode="nearest")
    return np.asarray((resampled - resampled.mean(axis=0, where=state.speech_frame_mask)) * state.speech_frame_mask)


@cache
def _load_guard() -> GuardNetwork:
    return GuardNetwork.from_weights(WARM_START_WEIGHTS_PATH)
