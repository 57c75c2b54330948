import numpy as np
import pytest

import streamguard
from streamguard.audio.arrays import resample
from streamguard.audio.masking_threshold import compute_power_spectrogram
from tests.support.masking_reference import compute_reference_threshold_db
from tests.support.signals import make_noise


@pytest.mark.parametrize(("sample_rate", "frame_length"), [(8000, 256), (16_000, 512), (48_000, 2048), (192_000, 4096)])
def test_threshold_matches_reference_implementation(speech, sample_rate, frame_length):
    audio = resample(speech[:32_000], 16_000, sample_rate)
    power = compute_power_spectrogram(audio[:, None], frame_length, 2 * frame_length)[:, 0]
    psd_db = 10 * np.log10(power.astype(float) + 1e-30)
    frequency_hz, offset_db = np.fft.rfftfreq(frame_length, 1 / sample_rate), 96 - psd_db.max()
    expected = [compute_reference_threshold_db(frame + offset_db, frequency_hz) - offset_db for frame in psd_db]
    actual = streamguard.masking_threshold(audio, sample_rate, frame_length=frame_length, hop_length=2 * frame_length)
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_causal_level_ignores_later_frames_and_equals_clip_level_at_peak(speech):
    quiet_then_loud = np.concatenate([speech[:16_000] / 100, speech[:16_000]])
    causal_db = streamguard.masking_threshold(quiet_then_loud, 16_000, level="causal")
    prefix_db = streamguard.masking_threshold(quiet_then_loud[:16_000], 16_000, level="causal")
    clip_level_db = streamguard.masking_threshold(quiet_then_loud, 16_000)
    np.testing.assert_allclose(causal_db[: len(prefix_db)], prefix_db, atol=1e-3)
    assert np.abs(clip_level_db[: len(prefix_db)] - prefix_db).max() > 20
    peak_index = compute_power_spectrogram(quiet_then_loud[:, None], 512, 128).max(axis=(1, 2)).argmax()
    np.testing.assert_allclose(causal_db[peak_index], clip_level_db[peak_index], atol=1e-3)


@pytest.mark.parametrize(
    ("audio", "expected_shape"),
    [(np.zeros(1024), (5, 257)), (make_noise(10)[:, 0], (1, 257)), (make_noise(640, 2), (2, 257, 2))],
)
def test_threshold_is_finite_for_silent_short_and_stereo_input(audio, expected_shape):
    threshold_db = streamguard.masking_threshold(audio, 16_000)
    assert threshold_db.shape == expected_shape
    assert np.isfinite(threshold_db).all()
