"""A control for recordings without an original: would unprotected speech match its speaker under this background?"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import scipy.fft
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import normalize_level
from streamguard.audio.reader import read_mono
from streamguard.audio.vad import VAD_FRAME_LENGTH, split_vad_frames
from streamguard.config.constants import BENCHMARK_SPEECH_PATH, ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder
from streamguard.scoring.segments import Segmentation

_CONTROL_LENGTH = 3 * ENCODER_SAMPLE_RATE
_FLOOR_QUANTILE = 0.1
_FLOOR_TO_MEAN = -1 / np.log(1 - _FLOOR_QUANTILE)  # The power of a noise bin is exponentially distributed.
_MAX_HARMFUL_SNR_DB = 15


def find_noise_limited_encoders(
    segmentation: Segmentation, waveforms: Floats, encoders: Sequence[Encoder]
) -> set[Encoder]:
    """Return the encoders that reject a synthetic voice once the chunk's background is added to it.

    `waveforms` (mixes, samples) are the restored mixes. Their rejection of the chunk is then no sign of protection.
    """
    noise_limited: set[Encoder] = set()
    for waveform, vad_mask in zip(waveforms, segmentation.vad_mask, strict=True):
        if not vad_mask.any():
            continue
        frames = split_vad_frames(waveform)[vad_mask] * np.hanning(VAD_FRAME_LENGTH)
        power = np.square(np.abs(scipy.fft.rfft(frames)))
        noise_power = np.minimum(_FLOOR_TO_MEAN * np.quantile(power, _FLOOR_QUANTILE, axis=0), power.mean(axis=0))
        snr = max(power.mean(axis=0).sum() / max(noise_power.sum(), 1e-30) - 1, 0.01)
        if 10 * np.log10(snr) < _MAX_HARMFUL_SNR_DB:
            speech, noise = _load_control_speech(), _synthesize_noise(noise_power)
            noisy = normalize_level(np.float32(np.sqrt(snr)) * speech / speech.std() + noise / noise.std())
            noise_limited |= {e for e in encoders if e.embed(noisy) @ e.embed(speech) < e.calibration.threshold}
    return noise_limited


@cache
def _load_control_speech() -> Floats:
    return normalize_level(read_mono(BENCHMARK_SPEECH_PATH)[:_CONTROL_LENGTH])


def _synthesize_noise(power: np.ndarray) -> Floats:
    white = scipy.fft.rfft(np.random.default_rng(0).standard_normal(_CONTROL_LENGTH))
    magnitudes = np.interp(np.linspace(0, 1, len(white)), np.linspace(0, 1, len(power)), np.sqrt(power))
    return np.asarray(scipy.fft.irfft(white * magnitudes), np.float32)
