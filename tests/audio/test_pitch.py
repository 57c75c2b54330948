import numpy as np
import pytest

from streamguard.audio.pitch import estimate_f0, normalize_log_f0
from tests.support.signals import make_noise


@pytest.mark.parametrize("expected_hz", [70, 123, 220, 440])
def test_f0_is_found_in_harmonic_tone_and_not_in_noise_or_silence(expected_hz):
    harmonics = (np.sin(2 * np.pi * order * expected_hz * np.arange(8000) / 16_000) / order for order in range(1, 9))
    tone = sum(harmonics).astype(np.float32) / 9
    f0_hz = estimate_f0(np.concatenate([tone, make_noise(8000)[:, 0], np.zeros(8000, np.float32)]), 160)
    np.testing.assert_allclose(f0_hz[5:45], expected_hz, rtol=0.005)
    assert len(f0_hz) == 151
    assert not f0_hz[55:].any()


def test_normalized_log_f0_is_invariant_to_f0_range(speech):
    f0_hz = estimate_f0(speech, 256)
    np.testing.assert_allclose(normalize_log_f0(f0_hz), normalize_log_f0(0.1 * f0_hz**1.3), atol=1e-3)
