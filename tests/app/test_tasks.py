"""Download names, excerpts and level matching."""

import numpy as np
import pytest
import soundfile

from streamguard.app.comparison import match_loudness, read_excerpt
from streamguard.app.tasks import format_download_name
from streamguard.audio.reader import AudioFile
from streamguard.scoring.report import Status


@pytest.mark.parametrize("status", Status)
def test_only_protected_status_gets_protected_name(status):
    assert (format_download_name("talk", status, ".wav") == "talk.protected.wav") == (status is Status.PROTECTED)


@pytest.mark.parametrize(
    ("stem", "expected_stem"),
    [("Zoë <b>", "Zoë <b>"), ("../a\\b\r\n\u202e", ".._a_b___"), ("é" * 200, "é" * 90), ("", "recording")],
)
def test_download_name_keeps_its_label(stem, expected_stem):
    assert format_download_name(stem, Status.RECOGNIZED, ".mp3") == f"{expected_stem}.NOT-PROTECTED.mp3"


@pytest.mark.parametrize(
    ("duration_s", "start_s", "expected_start_s"), [(30, None, 10), (30, 0, 0), (30, 9, 9), (30, 1e308, 20), (4, 2, 0)]
)
def test_excerpt_is_inside_the_track(tmp_path, duration_s, start_s, expected_start_s):
    audio = np.random.default_rng(0).uniform(-1, 1, (8000 * duration_s, 2)).astype(np.float32)
    soundfile.write(tmp_path / "noise.wav", audio, 8000, "FLOAT")
    excerpt, actual_start_s = read_excerpt(AudioFile.open(tmp_path / "noise.wav").tracks[0], start_s)
    assert actual_start_s == expected_start_s
    np.testing.assert_array_equal(excerpt, audio[8000 * expected_start_s :][:80_000])


def test_loudness_is_matched_over_all_channels_and_frequencies():
    time_s = np.arange(48_000) / 48_000
    reference, audio = (
        np.outer(amplitude * np.sin(2 * np.pi * frequency_hz * time_s), [1, -1]).astype(np.float32)
        for amplitude, frequency_hz in [(0.5, 5000), (0.1, 12_000)]  # K-weighting is flat above 4 kHz.
    )
    assert np.abs(match_loudness(audio, reference, 48_000)).max() == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("audio", [np.zeros((16_000, 1), np.float32), np.full((100, 1), 0.1, np.float32)])
def test_audio_without_measurable_loudness_is_unchanged(audio):
    np.testing.assert_array_equal(match_loudness(audio, 2 * audio, 16_000), audio)
