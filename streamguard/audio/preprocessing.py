"""Level normalization and silence trimming. Every `waveform` is mono (samples,) at 16 kHz."""

import numpy as np
import webrtcvad

from streamguard.config.constants import ENCODER_SAMPLE_RATE

WEBRTC_FRAME_LENGTH = 480  # 30 ms
MIN_NORMAL_RMS, MAX_NORMAL_RMS = 10 ** (-30 / 20), 10 ** (-12 / 20)
SILENT_RMS = 10 ** (-90 / 20)  # one quantization step of 16-bit audio
MIN_SIGNAL_RMS = 10 ** (-135 / 20)  # the noise floor of 24-bit audio, with a margin
_AGC_TARGET_RMS = 10 ** (-26 / 20)
_AGC_RADIUS_FRAMES = 20  # 0.6 s
_TRIM_HOP_LENGTH, _TRIM_FRAME_HOPS, _TRIM_MIN_POWER = 512, 4, 1e-10  # librosa's defaults


def compute_boost_gain(waveform: np.ndarray) -> float:
    """Return the gain that raises `waveform` to an RMS of -30 dBFS, or 1 if it is louder or all zeros."""
    rms = float(np.sqrt(np.mean(np.square(waveform), dtype=np.float64))) if waveform.size else 0.0
    return MIN_NORMAL_RMS / rms if 0 < rms < MIN_NORMAL_RMS else 1.0


def normalize_level(waveform: np.ndarray) -> np.ndarray:
    """Return `waveform` scaled to an RMS between -30 and -12 dBFS, because embeddings depend on level."""
    rms = float(np.sqrt(np.mean(np.square(waveform, dtype=np.float64))))
    return waveform * np.float32(np.clip(rms, MIN_NORMAL_RMS, MAX_NORMAL_RMS) / rms) if rms > 0 else waveform


def compute_webrtc_vad_mask(waveform: np.ndarray, *, aggressiveness: int = 3) -> np.ndarray:
    """Return a speech mask with one entry for each complete 30 ms frame. Pauses of up to 180 ms count as speech.

    Args:
        aggressiveness: the WebRTC VAD mode, from 0 to 3. With 3, this is the mask by which Resemblyzer trims silence.
    """
    frame_count = len(waveform) // WEBRTC_FRAME_LENGTH
    if not frame_count:
        return np.zeros(0, bool)
    frames = waveform[: frame_count * WEBRTC_FRAME_LENGTH].reshape(frame_count, WEBRTC_FRAME_LENGTH)
    pcm_frames = np.round(np.clip(frames, -1, 1) * 32767).astype(np.int16)
    vad = webrtcvad.Vad(aggressiveness)
    raw_mask = [vad.is_speech(frame.tobytes(), ENCODER_SAMPLE_RATE) for frame in pcm_frames]
    smoothed_mask = np.convolve(raw_mask, np.ones(8))[4 : 4 + frame_count] > 4  # a majority of 8 frames
    return np.convolve(smoothed_mask, np.ones(7))[3 : 3 + frame_count] > 0  # dilation by 3 frames on each side


def normalize_and_trim(waveform: np.ndarray) -> np.ndarray:
    """Apply Resemblyzer's preprocessing: boost to -30 dBFS, then remove non-speech frames unless all are."""
    boosted = waveform * np.float32(compute_boost_gain(waveform))
    speech_indices = np.flatnonzero(np.repeat(compute_webrtc_vad_mask(boosted), WEBRTC_FRAME_LENGTH))
    return np.asarray(boosted[speech_indices] if len(speech_indices) else boosted)


def apply_agc(waveform: np.ndarray) -> np.ndarray:
    """Return a copy of `waveform` with automatic gain control (AGC), so that a VAD also detects quiet speech."""
    frames = _split_frames(waveform)
    frame_levels = np.pad(frames.std(axis=1), _AGC_RADIUS_FRAMES, "edge")
    level_windows = np.lib.stride_tricks.sliding_window_view(frame_levels, 2 * _AGC_RADIUS_FRAMES + 1)
    local_rms = np.sqrt(np.mean(level_windows**2, axis=1))
    gains = _AGC_TARGET_RMS / np.maximum(local_rms, MIN_SIGNAL_RMS)
    return np.asarray((frames * gains[:, None]).reshape(-1)[: len(waveform)], np.float32)


def trim_silence(waveform: np.ndarray, range_db: float) -> np.ndarray:
    """Remove the leading and trailing frames whose power is more than `range_db` below the maximum."""
    power = np.square(_split_frames(waveform)).mean(axis=1)
    return _trim_to_active_frames(waveform, power, WEBRTC_FRAME_LENGTH, range_db)


def trim_ends(waveform: np.ndarray, range_db: float) -> np.ndarray:
    """`trim_silence` with the centered, overlapping frames of `librosa.effects.trim`, whose result this equals."""
    frame_length = _TRIM_FRAME_HOPS * _TRIM_HOP_LENGTH
    squares = np.pad(np.square(waveform), frame_length // 2)
    frames = np.lib.stride_tricks.sliding_window_view(squares, frame_length)[::_TRIM_HOP_LENGTH]
    return _trim_to_active_frames(
        waveform, np.maximum(frames.mean(axis=1), _TRIM_MIN_POWER), _TRIM_HOP_LENGTH, range_db
    )


def _trim_to_active_frames(waveform: np.ndarray, power: np.ndarray, hop_length: int, range_db: float) -> np.ndarray:
    active_indices = np.flatnonzero(power >= power.max() * 10 ** (-range_db / 10))
    return waveform[active_indices[0] * hop_length : (active_indices[-1] + 1) * hop_length]


def _split_frames(waveform: np.ndarray) -> np.ndarray:
    """Reshape `waveform` to (frames, WEBRTC_FRAME_LENGTH), padding the last frame with zeros."""
    return np.pad(waveform, (0, -len(waveform) % WEBRTC_FRAME_LENGTH)).reshape(-1, WEBRTC_FRAME_LENGTH)
