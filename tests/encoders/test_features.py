import numpy as np
import pytest
import torch

from streamguard.encoders.config import FrontEndConfig
from streamguard.encoders.features.front_ends import KaldiFbank
from streamguard.encoders.features.spectra import compute_power_spectrum, frame_signal
from tests.support.kaldi_reference import compute_kaldi_fbank


@pytest.mark.parametrize(("window", "scale"), [("povey", 1), ("hamming", 32768)])
def test_fbank_matches_kaldi(speech, window, scale):
    front_end = KaldiFbank(FrontEndConfig(kind="fbank", window=window, scale=scale, subtract_mean=False))
    actual = front_end(torch.from_numpy(speech)[None])[0]
    np.testing.assert_allclose(actual, compute_kaldi_fbank(speech, window, scale), atol=0.01)


@pytest.mark.parametrize(("frame_length", "hop_length", "fft_length"), [(8, 4, 8), (10, 4, 16), (6, 6, 9)])
def test_power_spectrum_has_correct_values_and_gradient(frame_length, hop_length, fft_length):
    def compute_power(signal):
        return compute_power_spectrum(frame_signal(signal, frame_length, hop_length), fft_length)

    signal = torch.randn(2, 37, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(compute_power, signal)
    expected = torch.fft.rfft(signal.unfold(1, frame_length, hop_length), fft_length).abs() ** 2
    torch.testing.assert_close(compute_power(signal), expected)
