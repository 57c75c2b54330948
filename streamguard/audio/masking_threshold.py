"""Offline computation of the psychoacoustic masking threshold of a clip."""

from typing import Literal

import numpy as np
import scipy.fft
from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import convert_to_float32, pad_or_trim, validate_array
from streamguard.engine.masking import MaskingModel
from streamguard.errors import UsageError

_BATCH_SAMPLE_COUNT = 1 << 17  # over all frames and channels. A batch of this size fits in the CPU cache.
_MIN_FRAME_LENGTH = 16


def make_hann_window(length: int) -> Floats:
    """Return a periodic Hann window, scaled so that a full-scale sine has power 1."""
    window = np.hanning(length + 1)[:-1]
    return np.asarray(window * 2 / window.sum(), np.float32)


def _count_batch_frames(frame_length: int, channel_count: int) -> int:
    return max(_BATCH_SAMPLE_COUNT // (frame_length * channel_count), 1)


def compute_power_spectrogram(audio: np.ndarray, frame_length: int, hop_length: int) -> Floats:
    """Return the power (stft_frames, channels, bins) of `audio` (samples, channels), floats or integers.

    Frames use `make_hann_window`, and the first starts at sample 0. Audio shorter than a frame is zero-padded.
    """
    padded = pad_or_trim(audio, frame_length) if len(audio) < frame_length else audio
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_length, axis=0)[::hop_length]
    window = make_hann_window(frame_length)
    power = np.empty((*frames.shape[:2], frame_length // 2 + 1), np.float32)
    batch_frame_count = _count_batch_frames(frame_length, audio.shape[1])
    for start in range(0, len(frames), batch_frame_count):
        batch = slice(start, start + batch_frame_count)
        spectra = scipy.fft.rfft(convert_to_float32(frames[batch]) * window)
        power[batch] = spectra.real**2 + spectra.imag**2
    return power


def masking_threshold(
    audio: ArrayLike,
    sample_rate: int,
    *,
    frame_length: int = 512,
    hop_length: int = 128,
    level: Literal["clip", "causal"] = "clip",
) -> Floats:
    """Compute the level under which a perturbation of each STFT bin is inaudible (Voice Guard, Appendix A).

    Args:
        audio: floats with full scale 1, int16 or int32, of shape (samples,) or (samples, channels).
        sample_rate: in Hz.
        frame_length: in samples. Frames are Hann-windowed, and the first starts at sample 0.
        hop_length: in samples.
        level: the reference that is assumed to play at 96 dB SPL. "clip" is the peak bin power of the whole clip.
            "causal" is the running peak, which decays slowly.

    Returns:
        The predicted threshold in dB relative to a full-scale sine, of shape (stft_frames, bins) for 1-D `audio`
        and (stft_frames, bins, channels) otherwise.

    Raises:
        UsageError: if `frame_length`, `hop_length` or `level` is invalid.
        AudioError: if `audio` or `sample_rate` is not supported.
    """
    if frame_length < _MIN_FRAME_LENGTH:
        raise UsageError(f"frame_length must be at least {_MIN_FRAME_LENGTH}, got {frame_length}")
    if hop_length < 1:
        raise UsageError(f"hop_length must be at least 1, got {hop_length}")
    if level not in ("clip", "causal"):
        raise UsageError(f"level must be 'clip' or 'causal', got {level!r}")
    power = compute_power_spectrogram(validate_array(audio, sample_rate), frame_length, hop_length)
    channel_count = power.shape[1]
    batch_frame_count = _count_batch_frames(frame_length, channel_count)
    model = MaskingModel(
        np.fft.rfftfreq(frame_length, 1 / sample_rate),
        hop_s=hop_length / sample_rate,
        full_scale_power=1,
        max_shape=(batch_frame_count, channel_count),
        peak_power=float(power.max()) if level == "clip" else None,
    )
    threshold_db = power  # Overwritten batch by batch, so that only one array has the size of the result.
    for start in range(0, len(power), batch_frame_count):
        batch = slice(start, start + batch_frame_count)
        threshold_db[batch] = 10 * np.log10(model.compute_threshold(power[batch]))
    return threshold_db[:, 0] if np.ndim(audio) == 1 else threshold_db.transpose(0, 2, 1)
