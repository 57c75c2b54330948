"""The functions that entry_points.c calls. They adapt a host's ports to the guard kernel."""

from typing import Any

import numpy as np
from streamguard_kernels.guard import BUFFER_COUNT, CONFIG_DTYPE, STATE_DTYPE, process_block
from streamguard_kernels.jit import Record, make_view
from streamguard_kernels.level import zero_samples_above

from streamguard.engine.guard_config import fill_guard_config
from streamguard.engine.processor import MAX_SAMPLE_MAGNITUDE, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from streamguard.engine.shaper import clamp_strength
from streamguard.engine.stft import compute_stft_latency

MAX_CHANNEL_COUNT = 2
_MAX_BLOCK_SIZE = 1024  # A host's longer blocks are split.
_MAX_BUFFER_LENGTH = 2 * MAX_CHANNEL_COUNT * CONFIG_DTYPE["twiddles"].shape[0]  # A hop is shorter than the FFT.

# An instance's memory. Zeroing it from `states` to `weights` resets the stream. The weights extend beyond the record.
MEMORY_DTYPE = np.dtype(
    [
        ("configs", np.int64, CONFIG_DTYPE.itemsize // 8),
        ("states", np.int64, STATE_DTYPE.itemsize // 8),
        ("buffers", np.float32, BUFFER_COUNT * _MAX_BUFFER_LENGTH),
        ("block", np.float32, MAX_CHANNEL_COUNT * _MAX_BLOCK_SIZE),
        ("weights", np.float32, 1),
    ]
)


def configure_instance(
    memory: Record, sample_rate: float, channel_count: int, hop_ms: float, max_gain_db: float, margin_db: float
) -> int:
    """Compute the tables for a format, and return the latency in samples, or 0 if `sample_rate` is unsupported."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        return 0
    config = make_view(memory.configs, (1,), CONFIG_DTYPE)[0]
    fill_guard_config(config, round(sample_rate), channel_count, hop_ms, max_gain_db, margin_db)
    return compute_stft_latency(config.hop_length)


def run_instance(
    memory: Record,
    weight_count: int,
    inputs: Any,
    outputs: Any,
    sample_count: int,
    strength: float,
    max_strength: float,
) -> int:
    """Protect `sample_count` samples. `inputs` and `outputs` point to one pointer for each channel, and may alias."""
    configs, states = make_view(memory.configs, (1,), CONFIG_DTYPE), make_view(memory.states, (1,), STATE_DTYPE)
    buffers = make_view(memory.buffers, (BUFFER_COUNT, configs[0].buffer_length), np.float32)
    weights = make_view(memory.weights, (weight_count,), np.float32)
    channel_count, strength = configs[0].channel_count, clamp_strength(strength, max_strength)
    if states[0].frame_index == 0:  # A stream starts at the control's value, without a ramp.
        states[0].strength = strength
    for start in range(0, sample_count, _MAX_BLOCK_SIZE):
        block = make_view(memory.block, (min(sample_count - start, _MAX_BLOCK_SIZE), channel_count), np.float32)
        for channel in range(channel_count):
            for n in range(len(block)):
                block[n, channel] = inputs[channel][start + n]
        zero_samples_above(memory.block[: block.size], MAX_SAMPLE_MAGNITUDE)
        process_block(configs, weights, states, buffers, block, strength, block)
        for channel in range(channel_count):
            for n in range(len(block)):
                outputs[channel][start + n] = block[n, channel]
    return sample_count
