"""The tables and constants that the guard kernel needs for one audio format.

A plug-in learns its sample rate from its host, so this is written in the subset of Python that compiles without
allocation. `Guard` interprets it, which is faster than compiling it.
"""

import math
from functools import lru_cache

import numpy as np
from streamguard_kernels.guard import CONFIG_DTYPE
from streamguard_kernels.jit import Record, subroutine
from streamguard_kernels.threshold import compute_masking_table_values

from streamguard.config.constants import (
    ENCODER_SAMPLE_RATE,
    GUARD_BAND_COUNT,
    GUARD_BIN_COUNT,
    GUARD_STATE_BOUND,
    GUARD_STEP_MS,
)
from streamguard.config.preset import ShapingConfig
from streamguard.engine.limiter import FULL_SCALE, compute_limiter_release_factor
from streamguard.engine.masking import compute_playback_tracking
from streamguard.engine.shaper import compute_max_strength_step
from streamguard.engine.stft import (
    compute_analysis_window,
    compute_band_interpolation,
    compute_full_scale_power,
    compute_stft_lengths,
    compute_synthesis_window,
)

# A guard is trained at normal levels, so a spectral peak outside this range is scaled into it. Full scale is 1.
_NORMAL_PEAK_RANGE = (10 ** (-30 / 10), 10 ** (-10 / 10))
_PEAK_RELEASE_FACTOR = 10 ** (-8 * GUARD_STEP_MS / 1000 / 10)  # 8 dB per second
_MAX_BOOST = 10 ** (60 / 10)


@lru_cache(16)
def make_guard_config(sample_rate: int, channel_count: int, shaping: ShapingConfig) -> np.ndarray:
    """Return the kernel's `configs` for a supported format and a guard preset's `shaping`. Do not modify it."""
    configs = np.zeros(1, CONFIG_DTYPE)
    config = configs.view(np.recarray)[0]
    fill_guard_config(config, sample_rate, channel_count, shaping.hop_ms, shaping.max_gain_db, shaping.margin_db)
    return configs


@subroutine
def fill_guard_config(
    config: Record, sample_rate: int, channel_count: int, hop_ms: float, max_gain_db: float, margin_db: float
) -> None:
    """Set every field of `config`, a record of CONFIG_DTYPE."""
    hop_length, frame_length, fft_length, bin_count = compute_stft_lengths(sample_rate, hop_ms)
    full_scale_power, bin_width_hz = compute_full_scale_power(frame_length, hop_length), sample_rate / fft_length
    config.hop_length, config.frame_length, config.fft_length = hop_length, frame_length, fft_length
    config.bin_count, config.network_bin_count, config.band_count = bin_count, GUARD_BIN_COUNT, GUARD_BAND_COUNT
    config.channel_count = channel_count
    config.buffer_length = channel_count * (fft_length + hop_length)  # Holds the longest of the kernel's buffers.
    config.frames_per_step, config.state_bound = round(GUARD_STEP_MS / hop_ms), GUARD_STATE_BOUND
    config.max_gain_db, config.margin = max_gain_db, 10 ** (margin_db / 10)
    config.max_strength_step = compute_max_strength_step(hop_ms)
    config.playback_release_factor, config.min_playback_peak = compute_playback_tracking(
        hop_length / sample_rate, full_scale_power
    )
    config.min_input_peak, config.max_input_peak = _NORMAL_PEAK_RANGE
    config.input_release_factor, config.max_boost = _PEAK_RELEASE_FACTOR, _MAX_BOOST
    config.ceiling, config.limiter_release_factor = FULL_SCALE, compute_limiter_release_factor(sample_rate)

    analysis_window, synthesis_window, twiddles = config.analysis_window, config.synthesis_window, config.twiddles
    for n in range(frame_length):
        analysis_window[n] = compute_analysis_window(n, frame_length, hop_length)
    for n in range(2 * hop_length):
        synthesis_window[n] = compute_synthesis_window(n, frame_length, hop_length)
    for k in range(fft_length):
        phase = -2 * math.pi * k / fft_length
        twiddles[k] = complex(math.cos(phase), math.sin(phase))

    tables, lower_indices, weights = config.masking_tables, config.lower_band_indices, config.band_weights
    for k in range(bin_count):
        bin_hz, lower_bin_hz = k * bin_width_hz, max(k - 1, 0) * bin_width_hz
        tables[0, k], tables[1, k], tables[2, k], tables[3, k] = compute_masking_table_values(bin_hz, lower_bin_hz)
        lower_indices[k], weights[k, 0], weights[k, 1] = compute_band_interpolation(bin_hz, GUARD_BAND_COUNT)

    lower_indices, weights = config.lower_bin_indices, config.bin_weights
    for k in range(GUARD_BIN_COUNT):
        bin_hz = k * ENCODER_SAMPLE_RATE / 2 / (GUARD_BIN_COUNT - 1)
        position = min(bin_hz / bin_width_hz, bin_count - 1)
        lower_indices[k] = min(int(position), bin_count - 2)
        upper_weight = position - lower_indices[k]
        scale = (bin_hz <= sample_rate / 2) / (full_scale_power * channel_count)
        weights[k, 0], weights[k, 1] = (1 - upper_weight) * scale, upper_weight * scale
