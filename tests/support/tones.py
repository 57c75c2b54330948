"""A two-tone signal and a guard that attenuates its upper tone, so each 10 ms block shows whether it was protected."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from streamguard.config.profile import load_profile

DEEP_ATTENUATION_PRESET_YAML = "extends: live\nshaping: {margin_db: 12, max_gain_db: 20}\n"

_LOW_HZ, _HIGH_HZ, _AMPLITUDE = 500, 3000, 0.2
_BLOCKS_PER_SECOND = 100  # This is also the bin spacing, in Hz, of a block's spectrum.
_FIRST_ATTENUATED_BAND = 16
_MAX_PROTECTED_RATIO = 0.7  # of the upper tone's amplitude to the lower's


class BlockCounts(NamedTuple):
    protected: int
    unprotected: int


def make_two_tones(duration_s, sample_rate=48_000):
    """Return the test signal, (samples,). `duration_s` must be an integer."""
    times_s = np.arange(sample_rate) / sample_rate
    one_second = _AMPLITUDE * (np.sin(2 * np.pi * _LOW_HZ * times_s) + np.sin(2 * np.pi * _HIGH_HZ * times_s))
    return np.tile(np.float32(one_second), duration_s)


@cache
def _export_attenuating_guard():
    from streamguard.adversarial.guard_network import GuardNetwork

    network = GuardNetwork()
    network.output_layer.weight.data[:] = network.output_layer.bias.data[:] = 0
    network.output_layer.bias.data[_FIRST_ATTENUATED_BAND:] = -5
    return network.to_onnx()


def load_attenuating_profile(path):
    """Return the profile at `path`, with its guard replaced by one that attenuates the upper tone."""
    return replace(load_profile(path), guard_graph=_export_attenuating_guard())


def count_blocks(recording, sample_rate=48_000):
    """Count the protected and unprotected blocks of `recording`, (samples,). Silent and fading blocks are neither."""
    assert np.isfinite(recording).all()
    block_size = sample_rate // _BLOCKS_PER_SECOND
    blocks = recording[: len(recording) - len(recording) % block_size].reshape(-1, block_size)
    amplitudes = np.abs(np.fft.rfft(blocks * np.hanning(block_size))) * 4 / block_size
    low, high = amplitudes[:, _LOW_HZ // _BLOCKS_PER_SECOND], amplitudes[:, _HIGH_HZ // _BLOCKS_PER_SECOND]
    active_mask = np.maximum(low, high) > _AMPLITUDE / 4
    attenuated_mask = high < _MAX_PROTECTED_RATIO * low
    return BlockCounts(int((active_mask & attenuated_mask).sum()), int((active_mask & ~attenuated_mask).sum()))
