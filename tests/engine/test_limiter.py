import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamguard.audio.arrays import resample
from streamguard.engine.limiter import FULL_SCALE, Limiter
from streamguard.engine.processor import render
from tests.support.signals import make_noise


@given(seed=st.integers(0, 99), gain=st.floats(0.1, 100), look_ahead_ms=st.sampled_from([0, 2]))
def test_limiter_enforces_ceiling_with_one_gain_for_all_channels(seed, gain, look_ahead_ms):
    audio = make_noise(2000, 1, seed) * np.float32([gain, gain / 2])
    limited = render(Limiter(0.5, look_ahead_ms=look_ahead_ms), audio, 16_000)
    assert np.abs(limited).max() <= 0.5
    np.testing.assert_allclose(limited[:, 1], limited[:, 0] / 2, atol=1e-5)


def test_limiter_matches_reference_implementation():
    audio, ring_length, release_factor = make_noise(600)[:, 0] * 4, 33, np.exp(-1 / 320)
    required_reductions = np.pad((np.abs(audio) > 0.5) * (1 - 0.5 * FULL_SCALE / np.abs(audio)), ring_length - 1)
    ramp = 1 - np.arange(ring_length) / ring_length
    reduction, expected_gains = 0, []
    for n in range(len(audio) + ring_length - 1):
        reduction = max(reduction * release_factor, np.max(required_reductions[n : n + ring_length] * ramp))
        expected_gains.append(1 - reduction)
    limited = render(Limiter(0.5, look_ahead_ms=2), audio[:, None], 16_000)[:, 0]
    np.testing.assert_allclose(limited, audio * expected_gains[ring_length - 1 :], atol=1e-6)


def test_limiter_enforces_true_peak_ceiling():
    audio = resample(make_noise(48_000, 2) * 3, 30_000, 48_000)
    limited = render(Limiter(1, look_ahead_ms=2, true_peak_ceiling=0.5), audio, 48_000)
    assert 0.49 < np.abs(resample(limited, 48_000, 768_000)).max() < 0.503
