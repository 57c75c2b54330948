import numpy as np
import pytest
import scipy.signal

from streamguard.research.evaluation.channels import TRANSFORMS, apply_vocoder, restore_spectrum
from streamguard.scoring.quality import compute_loudness_lufs, compute_stoi


@pytest.mark.parametrize("channel", ["opus", "mp3", "master", "call", "phone"])
def test_channel_alters_speech_and_preserves_alignment(speech, channel):
    clip = speech[:40_000]
    output = TRANSFORMS[channel](clip)
    assert (output.shape, output.dtype) == (clip.shape, np.float32)
    lag = scipy.signal.correlate(output, clip).argmax() - (len(clip) - 1)
    assert abs(lag) <= 2
    assert 0.85 < compute_stoi(clip, output) < 1
    if channel == "master":
        assert compute_loudness_lufs(output) == pytest.approx(-16, abs=1)
    if channel == "phone":
        assert np.abs(np.fft.rfft(output))[11_000:].max() < 0.1


def test_vocoder_preserves_intelligibility_and_level(speech):
    clip = speech[:48_000]
    resynthesized = apply_vocoder(clip)
    assert compute_stoi(clip, resynthesized) > 0.93
    assert resynthesized.std() == pytest.approx(clip.std(), rel=0.1)


def test_restore_spectrum_inverts_static_filter(speech):
    filtered = scipy.signal.filtfilt([1, 0.3], [1], speech).astype(np.float32)
    assert np.std(restore_spectrum(filtered, speech) - speech) < 0.05 * np.std(filtered - speech)
