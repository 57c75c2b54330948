import librosa
import numpy as np
import pytest

from streamguard.scoring import quality
from tests.support.signals import make_noise


def test_audible_bin_fraction_is_zero_for_identity_and_high_for_noise(speech):
    clip, noise = speech[:48_000], make_noise(48_000)[:, 0]
    assert quality.compute_audible_bin_fraction(clip, clip) == 0
    assert quality.compute_audible_bin_fraction(clip, clip + noise) > 0.9


def test_noise_gain_reaches_target_pesq(speech):
    clip, noise = speech[:48_000], make_noise(48_000)[:, 0]
    gain = quality.find_noise_gain_for_pesq(clip, noise, 3.5)
    assert quality.compute_pesq(clip, clip + noise * gain) == pytest.approx(3.5, abs=0.05)


def test_cepstral_distortion_ignores_gain_and_measures_known_ripple(speech):
    assert quality.compute_cepstral_distortion(speech, speech / 2) < 0.02
    noise = make_noise(32_000)[:, 0]
    normalized_mel = librosa.hz_to_mel(np.fft.rfftfreq(32_000, 1 / 16_000)) / librosa.hz_to_mel(8000)
    ripple_gains = np.exp(0.2 * np.cos(2 * np.pi * normalized_mel))
    rippled = np.fft.irfft(np.fft.rfft(noise) * ripple_gains).astype(np.float32)
    expected_db = 10 / np.log(10) * 2**0.5 * 0.2
    assert quality.compute_cepstral_distortion(noise, rippled) == pytest.approx(expected_db, rel=0.03)


def test_dnsmos_matches_speechmos(speech):
    from speechmos import dnsmos

    clip = speech[:80_000]
    assert quality.compute_dnsmos(clip) == pytest.approx(dnsmos.run(clip, 16_000)["ovrl_mos"], abs=1e-4)
