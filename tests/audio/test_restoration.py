import numpy as np
import pytest

from streamguard.audio.arrays import resample
from streamguard.audio.channel_mixes import find_channel_mixes
from streamguard.audio.reader import read_multichannel
from streamguard.audio.restoration import restore_audio
from streamguard.audio.vad import VoiceDetector
from streamguard.scoring.segments import Segmentation
from tests.support.ffmpeg import run_ffmpeg
from tests.support.interference import SAMPLE_RATE, make_music, make_rumble, make_tones, set_level
from tests.support.paths import SAMPLE_PATH

SAMPLE_COUNT = 6 * SAMPLE_RATE
INTERFERENCES = {
    "dc": np.full(SAMPLE_COUNT, 0.3),
    "hum": set_level(make_tones(SAMPLE_COUNT, [59.97, 119.94, 179.91]), -10),
    "buzz": set_level(make_tones(SAMPLE_COUNT, 50 * np.arange(1, 21)), -25),
    "tone": set_level(make_tones(SAMPLE_COUNT, [3001.3]), -6),
    "rumble": set_level(make_rumble(SAMPLE_COUNT, 30), -10),
}


@pytest.fixture
def voice(speech):
    return set_level(speech[:SAMPLE_COUNT], -30)[:, None]


def compute_error_db(actual, expected):
    return 20 * np.log10(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def test_clean_speech_is_not_modified(voice):
    restored, restoration = restore_audio(voice)
    assert restored is voice and restoration.apply_alternative(voice) is None


@pytest.mark.parametrize("name", INTERFERENCES)
def test_interference_is_removed_at_any_sample_rate(voice, name):
    audio = np.float32(voice + INTERFERENCES[name][:, None])
    restored, restoration = restore_audio(audio)
    assert compute_error_db(restored, voice) < -10
    from_high_rate = resample(restoration.apply(resample(audio, SAMPLE_RATE, 44_100)), 44_100, SAMPLE_RATE)
    assert compute_error_db(from_high_rate[SAMPLE_RATE:-SAMPLE_RATE], voice[SAMPLE_RATE:-SAMPLE_RATE]) < -10


def test_transform_changes_voice_and_preserves_interference(voice):
    hum = INTERFERENCES["tone"][:, None]
    restoration = restore_audio(voice + hum)[1]
    np.testing.assert_array_equal(restoration.transform_voice(voice + hum, np.copy), voice + hum)
    assert compute_error_db(restoration.transform_voice(voice + hum, np.negative) - hum, -voice) < -20


def test_highpass_preserves_speech_after_rumble_ends(voice):
    audio = np.concatenate([voice + set_level(make_rumble(SAMPLE_COUNT, 150), -15)[:, None], voice])
    restored = restore_audio(audio)[0]
    assert restored[:SAMPLE_COUNT].std() < 1.5 * voice.std()
    assert compute_error_db(restored[SAMPLE_COUNT + SAMPLE_RATE :], voice[SAMPLE_RATE:]) < -40


def test_weak_hum_is_kept_and_has_filtered_alternative(voice):
    audio = voice + set_level(make_tones(SAMPLE_COUNT, [60]), -42)[:, None]
    restored, restoration = restore_audio(audio)
    assert restored is audio and compute_error_db(restoration.apply_alternative(audio), voice) < -25


@pytest.mark.parametrize("level_db", [-130, -70, 20])
def test_level_is_normalized(voice, level_db):
    assert 0.17 < np.abs(restore_audio(set_level(voice, level_db))[0]).max() < 0.36


@pytest.mark.parametrize("panning", [[1, 1], [1, 0.3], [-0.5, 1], [1, 1, 0.2, 0]])
def test_one_mix_cancels_panned_music(voice, panning):
    voice_panning = np.eye(len(panning))[0] * 0.1
    audio = np.float32(make_music(SAMPLE_COUNT)[:, None] * panning + voice * voice_panning)
    waveforms = [audio @ mix for mix in find_channel_mixes(audio)]
    correlations = [abs(np.corrcoef(waveform, voice[:, 0])[0, 1]) for waveform in waveforms if waveform.any()]
    assert max(correlations) > 0.98


def test_panned_mono_has_one_mix(voice):
    assert len(find_channel_mixes(voice * np.float32([0.9, 0.3]))) == 1


def test_codec_noise_in_canceling_mix_is_not_another_voice(tmp_path):
    mp3_path = tmp_path / "a.mp3"
    run_ffmpeg("-i", SAMPLE_PATH, "-ar", 44_100, "-af", "pan=stereo|c0=c0|c1=0.5*c0", "-b:a", "128k", mp3_path)
    audio = read_multichannel(mp3_path)
    assert len(find_channel_mixes(audio)) > 1
    assert len(Segmentation.from_audio(audio, VoiceDetector()).mixes) == 1
