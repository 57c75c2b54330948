"""`streamguard live` end to end on real sound servers, from a fake microphone to a recorder.

Starting `live` takes seconds, so one test covers several features, and other commands run in the test's process.
"""

import json
import os
import pty
import signal
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from streamguard.audio.arrays import resample
from streamguard.config.profile import load_profile
from streamguard.plugin.errors import PluginError
from streamguard.streaming.devices.microphone import record_microphone
from streamguard.streaming.service import load_mute_state
from tests.support.cli import parse_json_lines
from tests.support.guards import make_constant_guard
from tests.support.mock_service_manager import install_mock_manager, read_unit_command
from tests.support.polling import wait_until
from tests.support.released import assert_released_keys
from tests.support.sound_server import (
    LIVE_COMMAND,
    SAMPLE_RATE,
    SERVER_PROGRAMS,
    LiveProcess,
    SoundServer,
    is_installed,
)
from tests.support.tones import DEEP_ATTENUATION_PRESET_YAML, count_blocks, load_attenuating_profile, make_two_tones

INPUT_ARGS = ("--input", "fake_mic")

pulseaudio_only = pytest.mark.parametrize("sound_server", ["pulseaudio"], indirect=True)


@pytest.fixture(params=SERVER_PROGRAMS)
def sound_server(request, monkeypatch):
    if not is_installed(request.param):
        pytest.skip(f"{request.param} is not installed")
    with SoundServer(request.param) as server:
        for name, value in server.server_env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def attenuating_guard_args(profile_path, tmp_path):
    """Options for a guard whose effect `count_blocks` detects in every block of `make_two_tones`."""
    load_attenuating_profile(profile_path).save(tmp_path / "attenuating.sgp")
    (tmp_path / "deep-attenuation.yaml").write_text(DEEP_ATTENUATION_PRESET_YAML)
    return "--profile", tmp_path / "attenuating.sgp", "--preset", tmp_path / "deep-attenuation.yaml"


@pytest.fixture
def mock_notify_send(tmp_path):
    """`env` puts a mock notify-send on the path, which appends its arguments to `log_path`."""
    program_path, log_path = tmp_path / "notify-send", tmp_path / "notifications.log"
    program_path.write_text(f'#!/bin/sh\necho "$@" >> "{log_path}"\n')
    program_path.chmod(0o755)
    log_path.touch()
    return SimpleNamespace(env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}, log_path=log_path)


def wait_until_audible(read_recording):
    """Wait for 0.3 s more of protected audio."""
    initial_length = len(read_recording())
    wait_until(lambda: count_blocks(read_recording()[initial_length:]).protected > 30)


def wait_until_silent(read_recording):
    """Wait until the recording has grown, and ends with 0.25 s of silence."""
    initial_length, silence_length = len(read_recording()), SAMPLE_RATE // 4

    def ends_with_silence():
        recording = read_recording()
        return len(recording) > initial_length + silence_length and not recording[-silence_length:].any()

    wait_until(ends_with_silence)


def wait_for_problem(live, expected_problem):
    live.wait_for_status(lambda status: not status["sending"] and expected_problem in str(status["problem"]))


def compute_similarity(encoder, recording, speech):
    return encoder.embed(resample(recording, SAMPLE_RATE, 16_000)) @ encoder.embed(speech)


def test_recorder_and_playback_check_receive_protected_speech(
    sound_server, run_cli, profile_path, speech, ge2e_encoder
):
    sound_server.add_sink("speakers")
    sound_server.set_default_device("sink", "speakers")
    with LiveProcess(sound_server, "--profile", profile_path) as live:
        assert live.wait_until_sending()["recorders"] == []
        read_output, read_input = sound_server.start_recording(), sound_server.start_recording("room.monitor", "Room")
        read_speakers = sound_server.start_recording("speakers.monitor", "Speakers")
        player = sound_server.play_audio(resample(speech, 16_000, SAMPLE_RATE))
        live.press_key("r")
        live.wait_for_status(lambda status: status["playback_check"] == "playing")
        player.wait()
        status = live.wait_for_status(lambda status: status["resemblances"] and not status["playback_check"])
        assert_released_keys("live", status)
        assert status["recorders"] == ["Recorder"]
        assert "libtorch" not in " ".join(mapping.path for mapping in live.find_worker("audio").memory_maps())
        live.press_key("q")
        assert live.process.wait(30) == 0, live.stderr
    played = np.trim_zeros(read_speakers())
    assert 3 < len(played) / SAMPLE_RATE < 6
    assert compute_similarity(ge2e_encoder, played, speech) < ge2e_encoder.calibration.threshold
    protected, clean = (resample(recording, SAMPLE_RATE, 16_000) for recording in (read_output(), read_input()))
    assert np.square(protected).sum() > 0.4 * np.square(clean).sum()
    assert ge2e_encoder.embed(protected) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold
    assert ge2e_encoder.embed(clean) @ ge2e_encoder.embed(speech) > 0.9
    assert (status["state"], status["raw_recorders"]) == ("Not recognised by ge2e", [])
    assert 'Choose "StreamGuard"' in live.stderr and "another encoder may still work" in live.stderr

    sound_server.stop_recordings()  # The virtual microphone is removed only on request.
    assert "StreamGuard" in run_cli("devices")[1]
    assert "Removed" in run_cli("devices", "--remove")[2]
    wait_until(lambda: "streamguard" not in run_cli("devices")[1].lower())


def test_injected_faults_never_leak_unprotected_block(sound_server, attenuating_guard_args):
    sound_server.play_audio(make_two_tones(300))
    with LiveProcess(sound_server, *attenuating_guard_args, *INPUT_ARGS) as live:
        live.wait_until_sending()
        read_output = sound_server.start_recording()

        def wait_for_recovery():
            live.wait_until_sending()
            wait_until_audible(read_output)

        wait_until_audible(read_output)
        for role, expected_problem in [("audio", "audio engine has stopped"), ("monitor", "meter has stopped")]:
            live.find_worker(role).kill()
            wait_for_problem(live, expected_problem)
            wait_for_recovery()

        dropout_count, audio_process = live.statuses[-1]["dropouts"], live.find_worker("audio")
        audio_process.suspend()
        time.sleep(0.4)
        audio_process.resume()
        live.wait_for_status(lambda status: status["dropouts"] > dropout_count)
        wait_for_recovery()

        sound_server.add_microphone("other_mic")  # The server offers it as a fallback.
        sound_server.remove_device("fake_mic")
        wait_for_problem(live, "fake_mic is not connected")
        wait_until_silent(read_output)
        sound_server.add_microphone()
        wait_for_recovery()

        live.press_key("m")
        wait_until_silent(read_output)
        live.press_key("M")
        wait_for_recovery()

        workers = live.list_descendants()
        live.process.kill()
        wait_until(
            lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers)
        )
        wait_until_silent(read_output)  # The virtual microphone persists, so the recorder is not moved to the raw one.
    assert count_blocks(read_output()).unprotected == 0


def test_session_survives_route_changes_and_reports_killed_or_frozen_server(
    sound_server, run_cli, attenuating_guard_args
):
    sound_server.set_default_device("source", "fake_mic")
    sound_server.play_audio(make_two_tones(120))
    with LiveProcess(sound_server, *attenuating_guard_args) as live:
        live.wait_until_sending()
        sound_server.set_default_device("source", "streamguard")
        live.wait_for_status(lambda status: True)
        live.wait_until_sending()
        read_output = sound_server.start_recording()
        wait_until_audible(read_output)
        assert count_blocks(read_output()).unprotected == 0
        assert "would move to the raw microphone" in run_cli("devices", "--remove")[2]
        assert "already feeding" in run_cli("live", *attenuating_guard_args, *INPUT_ARGS)[2]

        sound_server.stop_recordings()  # The server would move them to the raw microphone, which `live` reports.
        sound_server.remove_device("streamguard_feed")
        live.wait_for_status(lambda status: not status["sending"])
        live.wait_until_sending()
        read_first_output = sound_server.start_recording()
        wait_until_audible(read_first_output)

        sound_server.kill_processes()
        wait_for_problem(live, "sound server is not answering")
        sound_server.start_processes()
        sound_server.play_audio(make_two_tones(120))
        live.wait_until_sending()
        read_second_output = sound_server.start_recording()
        wait_until_audible(read_second_output)
        sound_server.process.send_signal(signal.SIGSTOP)
        wait_for_problem(live, "sound server is not answering")
        live.process.send_signal(signal.SIGINT)
        exit_code = live.process.wait(30)
        wait_until(lambda: "summary" in live.statuses[-1])
        summary = live.statuses[-1]["summary"]
        # Tones that are chopped by dropouts can pass for speech, and this guard does not protect speech.
        was_flagged = summary["other_speaker_at"] or any(encoder["recognised_at"] for encoder in summary["encoders"])
        expected_results = [(3, "recognized")] if was_flagged else [(0, "no_voice"), (3, "inconclusive")]
        assert (exit_code, summary["status"]) in expected_results, summary
        assert count_blocks(read_first_output()).unprotected == 0
        assert count_blocks(read_second_output()).unprotected == 0


def test_default_microphone_is_restored_and_raw_client_is_reported(
    sound_server, run_cli, attenuating_guard_args, mock_notify_send
):
    sound_server.add_microphone("other_mic")
    sound_server.set_default_device("source", "fake_mic")
    with LiveProcess(sound_server, *attenuating_guard_args, "--make-default", env=mock_notify_send.env) as live:
        live.wait_until_sending()
        wait_until(lambda: sound_server.get_default_source() == "streamguard")
        assert run_cli("live", "--status")[0] == 0
        assert run_cli("live", "--toggle")[1].startswith("MUTED\n")
        wait_until(lambda: "Muted" in mock_notify_send.log_path.read_text())
        assert not load_mute_state()  # Only the service stores it.
        assert not json.loads(run_cli("live", "--toggle", "--json")[1])["muted"]

        sound_server.start_recording("fake_mic", client_name="<b>Zoöm</b> [red]")
        status = live.wait_for_status(lambda status: status["raw_recorders"])
        assert status["state"] == "NOT PROTECTED: <b>Zoöm</b> [red] is recording your raw microphone"
        wait_until(lambda: "&lt;b&gt;Zoöm" in mock_notify_send.log_path.read_text())
        assert run_cli("live", "--status")[0] == 3
        live.process.terminate()
        assert live.process.wait(30) == 3
        wait_until(lambda: "summary" in live.statuses[-1] and "recorded your raw microphone" in live.stderr)
        assert live.statuses[-1]["summary"]["raw_recorders"] == ["<b>Zoöm</b> [red]"]
    wait_until(lambda: sound_server.get_default_source() == "fake_mic")


@pulseaudio_only
def test_restarted_service_keeps_mute_state_and_leaks_no_block(
    sound_server, run_cli, attenuating_guard_args, monkeypatch, tmp_path
):
    """The test substitutes for systemd, and runs the unit's command."""
    install_mock_manager(monkeypatch, tmp_path, "systemctl", output="running")
    sound_server.add_microphone("other_mic")
    sound_server.set_default_device("source", "fake_mic")
    sound_server.play_audio(make_two_tones(120))
    assert run_cli("service", "install", *attenuating_guard_args, "--make-default")[0] == 0
    command = read_unit_command(sound_server.directory / "systemd" / "user" / "streamguard.service")
    with LiveProcess(sound_server, command=command) as service:
        service.wait_until_sending()
        read_output = sound_server.start_recording("@DEFAULT_SOURCE@")
        run_cli("live", "--mute")
        assert load_mute_state()
        run_cli("live", "--unmute")
        assert not load_mute_state()
        wait_until_audible(read_output)
    wait_until_silent(read_output)  # The service was killed.
    assert run_cli("service", "status")[0] == 1
    assert "will start muted" in run_cli("live", "--mute")[2]

    muted_start = len(read_output())
    with LiveProcess(sound_server, command=command) as service:
        service.wait_for_status(lambda status: status["state"] == "MUTED")
        assert run_cli("service", "status")[1].startswith("Service: running\nMUTED\n")
        assert not read_output()[muted_start:].any()
        run_cli("live", "--unmute")
        wait_until_audible(read_output)
        service.process.terminate()
        service.process.wait(30)
    assert "would move to the raw microphone" in run_cli("service", "uninstall")[2]
    wait_until_silent(read_output)
    assert (count_blocks(read_output()).unprotected, sound_server.get_default_source()) == (0, "streamguard")
    sound_server.stop_recordings()
    assert run_cli("devices", "--remove")[0] == 0
    assert sound_server.get_default_source() == "fake_mic"


@pulseaudio_only
def test_other_speaker_is_reported_and_exits_3(sound_server, profile_path, other_speech):
    with LiveProcess(sound_server, "--profile", profile_path) as live:
        live.wait_until_sending()
        sound_server.play_audio(resample(other_speech, 16_000, SAMPLE_RATE))
        status = live.wait_for_status(lambda status: status["other_speaker"])
        assert status["state"] == "NOT PROTECTED: the speaker is not the enrolled one"
        live.press_key("q")
        assert live.process.wait(30) == 3


@pulseaudio_only
def test_ineffective_guard_raises_strength_alerts_and_mutes(
    sound_server, profile_path, speech, tmp_path, mock_notify_send
):
    identity_profile_path = tmp_path / "identity.sgp"
    replace(load_profile(profile_path), guard_graph=make_constant_guard(0)).save(identity_profile_path)
    arguments = ("--profile", identity_profile_path, "--mute-if-recognised")
    with LiveProcess(sound_server, *arguments, env=mock_notify_send.env) as live:
        live.wait_until_sending()
        read_output = sound_server.start_recording()
        sound_server.play_audio(np.tile(resample(speech, 16_000, SAMPLE_RATE), 5))
        assert live.wait_for_status(lambda status: status["muted"])["strength"] == 1.4
        wait_until_silent(read_output)
        wait_until(lambda: "ge2e recognised you" in mock_notify_send.log_path.read_text())
        live.press_key("q")
        assert live.process.wait(30) == 3


@pulseaudio_only
def test_terminal_shows_panel_and_accepts_keys(sound_server, attenuating_guard_args):
    controller_fd, terminal_fd = pty.openpty()
    command = [*LIVE_COMMAND, *map(str, attenuating_guard_args), *INPUT_ARGS]
    env = sound_server.env | {"TERM": "xterm"}
    process = subprocess.Popen(command, env=env, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd)
    os.close(terminal_fd)
    terminal_output = b""
    try:
        for expected_text, key in [(b"Speak to see", b"m"), (b"MUTED", b"q")]:
            while expected_text not in terminal_output:
                terminal_output += os.read(controller_fd, 1 << 16)
            os.write(controller_fd, key)
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(controller_fd)
    assert all(text in terminal_output for text in (b"latency", b"load", b"dropouts", b"is it muted?", b"by: no app"))


@pulseaudio_only
def test_invalid_options_fail_before_any_device_is_created(sound_server, run_cli, attenuating_guard_args):
    for arguments, expected_exit_code, expected_message in [
        ((), 1, "streamguard enroll"),
        ((*attenuating_guard_args, *INPUT_ARGS, "--output", "speekers"), 2, "no output device 'speekers'"),
        ((*attenuating_guard_args, "--input", "room", "--output", "room"), 2, "own output"),
        (("--preset", "balanced"), 2, "is for files"),
        ((*attenuating_guard_args, "--make-default", "--output", "room"), 2, "cannot be combined with --output"),
    ]:
        for command in (["live"], ["service", "install"]):
            exit_code, _, stderr = run_cli(*command, *arguments)
            assert (exit_code, expected_message in stderr) == (expected_exit_code, True), stderr
    devices = parse_json_lines(run_cli("devices", "--json")[1])
    assert_released_keys("devices", devices)
    assert {device["name"] for device in devices} == {"room", "room.monitor", "fake_mic"}


@pulseaudio_only
def test_bench_measures_delays_and_removes_loopback_devices(sound_server, run_cli, monkeypatch):
    monkeypatch.setattr("streamguard.streaming.latency.list_live_presets", lambda: ["live"])
    monkeypatch.setattr("streamguard.streaming.latency.build_base_plugin", Mock(side_effect=PluginError("too slow")))
    records = parse_json_lines(run_cli("bench", "--blocks", 100, "--json")[1])
    assert 0 < records[0]["round_trip_ms"] < 1000
    assert 16 < records[0]["microphone_to_app_ms"] < 1000  # The guard alone has 16 ms.
    assert "streamguard" not in sound_server.run_pactl("list", "short", "modules")


@pulseaudio_only
def test_record_microphone_captures_from_server(sound_server):
    sound_server.play_audio(make_two_tones(60))
    read_input = sound_server.start_recording("fake_mic")

    def wait_for_one_second():
        initial_length = len(read_input())
        wait_until(lambda: np.count_nonzero(read_input()[initial_length:]) > SAMPLE_RATE)

    audio, sample_rate = record_microphone("fake", wait_for_one_second)
    assert count_blocks(audio[:, 0], sample_rate).unprotected > 50


@pulseaudio_only
def test_broadcast_needs_no_profile_and_reports_killed_optimizer(sound_server, speech, ge2e_encoder, tmp_path):
    preset_path = tmp_path / "long-deadline.yaml"
    preset_path.write_text("extends: broadcast\nstreaming: {chunk_s: 5, work_s: 5}\noptimiser: {steps: 8}")
    with LiveProcess(sound_server, "--preset", preset_path, "--encoder", "ge2e") as live:
        live.wait_until_sending()
        read_output = sound_server.start_recording()
        sound_server.play_audio(np.tile(resample(speech, 16_000, SAMPLE_RATE), 10))
        assert live.wait_for_status(lambda status: status["resemblances"])["latency_ms"] > 10_000
        wait_until(lambda: np.count_nonzero(read_output()) > 4 * SAMPLE_RATE)
        live.find_worker("optimizer").kill()
        wait_for_problem(live, "optimiser has stopped")
        assert "delay the video" in live.stderr
    assert compute_similarity(ge2e_encoder, read_output(), speech) < ge2e_encoder.calibration.threshold


def test_disguise_needs_no_profile_and_is_scored(sound_server, speech, ge2e_encoder):
    with LiveProcess(sound_server, "--preset", "disguise", "--encoder", "ge2e") as live:
        live.wait_until_sending()
        read_output = sound_server.start_recording()
        sound_server.play_audio(resample(speech, 16_000, SAMPLE_RATE))
        assert live.wait_for_status(lambda status: status["resemblances"])["state"] == "Not recognised by ge2e"
        wait_until(lambda: np.count_nonzero(read_output()) > 2 * SAMPLE_RATE)
    assert compute_similarity(ge2e_encoder, read_output(), speech) < ge2e_encoder.calibration.threshold
