"""The shaper's inner loops: buffering, framing, the perturbation bound, band gains and overlap-add."""

import math

import numpy as np

from streamguard_kernels.jit import Complexes, Floats, Ints, make_view, realtime_kernel, subroutine


@realtime_kernel
def compute_perturbation_bound(power: Floats, threshold: Floats, margin: float, out: Floats) -> None:
    """Compute the largest relative amplitude change whose power stays below `threshold * margin` in every channel.

    Args:
        power, threshold: (stft_frames, channels, bins).
        out: (stft_frames, bins), receives values of at most 10.
    """
    epsilon = np.float32(1e-30)
    for t in range(power.shape[0]):
        row = out[t]
        for k in range(row.size):
            row[k] = 100
        for channel in range(power.shape[1]):
            for k in range(row.size):
                row[k] = min(row[k], np.float32(margin) * threshold[t, channel, k] / (power[t, channel, k] + epsilon))
        for k in range(row.size):
            row[k] = math.sqrt(row[k])


@realtime_kernel
def apply_gains(
    gains_db: Floats,
    max_gain_db: float,
    lower_band_indices: Ints,
    weights: Floats,
    bound: Floats,
    strength: float,
    target_strength: float,
    max_strength_step: float,
    deltas: Floats,
    spectra: Complexes,
) -> float:
    """Scale each bin by the gain interpolated between its two bands, clipped to 1 ± `bound`.

    Args:
        gains_db: (stft_frames, bands), clipped to ±`max_gain_db`. A non-finite gain mutes its frame.
        lower_band_indices: (bins,), the band below each bin.
        weights: (bins, 2), the weights of that band and the next.
        bound: (stft_frames, bins).
        strength: Multiplies `gains_db` and `bound`. Each frame moves it `max_strength_step` toward `target_strength`.
        deltas: (bands,), working memory for each band's linear gain minus 1.
        spectra: (stft_frames, channels, fft_bins), of which the first bins are modified in place.

    Returns:
        The updated `strength`.
    """
    for t in range(spectra.shape[0]):
        strength = min(max(target_strength, strength - max_strength_step), strength + max_strength_step)
        is_finite = True
        for band in range(deltas.size):
            is_finite &= math.isfinite(gains_db[t, band])
            gain_db = min(max(gains_db[t, band] * strength, -max_gain_db), max_gain_db)
            deltas[band] = math.exp(gain_db * math.log(10) / 20) - 1
        for k in range(lower_band_indices.size):
            delta = weights[k, 0] * deltas[lower_band_indices[k]] + weights[k, 1] * deltas[lower_band_indices[k] + 1]
            max_delta = bound[t, k] * np.float32(strength)
            gain = np.float32(1) + min(max(delta, -max_delta), max_delta)
            for channel in range(spectra.shape[1]):
                spectra[t, channel, k] *= gain
        for channel in range(0 if is_finite else spectra.shape[1]):
            for k in range(spectra.shape[2]):
                spectra[t, channel, k] = 0
    return strength


@subroutine
def _copy_samples(source: Floats, target: Floats) -> None:
    """Copy `source` (samples, channels) to the start of `target`, which may overlap it from below."""
    source_values = make_view(source, (source.size,), np.float32)
    target_values = make_view(target, (source.size,), np.float32)
    for n in range(source.size):
        target_values[n] = source_values[n]


@realtime_kernel
def begin_block(
    audio: Floats, frame_length: int, hop_length: int, pending_count: int, input_buffer: Floats
) -> tuple[int, int]:
    """Append `audio` (samples, channels) to `input_buffer` (frame_length + max_samples, channels).

    Args:
        pending_count: The number of buffered samples of an incomplete hop.

    Returns:
        The number of complete frames in `input_buffer`, and the index in the output buffer for their synthesis.
    """
    _copy_samples(audio, input_buffer[frame_length - hop_length + pending_count :])
    return (pending_count + len(audio)) // hop_length, hop_length - 1 - pending_count


@realtime_kernel
def end_block(
    frame_length: int, hop_length: int, pending_count: int, input_buffer: Floats, output_buffer: Floats, out: Floats
) -> int:
    """Move the output of the block of `begin_block` to `out`, drop the consumed input, and return `pending_count`.

    Args:
        output_buffer: (hop_length + max_samples, channels).
    """
    consumed_count = (pending_count + len(out)) // hop_length * hop_length
    pending_count += len(out) - consumed_count
    if consumed_count:
        _copy_samples(input_buffer[consumed_count:][: frame_length - hop_length + pending_count], input_buffer)
    _copy_samples(output_buffer[: len(out)], out)
    _copy_samples(output_buffer[len(out) :][: hop_length - 1 - pending_count], output_buffer)
    return pending_count


@realtime_kernel
def extract_windowed_frames(audio: Floats, window: Floats, hop_length: int, out: Floats) -> None:
    """Write windowed frames of `audio` (samples, channels), zero-padded, to `out` (stft_frames, channels, length)."""
    for t in range(out.shape[0]):
        for channel in range(out.shape[1]):
            samples = audio[t * hop_length :, channel]
            for n in range(window.size):
                out[t, channel, n] = samples[n] * window[n]
            for n in range(window.size, out.shape[2]):
                out[t, channel, n] = 0


@realtime_kernel
def overlap_add(frames: Floats, start: int, window: Floats, overlap: Floats, out: Floats) -> None:
    """Window two hops of each frame from index `start`, and add the first to the previous frame's second.

    Args:
        frames: (stft_frames, channels, fft_length).
        window: (2 * hop_length,).
        overlap: (hop_length, channels), the previous frame's second hop. Keep it between calls.
        out: (stft_frames * hop_length, channels).
    """
    hop_length = overlap.shape[0]
    for t in range(frames.shape[0]):
        for channel in range(frames.shape[1]):
            samples = frames[t, channel, start:]
            for n in range(hop_length):
                out[t * hop_length + n, channel] = overlap[n, channel] + samples[n] * window[n]
                overlap[n, channel] = samples[hop_length + n] * window[hop_length + n]
