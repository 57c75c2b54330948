"""A guard's whole block as one kernel, which `Guard` and the plug-in both call.

It chains the kernels of the shaper and the limiter, one STFT frame at a time. Its memory is:

- `configs`: (1,) of CONFIG_DTYPE, which it does not modify.
- `weights`: see `network`, also not modified.
- `states`: (1,) of STATE_DTYPE. Zeros, apart from `strength`, start a stream.
- `buffers`: (BUFFER_COUNT, config.buffer_length), zeros at the start of a stream.
"""

import numpy as np

from streamguard_kernels.fft import compute_irfft, compute_rfft
from streamguard_kernels.jit import Floats, make_view, realtime_kernel
from streamguard_kernels.level import compute_spectral_power, interpolate_power, normalize_peak, track_peak
from streamguard_kernels.limiter import limit_peaks
from streamguard_kernels.network import NETWORK_STATE_FIELDS, clip_network_state, run_network
from streamguard_kernels.shaping import (
    apply_gains,
    begin_block,
    compute_perturbation_bound,
    end_block,
    extract_windowed_frames,
    overlap_add,
)
from streamguard_kernels.threshold import MaskingTables, ScratchBuffers, compute_masking_threshold

# Capacities that cover every supported format, so that one compilation serves them all.
_MAX_HOP_LENGTH, _MAX_FFT_LENGTH, _MAX_BIN_COUNT, _MAX_BAND_COUNT, _MAX_CHANNEL_COUNT = 1536, 6144, 384, 96, 8
BUFFER_COUNT = 7
_STATE_CLIP_INTERVAL = 256  # In steps, not blocks, so that the output does not depend on the block sizes.

CONFIG_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("channel_count", "buffer_length", "frames_per_step")),
        *((name, np.int64) for name in ("hop_length", "frame_length", "fft_length")),
        *((name, np.int64) for name in ("bin_count", "network_bin_count", "band_count")),
        *((name, np.float64) for name in ("max_gain_db", "margin", "max_strength_step", "state_bound")),
        *((name, np.float64) for name in ("playback_release_factor", "min_playback_peak")),
        *((name, np.float64) for name in ("input_release_factor", "min_input_peak", "max_input_peak", "max_boost")),
        *((name, np.float64) for name in ("ceiling", "limiter_release_factor")),
        ("analysis_window", np.float32, _MAX_FFT_LENGTH),
        ("synthesis_window", np.float32, 2 * _MAX_HOP_LENGTH),
        ("twiddles", np.complex64, _MAX_FFT_LENGTH),
        ("masking_tables", np.float32, (len(MaskingTables._fields), _MAX_BIN_COUNT)),
        ("lower_band_indices", np.int64, _MAX_BIN_COUNT),
        ("band_weights", np.float32, (_MAX_BIN_COUNT, 2)),
        ("lower_bin_indices", np.int64, _MAX_BIN_COUNT),  # From the STFT's bins to the network's.
        ("bin_weights", np.float32, (_MAX_BIN_COUNT, 2)),
    ],
    align=True,
)
STATE_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("pending_sample_count", "frame_index", "step_index", "write_index")),
        *((name, np.float64) for name in ("strength", "playback_peak", "input_peak", "gain_reduction")),
        ("normalized_gains", np.float32, _MAX_BAND_COUNT),
        ("delay_line", np.float32, _MAX_CHANNEL_COUNT),  # The limiter has no look-ahead.
        ("scheduled_reductions", np.float32, 1),
        *NETWORK_STATE_FIELDS,
        # The others are working memory.
        ("peak_bins", np.int64, _MAX_BIN_COUNT),
        *((name, np.float32, _MAX_BIN_COUNT) for name in ("peak_powers", "masker_powers", "bound", "network_power")),
        *((name, np.float32, _MAX_CHANNEL_COUNT * _MAX_BIN_COUNT) for name in ("power", "threshold")),
        ("reference_powers", np.float32, _MAX_CHANNEL_COUNT),
        *((name, np.float32, _MAX_BAND_COUNT) for name in ("gains_db", "band_deltas")),
    ],
    align=True,
)


@realtime_kernel
def predict_gains(configs: np.ndarray, weights: Floats, states: np.ndarray, power: Floats, out: Floats) -> None:
    """Write the gains in dB for `power` (stft_frames, channels, bins) to `out` (stft_frames, bands).

    The frames between two steps of the network repeat the previous gains.
    """
    config, state = configs[0], states[0]
    network_power = make_view(state.network_power, (1, config.network_bin_count), np.float32)
    normalized_gains = state.normalized_gains[: config.band_count]
    for t in range(power.shape[0]):
        if state.frame_index % config.frames_per_step == 0:
            lower_bin_indices = config.lower_bin_indices[: config.network_bin_count]
            interpolate_power(power[t : t + 1], lower_bin_indices, config.bin_weights[:], network_power)
            state.input_peak = normalize_peak(
                network_power[0],
                state.input_peak,
                config.input_release_factor,
                config.min_input_peak,
                config.max_input_peak,
                config.max_boost,
            )
            run_network(weights, network_power[0], state, normalized_gains)
            state.step_index += 1
            if state.step_index % _STATE_CLIP_INTERVAL == 0:
                # Cell states can grow without bound in a long silence, and a NaN would mute the output permanently.
                clip_network_state(state, config.state_bound)
        state.frame_index += 1
        for band in range(normalized_gains.size):
            out[t, band] = normalized_gains[band] * config.max_gain_db


@realtime_kernel
def process_block(
    configs: np.ndarray,
    weights: Floats,
    states: np.ndarray,
    buffers: Floats,
    audio: Floats,
    target_strength: float,
    out: Floats,
) -> None:
    """Protect finite `audio` (samples, channels) of any length into `out`, which may be the same array."""
    config, state = configs[0], states[0]
    channel_count, bin_count = config.channel_count, config.bin_count
    hop_length, frame_length, fft_length = config.hop_length, config.frame_length, config.fft_length

    input_buffer = make_view(buffers[0], (frame_length + hop_length, channel_count), np.float32)
    output_buffer = make_view(buffers[1], (2 * hop_length, channel_count), np.float32)
    overlap = make_view(buffers[2], (hop_length, channel_count), np.float32)
    frames = make_view(buffers[3], (1, channel_count, fft_length), np.float32)
    spectra = make_view(buffers[4], (1, channel_count, fft_length // 2 + 1), np.complex64)
    channel_spectra = spectra[0]
    fft_scratch = make_view(buffers[5], (fft_length // 2,), np.complex64)
    zero_peaks = buffers[6]
    power = make_view(state.power, (1, channel_count, bin_count), np.float32)
    threshold = make_view(state.threshold, (1, channel_count, bin_count), np.float32)
    reference_powers = make_view(state.reference_powers, (1, channel_count), np.float32)
    bound = make_view(state.bound, (1, bin_count), np.float32)
    gains_db = make_view(state.gains_db, (1, config.band_count), np.float32)
    delay_line = make_view(state.delay_line, (1, channel_count), np.float32)
    twiddles, table_rows = config.twiddles[:fft_length], config.masking_tables
    tables = MaskingTables(table_rows[0], table_rows[1], table_rows[2], table_rows[3])
    scratch = ScratchBuffers(state.peak_bins[:], state.peak_powers[:], state.masker_powers[:])

    for hop_index in range((len(audio) + hop_length - 1) // hop_length):  # At most one frame ends in each hop.
        start, end = hop_index * hop_length, (hop_index + 1) * hop_length
        pending_count, output = state.pending_sample_count, out[start:end]
        frame_count, output_start = begin_block(audio[start:end], frame_length, hop_length, pending_count, input_buffer)
        if frame_count:
            extract_windowed_frames(input_buffer, config.analysis_window[:frame_length], hop_length, frames)
            for channel in range(channel_count):
                compute_rfft(frames[0, channel], twiddles, fft_scratch, channel_spectra[channel])

            compute_spectral_power(channel_spectra, power[0])
            state.playback_peak = track_peak(
                power, state.playback_peak, config.playback_release_factor, config.min_playback_peak, reference_powers
            )
            compute_masking_threshold(power[0], reference_powers[0], tables, scratch, threshold[0])
            compute_perturbation_bound(power, threshold, config.margin, bound)

            predict_gains(configs, weights, states, power, gains_db)
            state.strength = apply_gains(
                gains_db,
                config.max_gain_db,
                config.lower_band_indices[:bin_count],
                config.band_weights[:],
                bound,
                state.strength,
                target_strength,
                config.max_strength_step,
                state.band_deltas[: config.band_count],
                spectra,
            )

            for channel in range(channel_count):
                compute_irfft(channel_spectra[channel], twiddles, fft_scratch, frames[0, channel])
            synthesis_start = frame_length - 2 * hop_length
            overlap_add(frames, synthesis_start, config.synthesis_window[:], overlap, output_buffer[output_start:])
        state.pending_sample_count = end_block(
            frame_length, hop_length, pending_count, input_buffer, output_buffer, output
        )
        state.write_index, state.gain_reduction = limit_peaks(
            output,
            zero_peaks,
            config.ceiling,
            config.limiter_release_factor,
            delay_line,
            state.scheduled_reductions[:],
            state.write_index,
            state.gain_reduction,
            output,
        )
