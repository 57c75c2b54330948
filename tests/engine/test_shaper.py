import numpy as np
import pytest
import torch

from streamguard.adversarial.differentiable_shaper import DifferentiableShaper
from streamguard.audio.arrays import resample
from streamguard.config.preset import ShapingConfig
from streamguard.engine.masking import PerturbationBound, analyze_clip, compute_peak_power
from streamguard.engine.processor import render
from streamguard.engine.shaper import PrecomputedGains, Shaper
from streamguard.engine.stft import StftConfig
from tests.support.masking_reference import compute_reference_threshold_db
from tests.support.signals import make_noise

SHAPING = ShapingConfig(hop_ms=16, bands=32, max_gain_db=6, margin_db=-1)


def make_random_gains(audio, sample_rate, shaping=SHAPING):
    stft_frame_count = StftConfig(sample_rate, shaping).count_frames(len(audio))
    return np.random.default_rng(0).uniform(-9, 9, (stft_frame_count, shaping.bands)).astype(np.float32)


def render_gains(audio, sample_rate, gains_db, shaping=SHAPING):
    stft = StftConfig(sample_rate, shaping)
    peak_power = compute_peak_power(stft, stft.compute_spectra(audio))
    return render(Shaper(shaping, PrecomputedGains(gains_db), peak_power=peak_power), audio, sample_rate)


def test_shaper_matches_reference_implementation(speech):
    audio = speech[8000:16_192]
    gains_db, band_hz = make_random_gains(audio, 16_000), StftConfig(16_000, SHAPING).band_hz
    window, frequency_hz = np.sin(np.pi * (np.arange(512) + 0.5) / 512), np.fft.rfftfreq(512, 1 / 16_000)
    padded = np.pad(audio.astype(float), 256)
    spectra = np.array([np.fft.rfft(padded[t * 256 :][:512] * window) for t in range(len(gains_db))])
    psd_db = 96 + 20 * np.log10(np.abs(spectra) / np.abs(spectra).max())
    expected = np.zeros_like(padded)
    for t, spectrum in enumerate(spectra):
        threshold_db = compute_reference_threshold_db(psd_db[t], frequency_hz)
        bound = 10 ** ((threshold_db + SHAPING.margin_db - psd_db[t]) / 20)
        band_gains = 10 ** (gains_db[t].clip(-6, 6) / 20)
        bin_gains = np.interp(frequency_hz, band_hz, band_gains).clip(1 - bound, 1 + bound)
        expected[t * 256 :][:512] += np.fft.irfft(spectrum * bin_gains) * window
    np.testing.assert_allclose(render_gains(audio[:, None], 16_000, gains_db)[:, 0], expected[256:-256], atol=1e-4)


@pytest.mark.parametrize(("sample_rate", "hop_ms"), [(16_000, 16), (16_000, 4), (44_100, 10)])
def test_differentiable_shaper_matches_shaper(speech, sample_rate, hop_ms):
    shaping = SHAPING.model_copy(update={"hop_ms": hop_ms})
    audio = resample(np.stack([speech[:20_001], speech[30_000:50_001]], axis=1), 16_000, sample_rate)
    gains_db = make_random_gains(audio, sample_rate, shaping)
    stft = StftConfig(sample_rate, shaping)
    spectra, bound = analyze_clip(audio, stft, shaping.margin_db)
    torch_shaper = DifferentiableShaper(
        stft, shaping, spectra.swapaxes(0, 1), bound[None], len(audio), torch.device("cpu")
    )
    actual = torch_shaper(torch_shaper.compute_perturbation(torch.from_numpy(gains_db))).T
    expected = render_gains(audio, sample_rate, gains_db, shaping)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.abs(expected - audio).max() > 0.01


def test_channels_share_gains_and_the_lowest_bound(speech):
    panned = speech[:16_000, None] * np.float32([1, 0.25])
    output = render_gains(panned, 16_000, make_random_gains(panned, 16_000))
    np.testing.assert_allclose(output[:, 1], output[:, 0] / 4, atol=1e-6)

    stft = StftConfig(16_000, SHAPING)
    stereo_spectra = stft.compute_spectra(np.stack([speech[:16_000], speech[16_000:32_000]], axis=1))
    stereo_bound, left_bound, right_bound = (
        PerturbationBound(stft, 0, *spectra.shape[:2], peak_power=1.0).compute_bound(spectra.copy())[1]
        for spectra in (stereo_spectra, stereo_spectra[:, :1], stereo_spectra[:, 1:])
    )
    np.testing.assert_array_equal(stereo_bound, np.minimum(left_bound, right_bound))


def test_frequencies_above_9_khz_are_unchanged():
    audio = make_noise(48_000)
    perturbation = render_gains(audio, 48_000, make_random_gains(audio, 48_000)) - audio
    magnitudes = np.abs(np.fft.rfft(perturbation[:, 0] * np.hanning(48_000)))
    assert magnitudes[9500:].mean() < 1e-3 * magnitudes[:8000].mean()


@pytest.mark.parametrize("gains_db", [np.full((99, 32), np.nan), np.full((99, 32), np.inf), np.zeros((0, 32))])
def test_missing_or_non_finite_gains_produce_silence(gains_db):
    assert not render_gains(make_noise(8000), 16_000, np.float32(gains_db)).any()
