"""`LiveSession`, with mock worker processes and simulated clocks."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from streamguard.config.preset import load_preset
from streamguard.scoring.report import Verdict
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.devices.portaudio import PortAudioSystem
from streamguard.streaming.devices.routing import DeviceStatus
from streamguard.streaming.live import session as session_module
from streamguard.streaming.live.session import AUDIO_PROCESS_NAME, MONITOR_PROCESS_NAME, LiveSession
from streamguard.streaming.monitor import EncoderScore, MonitorResult
from tests.support.mock_sounddevice import install_mock_sounddevice

POLL_INTERVAL_S = 0.5


class SessionHarness:
    """Set `suspended_s`, `has_heartbeat` or `reading` to simulate an event, then call `advance_time`."""

    def __init__(self, monkeypatch):
        self.now, self.suspended_s = 100.0, 0.0
        self.has_heartbeat = True
        self.reading = MonitorResult()  # What the monitor sends at each poll. None simulates a hang.
        self.started_workers, self.alerts = [], []
        mock_time = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now + self.suspended_s)
        monkeypatch.setattr(session_module, "time", mock_time)
        monkeypatch.setattr(session_module, "WorkerProcess", self._start_mock_worker)
        install_mock_sounddevice(monkeypatch, [("Microphone", 1, 0), ("BlackHole 2ch", 2, 2)])
        sound_system = PortAudioSystem()
        config = StreamConfig(load_preset("live"), None)
        self.session = LiveSession(config, sound_system, sound_system.select_route(None, None), self.alerts.append)
        self.session._device_status = DeviceStatus()
        self.control = self.session._control

    def advance_time(self, duration_s):
        """Poll the session for `duration_s`, and return its last status."""
        for _ in range(round(duration_s / POLL_INTERVAL_S)):
            self.now += POLL_INTERVAL_S
            self.session._device_status_time = self.now
            if self.has_heartbeat:
                self.control.input_heartbeat = self.control.output_heartbeat = self.now
            status = self.session.poll_status()
        return status

    def _start_mock_worker(self, name, *_):
        def poll_messages():
            if name == MONITOR_PROCESS_NAME:
                return [] if self.reading is None else [self.reading]
            return [None]

        self.started_workers.append(name)
        return SimpleNamespace(pid=1, poll_messages=poll_messages, stop=lambda: None)


@pytest.fixture
def session_harness(monkeypatch):
    harness = SessionHarness(monkeypatch)
    with closing(harness.session):
        assert harness.advance_time(3).is_sending
        yield harness


def make_reading(similarity, **fields):
    verdict = Verdict.RECOGNIZED if similarity >= 0.75 else Verdict.PROTECTED
    return MonitorResult([EncoderScore("ge2e", similarity, 0.75, 0.55, verdict)], **fields)


def test_system_suspend_alerts_and_restarts_audio_process(session_harness):
    session_harness.suspended_s = 3600
    assert session_harness.advance_time(0.5).problem == "the computer was asleep"
    assert session_harness.advance_time(3).is_sending
    assert session_harness.started_workers.count(AUDIO_PROCESS_NAME) == 2
    assert session_harness.alerts == ["Nothing is being sent: the computer was asleep."]


def test_device_or_monitor_timeout_closes_gate(session_harness):
    control = session_harness.control
    session_harness.has_heartbeat = False
    assert (session_harness.advance_time(4).problem, control.gate_open) == ("a sound device stopped", False)
    session_harness.has_heartbeat = True
    assert session_harness.advance_time(5).raw_input_clients is None and control.gate_open
    session_harness.reading = None
    assert (session_harness.advance_time(6).problem, control.gate_open) == ("the meter is not answering", False)


def test_other_speaker_is_treated_as_recognized(session_harness):
    session = session_harness.session
    session_harness.reading = make_reading(0.4, is_other_speaker=True)
    status = session_harness.advance_time(2)
    assert (status.is_other_speaker, status.strength, session.summary.status) == (True, 1.4, "recognized")
    assert session_harness.alerts == ["NOT PROTECTED: the speaker is not the enrolled one."]
    session._mute_on_accept = True
    assert session_harness.advance_time(2).is_muted


def test_strength_follows_score_and_acceptance_alerts_once(session_harness):
    session_harness.reading = make_reading(0.72)
    assert session_harness.advance_time(0.5).strength == 1.1
    assert (session_harness.advance_time(9).strength, session_harness.alerts) == (1.4, [])
    session_harness.reading = make_reading(0.5)
    assert session_harness.advance_time(30).strength == 1
    session_harness.reading = make_reading(0.8)
    assert session_harness.advance_time(9).is_sending
    assert session_harness.alerts == ["NOT PROTECTED: ge2e recognises you."]
