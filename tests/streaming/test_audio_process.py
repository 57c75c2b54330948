"""`run_audio_process`, in the test's process and on mock streams."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from streamguard.config.preset import load_preset
from streamguard.engine.disguise import Disguise
from streamguard.errors import StreamGuardError
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.devices.portaudio import PortAudioSystem
from streamguard.streaming.jitter_buffer import JitterBuffer
from streamguard.streaming.live.audio_process import run_audio_process
from streamguard.streaming.live.shared_state import SharedState
from tests.support.mock_sounddevice import install_mock_sounddevice


@pytest.mark.parametrize("failing_method", [(Disguise, "process"), (JitterBuffer, "read_block")])
def test_callback_error_is_sent_before_any_stream_closes(monkeypatch, failing_method):
    def raise_error(*_):
        raise StreamGuardError("callback failed")

    events = []
    install_mock_sounddevice(
        monkeypatch, [("Microphone", 1, 0), ("BlackHole 2ch", 2, 2)], input_blocks=[np.zeros((441, 1), np.float32)]
    )
    monkeypatch.setattr(sys.modules["sounddevice"].InputStream, "__exit__", lambda *_: events.append("closed"))
    monkeypatch.setattr(*failing_method, raise_error)
    monkeypatch.setattr("os.dup2", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    connection = SimpleNamespace(send=lambda message: events.append(str(message)))
    config, route = StreamConfig(load_preset("disguise"), None), PortAudioSystem().select_route(None, None)
    run_audio_process(connection, config, route, SharedState())
    assert events == ["None", "callback failed", "closed", "closed"]
