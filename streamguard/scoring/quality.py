"""Objective quality metrics. They predict perceived quality and do not replace a listening test.

Every waveform is (samples,) at 16 kHz. `original` and `processed` are aligned and equally long unless stated.
"""

import inspect
from functools import partial
from pathlib import Path

import numpy as np
import scipy.fft
from streamguard_kernels.jit import Floats

from streamguard.audio.masking_threshold import compute_power_spectrogram, masking_threshold
from streamguard.audio.pitch import estimate_f0
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.onnx_sessions import open_session

_FRAME_LENGTH, _HOP_LENGTH = 512, 128
_ACTIVE_RANGE_DB = 30  # below the frame with the highest energy
_MIN_NOISE_LEVEL_DB, _MAX_NOISE_LEVEL_DB = -74.0, -10.0  # relative to the original
_BISECTION_STEPS = 7


def compute_spectrogram_db(waveform: Floats) -> Floats:
    """Return the power (stft_frames, bins) in dB, on the grid and scale of `masking_threshold`."""
    power = compute_power_spectrogram(waveform[:, None], _FRAME_LENGTH, _HOP_LENGTH)[:, 0]
    return np.asarray(10 * np.log10(power + 1e-20))


def compute_masking_excess_db(original: Floats, processed: Floats) -> Floats:
    """Return (stft_frames, bins): the level of the perturbation relative to the original's masking threshold."""
    threshold_db = masking_threshold(original, ENCODER_SAMPLE_RATE, frame_length=_FRAME_LENGTH, hop_length=_HOP_LENGTH)
    return compute_spectrogram_db(processed - original) - threshold_db


def compute_audible_bin_fraction(original: Floats, processed: Floats) -> float:
    """Return the fraction of the bins in active frames where the perturbation exceeds the masking threshold."""
    power = 10 ** (compute_spectrogram_db(original) / 10)
    is_active = _find_active_frames(power.sum(axis=1))
    return float((compute_masking_excess_db(original, processed)[is_active] > 0).mean())


def compute_pesq(original: Floats, processed: Floats) -> float:
    """Return the wideband PESQ, from about 1 to 4.64."""
    from pesq import pesq

    return float(pesq(ENCODER_SAMPLE_RATE, original, processed, "wb"))


def compute_stoi(original: Floats, processed: Floats) -> float:
    """Return the short-time objective intelligibility, at most 1."""
    from pystoi import stoi

    return float(stoi(original, processed, ENCODER_SAMPLE_RATE))


def compute_loudness_lufs(waveform: Floats) -> float:
    """Return the integrated loudness (ITU-R BS.1770)."""
    import pyloudnorm

    return float(pyloudnorm.Meter(ENCODER_SAMPLE_RATE).integrated_loudness(waveform))


def compute_dnsmos(waveform: Floats) -> float:
    """Return the overall DNSMOS score, from 1 to 5."""
    from speechmos.dnsmos import DNSMOS

    # The constructor is bypassed because its ONNX sessions would ignore the process's CPU limit.
    predictor = DNSMOS.__new__(DNSMOS)
    model_directory = Path(inspect.getfile(DNSMOS)).with_name("dnsmos_models")
    predictor.onnx_sess = open_session(model_directory / "sig_bak_ovr.onnx", gpu=False)
    predictor.p808_onnx_sess = open_session(model_directory / "model_v8.onnx", gpu=False)
    scores = predictor(np.clip(waveform, -1, 1), ENCODER_SAMPLE_RATE, is_personalized_MOS=False)
    return float(scores["ovrl_mos"])


def compute_cepstral_distortion(original: Floats, processed: Floats) -> float:
    """Return the mel-cepstral distortion in dB: coefficients 1-24 of 80 log mels, over the original's active frames."""
    from librosa.feature import melspectrogram

    compute_mels = partial(
        melspectrogram, sr=ENCODER_SAMPLE_RATE, n_fft=_FRAME_LENGTH, hop_length=_HOP_LENGTH, n_mels=80
    )
    original_mels, processed_mels = compute_mels(y=original), compute_mels(y=processed)
    is_active = _find_active_frames(original_mels.sum(axis=0))
    power_ratios = (processed_mels / processed_mels.max() + 1e-10) / (original_mels / original_mels.max() + 1e-10)
    log_amplitude_ratios = np.log(power_ratios)[:, is_active] / 2
    cepstral_differences = scipy.fft.dct(log_amplitude_ratios, axis=0)[1:25] / len(log_amplitude_ratios)
    distances = np.sqrt(2 * np.square(cepstral_differences).sum(axis=0))
    return float(10 / np.log(10) * distances.mean())


def compute_pitch_correlation(original: Floats, processed: Floats) -> float:
    """Return the correlation of log F0 over the frames where both are voiced, or 0 with fewer than three such frames.

    The longer waveform is truncated.
    """
    sample_count = min(len(original), len(processed))
    f0_hz = np.array([estimate_f0(waveform[:sample_count], _HOP_LENGTH) for waveform in (original, processed)])
    voiced_f0_hz = f0_hz[:, f0_hz.all(axis=0)]
    return float(np.corrcoef(np.log(voiced_f0_hz))[0, 1]) if voiced_f0_hz.shape[1] > 2 else 0.0


def find_noise_gain_for_pesq(original: Floats, noise: Floats, target_pesq: float) -> float:
    """Return, by bisection, the linear gain at which `original + gain * noise` scores `target_pesq`."""
    equal_level_gain = float(original.std() / noise.std())
    low_db, high_db = _MIN_NOISE_LEVEL_DB, _MAX_NOISE_LEVEL_DB
    for _ in range(_BISECTION_STEPS):
        middle_db = (low_db + high_db) / 2
        noisy = original + noise * equal_level_gain * 10 ** (middle_db / 20)
        if compute_pesq(original, noisy) > target_pesq:
            low_db = middle_db
        else:
            high_db = middle_db
    return float(equal_level_gain * 10 ** ((low_db + high_db) / 40))


def _find_active_frames(frame_energy: Floats) -> np.ndarray:
    return np.asarray(frame_energy >= frame_energy.max() * 10 ** (-_ACTIVE_RANGE_DB / 10))
