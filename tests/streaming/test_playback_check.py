"""`PlaybackCheck` on mock PortAudio devices. tests/streaming/test_live.py runs it on sound servers."""

import numpy as np
import pytest

from streamguard.errors import DeviceError
from streamguard.streaming.devices.portaudio import PortAudioSystem
from streamguard.streaming.devices.speakers import play_audio
from streamguard.streaming.live.playback_check import PlaybackCheck
from streamguard.streaming.live.shared_state import SharedState
from tests.support.mock_sounddevice import install_mock_sounddevice
from tests.support.polling import wait_until


def test_audio_is_played_on_every_channel_at_native_rate(monkeypatch):
    output_block = np.full((44_100, 2), np.nan, np.float32)
    install_mock_sounddevice(monkeypatch, [("Speakers", 0, 2)], input_blocks=[output_block])
    play_audio(PortAudioSystem(), np.full(8000, 0.5, np.float32), 16_000)
    np.testing.assert_allclose(output_block[1000:21_000], 0.5, atol=0.01)
    np.testing.assert_allclose(output_block[23_000:], 0, atol=0.01)


def test_audio_is_never_played_into_virtual_microphone(monkeypatch):
    install_mock_sounddevice(monkeypatch, [("BlackHole 2ch", 2, 2)])
    with pytest.raises(DeviceError, match="speakers or headphones"):
        play_audio(PortAudioSystem(), np.zeros(100, np.float32), 16_000)


def test_check_with_closed_gate_reports_error():
    errors = []
    check = PlaybackCheck(SharedState(), PortAudioSystem(), errors.append)
    check.start_recording()
    wait_until(lambda: check.phase is None)
    assert errors == ["Nothing was played back: the microphone is muted or silent."]
