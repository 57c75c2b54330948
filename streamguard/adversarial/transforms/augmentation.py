"""Data augmentation that simulates session variability: speed, reverberation, noise, microphone response and level."""

import numpy as np
import scipy.fft
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE

_RIR_LENGTH = 4000  # As many samples are read before the clip, so that it contains their reverberation.
_EQ_LOG_FREQUENCIES = np.log([60, 150, 350, 750, 1500, 3000, 5000, 8000])
_REVERBERATION_PROBABILITY, _NOISE_PROBABILITY, _LOWPASS_PROBABILITY = 0.35, 0.5, 0.15


def augment_speech(speech: Floats, sample_count: int, rng: np.random.Generator, log_speed_std: float = 0.03) -> Floats:
    """Return a randomly augmented excerpt (sample_count,) at an RMS level between -42 and -16 dBFS.

    Args:
        speech: Mono at 16 kHz. The excerpt starts at a random sample and wraps around the end.
        sample_count: The length of the result.
        rng: The source of all random values. The noise and the impulse responses are synthetic.
        log_speed_std: The standard deviation of the logarithm of the playback speed, which also shifts the pitch.
    """
    speed = float(np.exp(rng.normal(0, log_speed_std)))
    total_length = sample_count + _RIR_LENGTH
    start = rng.integers(len(speech))
    excerpt = speech.take(start + np.arange(int(total_length * speed) + 9), mode="wrap")
    excerpt = resample(excerpt, ENCODER_SAMPLE_RATE * speed, ENCODER_SAMPLE_RATE)[:total_length]

    fft_length = scipy.fft.next_fast_len(total_length, real=True)
    frequency_hz = np.fft.rfftfreq(fft_length, 1 / ENCODER_SAMPLE_RATE)
    spectrum = scipy.fft.rfft(excerpt, fft_length)
    if rng.random() < _REVERBERATION_PROBABILITY:
        spectrum *= scipy.fft.rfft(_sample_rir(rng), fft_length)
    if rng.random() < _NOISE_PROBABILITY:
        noise = scipy.fft.rfft(rng.standard_normal(fft_length, np.float32)) * _sample_eq_gains(frequency_hz, 5, rng)
        noise *= (1 + frequency_hz / 150) ** -rng.uniform(0, 1)
        snr_db = rng.uniform(10, 40)
        spectrum += noise * (np.linalg.norm(spectrum) / np.linalg.norm(noise) * 10 ** (-snr_db / 20))
    spectrum *= _sample_eq_gains(frequency_hz, rng.uniform(0, 4), rng)
    if rng.random() < _LOWPASS_PROBABILITY:
        cutoff_hz = rng.uniform(3500, 7500)
        spectrum /= 1 + (frequency_hz / cutoff_hz) ** 40

    clip = scipy.fft.irfft(spectrum, fft_length)[_RIR_LENGTH:total_length]
    target_rms = 10 ** (rng.uniform(-42, -16) / 20)
    return np.asarray(clip * (target_rms / (clip.std() + 1e-9)), np.float32)


def _sample_rir(rng: np.random.Generator) -> np.ndarray:
    """Return a room impulse response: a direct path followed by exponentially decaying noise."""
    rt60_s, direct_to_reverberant_db = rng.uniform(0.1, 0.6), rng.uniform(0, 15)
    decay = 1000 ** -(np.arange(_RIR_LENGTH) / ENCODER_SAMPLE_RATE / rt60_s)
    rir = rng.standard_normal(_RIR_LENGTH) * decay
    rir[0] = np.linalg.norm(rir) * 10 ** (direct_to_reverberant_db / 20)
    return rir.astype(np.float32)


def _sample_eq_gains(frequency_hz: np.ndarray, std_db: float, rng: np.random.Generator) -> np.ndarray:
    """Return the linear gain of a smooth random equalizer at each of `frequency_hz`."""
    log_gains = rng.normal(0, std_db * np.log(10) / 20, len(_EQ_LOG_FREQUENCIES))
    return np.asarray(np.exp(np.interp(np.log(frequency_hz + 1), _EQ_LOG_FREQUENCIES, log_gains)))
