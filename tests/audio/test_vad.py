import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from streamguard.audio.vad import VoiceDetector
from streamguard.runtime import model_store
from tests.support.interference import SAMPLE_RATE, make_music, set_level
from tests.support.signals import make_noise

SAMPLE_COUNT = 6 * SAMPLE_RATE


def synthesize_singing(speech, slowdown_factor=3):
    """Slow the spectral envelopes of `speech` down, and excite them with a melody that has vibrato."""
    times = np.arange(SAMPLE_COUNT) / SAMPLE_RATE
    notes = np.convolve(np.repeat([0, 4, 7, 5, 2, 0], SAMPLE_RATE), np.hanning(1600) / 800, "same")
    phases = 2 * np.pi * np.cumsum(220 * 2 ** ((notes + 0.4 * np.sin(2 * np.pi * 5.5 * times)) / 12)) / SAMPLE_RATE
    source = sum(np.cos(harmonic * phases) for harmonic in range(1, 23))
    source_spectra = scipy.signal.stft(source, nperseg=512, noverlap=512 - 40 * slowdown_factor)[2]
    power = np.abs(scipy.signal.stft(speech, nperseg=512, noverlap=512 - 40)[2][:, : source_spectra.shape[1]]) ** 2
    envelopes = np.sqrt(scipy.ndimage.gaussian_filter1d(power, 3, axis=0))
    singing = scipy.signal.istft(source_spectra * envelopes, nperseg=512, noverlap=512 - 40 * slowdown_factor)[1]
    return set_level(singing[:SAMPLE_COUNT], -26)


@pytest.mark.parametrize(
    ("background", "level_db"),
    [(make_music(SAMPLE_COUNT), -15), (make_noise(SAMPLE_COUNT)[:, 0], -22)],
    ids=["music", "noise"],
)
def test_speech_under_loud_background_is_detected(speech, background, level_db):
    audio = set_level(speech[:SAMPLE_COUNT], -30) + set_level(background, level_db)
    assert VoiceDetector().detect_voice(audio).mean() > 0.95


def test_singing_is_detected(speech):
    assert VoiceDetector().detect_voice(synthesize_singing(speech[SAMPLE_RATE:])).mean() > 0.95


@pytest.mark.parametrize("audio", [make_music(SAMPLE_COUNT), make_noise(SAMPLE_COUNT)[:, 0]], ids=["music", "noise"])
def test_background_alone_is_not_voice(audio):
    assert not VoiceDetector().detect_voice(audio).any()


def test_speech_70_db_under_other_speech_is_detected(speech):
    audio = np.concatenate([speech[:SAMPLE_COUNT], np.zeros(SAMPLE_RATE, np.float32), speech[:SAMPLE_COUNT] / 3162])
    assert VoiceDetector().detect_voice(audio)[-150:].mean() > 0.85  # The rest is under 24-bit resolution.


@pytest.mark.usefixtures("empty_models_directory")
def test_all_active_frames_are_voice_without_models(monkeypatch):
    monkeypatch.setattr(model_store, "_downloads_enabled", False)
    assert VoiceDetector().detect_voice(make_music(SAMPLE_COUNT)).all()
