"""Supervises a live stream's processes and devices. The output gate is open only while all of them are healthy.

The problem sentences here are released values of `live --json`, so they keep their wording.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from streamguard.runtime.worker_process import WorkerProcess
from streamguard.scoring.report import Verdict
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.devices.pulse_streams import SERVER_ERROR_MESSAGE, STREAM_ERROR_MESSAGE
from streamguard.streaming.devices.routing import DeviceStatus, Route, SoundSystem
from streamguard.streaming.live.audio_process import run_audio_process
from streamguard.streaming.live.monitor_process import run_monitor_process
from streamguard.streaming.live.playback_check import Phase, PlaybackCheck
from streamguard.streaming.live.shared_state import SharedState
from streamguard.streaming.live.supervisor import STARTING, ProcessSupervisor
from streamguard.streaming.monitor import EncoderScore, MonitorResult
from streamguard.streaming.summary import StreamSummary

OTHER_SPEAKER_MESSAGE = "the speaker is not the enrolled one"
AUDIO_PROCESS_NAME, MONITOR_PROCESS_NAME = "audio engine", "meter"  # as in the problem "the NAME has stopped"

_DEVICE_TIMEOUT_S, _MONITOR_TIMEOUT_S, _SERVER_TIMEOUT_S = 3, 5, 3
_STREAM_WARMUP_S = 0.5  # Both callbacks must run for this long before the gate opens.
_MAX_POLL_INTERVAL_S = 3  # A longer interval on the wall clock means that the computer was suspended.
_RAISE_STRENGTH_SCORE, _LOWER_STRENGTH_SCORE = 0.7, 0.5  # normalized scores
_STRENGTH_INCREMENT, _STRENGTH_DECREMENT = 0.1, 0.02  # per reading
_MIN_ALERT_INTERVAL_S = 30
_MIN_PEAK = 1e-5  # -100 dBFS


@dataclass(frozen=True)
class SessionStatus:
    """A snapshot of a session, for display."""

    is_sending: bool
    is_muted: bool
    problem: str | None  # Why the output is silent, apart from muting.
    input_peak_db: float
    latency_ms: float
    load: float
    dropout_count: int
    strength: float
    encoder_scores: list[EncoderScore]
    is_other_speaker: bool  # Whether the speaker is not the enrolled one.
    raw_input_clients: tuple[str, ...] | None  # Apps that record the unprotected input. None if that is unknown.
    output_clients: tuple[str, ...] | None  # Apps that record the protected output. None if that is unknown.
    playback_check_phase: Phase | None

    def to_dict(self) -> dict[str, object]:
        """Return the fields of `live --json`. Their keys are released."""
        return {
            "sending": self.is_sending,
            "muted": self.is_muted,
            "problem": self.problem,
            "level_db": self.input_peak_db,
            "latency_ms": self.latency_ms,
            "load": self.load,
            "dropouts": self.dropout_count,
            "strength": self.strength,
            "resemblances": [score.to_dict() for score in self.encoder_scores],
            "other_speaker": self.is_other_speaker,
            "raw_recorders": self.raw_input_clients,
            "recorders": self.output_clients,
            "playback_check": self.playback_check_phase,
        }


class LiveSession:
    """Call `poll_status` many times a second, and `close` at the end.

    Args:
        config: The processor and the encoders.
        sound_system: The backend that reports the status of `route`.
        route: The input and output devices.
        alert: Called with each message that needs the user's immediate attention.
        mute_on_accept: Whether to mute when an encoder accepts the output, or another speaker is detected.

    Attributes:
        is_muted: Set it to mute or unmute the output at the next poll.
        playback_check: Lets the user hear the output.
        summary: The results so far.
    """

    def __init__(
        self,
        config: StreamConfig,
        sound_system: SoundSystem,
        route: Route,
        alert: Callable[[str], None],
        *,
        mute_on_accept: bool = False,
    ) -> None:
        self._config, self._alert, self._mute_on_accept = config, alert, mute_on_accept
        shared_state = SharedState()
        self._control = shared_state.control
        self._audio_supervisor = ProcessSupervisor(
            lambda: WorkerProcess(AUDIO_PROCESS_NAME, run_audio_process, config, route, shared_state)
        )
        self._monitor_supervisor = ProcessSupervisor(
            lambda: WorkerProcess(MONITOR_PROCESS_NAME, run_monitor_process, config, shared_state)
        )
        self.is_muted = False
        self.playback_check = PlaybackCheck(shared_state, sound_system, alert)
        self.summary = StreamSummary(config.unavailable_encoders)
        self._is_closed = False
        self._start_time = self._device_status_time = time.monotonic()
        self._last_poll_wall_time = time.time()
        self._device_status = DeviceStatus(STARTING)
        self._last_reading = MonitorResult()
        self._last_problem: str | None = STARTING
        self._alert_time_by_topic: dict[str, float] = {}
        self._reported_clients: tuple[str, ...] = ()
        # In a thread, because a call to a frozen sound server never returns.
        threading.Thread(target=self._watch_devices, args=(sound_system, route), daemon=True).start()

    def poll_status(self) -> SessionStatus:
        """Check the workers and devices, open or close the gate, send alerts, and return the current status.

        Raises:
            StreamGuardError: A worker failed during its first start.
        """
        now, device_status, control = time.monotonic(), self._device_status, self._control
        # The wall clock is used because the monotonic clock may stop during suspend.
        was_suspended = time.time() - self._last_poll_wall_time > _MAX_POLL_INTERVAL_S
        self.summary.duration_s = now - self._start_time
        monitor_problem = self._supervise_monitor(now)
        audio_problem = self._supervise_audio(device_status, now, was_suspended=was_suspended)
        self._last_poll_wall_time = time.time()  # Taken after any worker start, which can take seconds.

        problem = audio_problem or monitor_problem
        control.gate_open = not (problem or self.is_muted)
        if not problem and control.is_late:  # The gate stays open, so that the next chunks have input.
            problem = "the computer is not keeping up"
        if problem and self._last_problem is None:
            self._send_throttled_alert("silent", f"Nothing is being sent: {problem}.")
        self._last_problem = problem
        self._report_raw_input_clients(device_status.raw_input_clients or ())

        input_peak = control.input_peak if self._audio_supervisor.problem is None else 0
        return SessionStatus(
            is_sending=not (problem or self.is_muted),
            is_muted=self.is_muted,
            problem=problem,
            input_peak_db=20 * math.log10(max(input_peak, _MIN_PEAK)),
            latency_ms=control.latency_s * 1000,
            load=control.load,
            dropout_count=control.dropout_count,
            strength=control.strength,
            encoder_scores=self._last_reading.scores,
            is_other_speaker=self._last_reading.is_other_speaker,
            raw_input_clients=device_status.raw_input_clients,
            output_clients=device_status.output_clients,
            playback_check_phase=self.playback_check.phase,
        )

    def close(self) -> None:
        """Close the gate and stop both workers."""
        self._is_closed = True
        self._control.gate_open = False
        for supervisor in (self._audio_supervisor, self._monitor_supervisor):
            supervisor.stop_worker("closed", math.inf)

    def _watch_devices(self, sound_system: SoundSystem, route: Route) -> None:
        for device_status in sound_system.watch_devices(route):
            if self._is_closed:
                return
            self._device_status, self._device_status_time = device_status, time.monotonic()

    def _supervise_monitor(self, now: float) -> str | None:
        """Handle the monitor's new readings, and restart it after a timeout. Return its problem, if any."""
        supervisor = self._monitor_supervisor
        for reading in supervisor.poll_worker(now):
            self.summary.add_reading(reading, self.summary.duration_s)
            if reading.scores:
                self._last_reading = reading
                self._adapt_strength(reading)
                self._alert_if_unprotected(reading)
        if supervisor.problem is None and now - supervisor.last_message_time > _MONITOR_TIMEOUT_S:
            supervisor.stop_worker(f"the {MONITOR_PROCESS_NAME} is not answering", now)
        return supervisor.problem

    def _supervise_audio(self, device_status: DeviceStatus, now: float, *, was_suspended: bool) -> str | None:
        """Restart the audio process after any failure. Return why the gate must stay closed, if it must."""
        supervisor = self._audio_supervisor
        device_status_age_s = now - self._device_status_time
        if device_status.problem == STARTING and device_status_age_s < _SERVER_TIMEOUT_S:
            return STARTING
        if was_suspended:
            supervisor.stop_worker("the computer was asleep", now)
        elif device_status_age_s > _SERVER_TIMEOUT_S:
            supervisor.stop_worker(SERVER_ERROR_MESSAGE, now)
        elif device_status.problem:
            supervisor.stop_worker(device_status.problem, now)
        supervisor.poll_worker(now)
        if supervisor.problem or supervisor.worker is None:
            return supervisor.problem

        # None means that the sound server does not list both of the process's streams.
        is_on_route: bool | None = True
        if device_status.is_on_route_by_pid is not None:
            is_on_route = device_status.is_on_route_by_pid.get(supervisor.worker.pid)
        oldest_heartbeat = min(self._control.input_heartbeat, self._control.output_heartbeat)
        if is_on_route is False:
            supervisor.stop_worker("the system moved the stream to another device", now)
        elif now - max(oldest_heartbeat, supervisor.ready_time) > _DEVICE_TIMEOUT_S:
            supervisor.stop_worker("a sound device stopped", now)
        elif is_on_route is None and now - supervisor.ready_time > _DEVICE_TIMEOUT_S:
            supervisor.stop_worker(STREAM_ERROR_MESSAGE, now)
        elif is_on_route is None or oldest_heartbeat < supervisor.ready_time + _STREAM_WARMUP_S:
            return self._last_problem or STREAM_ERROR_MESSAGE
        return supervisor.problem

    def _adapt_strength(self, reading: MonitorResult) -> None:
        """Raise the guard's strength as the highest score nears the threshold, and lower it slowly otherwise."""
        max_strength = self._config.preset.shaping.max_strength
        max_score = max(score.normalized_score for score in reading.scores)
        strength = self._control.strength
        if reading.is_other_speaker or max_score >= NORMALIZED_THRESHOLD:
            strength = max_strength
        elif max_score >= _RAISE_STRENGTH_SCORE:
            strength += _STRENGTH_INCREMENT
        elif max_score < _LOWER_STRENGTH_SCORE:
            strength -= _STRENGTH_DECREMENT
        self._control.strength = min(max(strength, 1), max_strength)

    def _alert_if_unprotected(self, reading: MonitorResult) -> None:
        """Alert, and mute if requested, when an encoder accepts the output or another speaker is detected."""
        encoder_names = ", ".join(score.encoder for score in reading.scores if score.verdict is Verdict.RECOGNIZED)
        if self.is_muted or not (encoder_names or reading.is_other_speaker):
            return
        if self._mute_on_accept:
            self.is_muted = True
            cause = OTHER_SPEAKER_MESSAGE if reading.is_other_speaker else f"{encoder_names} recognised you"
            self._alert(f"Muted, because {cause}. Press M in streamguard, or run `streamguard live --unmute`.")
        else:
            cause = OTHER_SPEAKER_MESSAGE if reading.is_other_speaker else f"{encoder_names} recognises you"
            self._send_throttled_alert(cause, f"NOT PROTECTED: {cause}.")

    def _report_raw_input_clients(self, clients: tuple[str, ...]) -> None:
        """Alert about the apps that have started to record the unprotected input since the last poll."""
        if new_clients := [client for client in clients if client not in self._reported_clients]:
            self._alert(f"NOT PROTECTED: {', '.join(new_clients)} is recording your raw microphone.")
            all_clients = self.summary.raw_input_clients
            all_clients += [client for client in new_clients if client not in all_clients]
        self._reported_clients = clients

    def _send_throttled_alert(self, topic: str, message: str) -> None:
        if time.monotonic() - self._alert_time_by_topic.get(topic, -math.inf) >= _MIN_ALERT_INTERVAL_S:
            self._alert_time_by_topic[topic] = time.monotonic()
            self._alert(message)
