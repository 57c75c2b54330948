import json
import re
import zipfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

from streamguard.adversarial.guard_trainer import GuardTrainer
from streamguard.audio.arrays import resample
from streamguard.config.profile import load_profile
from streamguard.protection import enrollment, warp_search
from tests.support.guards import RELEASED_LIVE_PRESET_PATH
from tests.support.mock_sounddevice import install_mock_sounddevice
from tests.support.released import assert_released_keys


@pytest.fixture
def enrollment_audio_path(tmp_path, speech):
    soundfile.write(tmp_path / "me.flac", np.tile(speech, 3), 16_000)
    return tmp_path / "me.flac"


@pytest.fixture
def preset_args_factory(tmp_path, monkeypatch):
    monkeypatch.setattr(enrollment, "_MAX_QUALITY_CLIP_COUNT", 1)

    def make_preset_args(settings, parent=RELEASED_LIVE_PRESET_PATH):
        (tmp_path / "quick.yaml").write_text(f"extends: {parent}\nencoders: [ge2e]\nenrolment: {{{settings}}}")
        return "--preset", tmp_path / "quick.yaml"

    return make_preset_args


def test_profile_is_private_contains_no_audio_and_replaces_corrupt_checkpoint(
    run_cli, enrollment_audio_path, preset_args_factory, tmp_path
):
    profile_path = tmp_path / "profiles" / "me.sgp"
    profile_path.parent.mkdir()
    profile_path.with_name("me.sgp.unfinished").write_bytes(b"PK\x03\x04 truncated archive")
    run_cli("enroll", enrollment_audio_path, *preset_args_factory("steps: 1"), "-o", profile_path)
    assert profile_path.stat().st_mode & 0o077 == 0
    assert zipfile.ZipFile(profile_path).namelist() == ["profile.json", "guard.onnx", "lookahead.onnx"]
    assert [path.name for path in profile_path.parent.iterdir()] == [profile_path.name]


def test_training_stops_at_stop_score_and_saves_default_profile(
    run_cli, enrollment_audio_path, preset_args_factory, monkeypatch
):
    monkeypatch.setattr(enrollment, "_VALIDATION_INTERVAL_STEPS", 5)
    preset_args = preset_args_factory("steps: 300, safe: 0.8, target_pesq: 3", "live")
    exit_code, stdout, stderr = run_cli("enroll", enrollment_audio_path, *preset_args, "--json")
    record = json.loads(stdout)
    assert_released_keys("enroll", record)
    assert (exit_code, record["fully_protected"], "Keep it secret" in stderr) == (0, True, True)
    assert record["steps"] < 300
    assert set(record["quality"]) == {"audible_bins", "pesq"}
    assert load_profile().format_coverage() == "Trained against ge2e."
    assert "add --overwrite" in run_cli("enroll", enrollment_audio_path)[2]


def test_interrupted_enrollment_resumes_to_identical_guard(
    run_cli, speech, ge2e_encoder, enrollment_audio_path, preset_args_factory, tmp_path, monkeypatch
):
    monkeypatch.setattr(enrollment, "_CHECKPOINT_INTERVAL_STEPS", 2)
    monkeypatch.setattr(enrollment, "_FEEDBACK_INTERVAL_STEPS", 2)
    # A checkpoint in the previous format is ignored, although its speaker matches.
    legacy_arrays = {f"voice {ge2e_encoder.weights_digest}": ge2e_encoder.embed(speech), "steps_done": np.array(3)}
    with (tmp_path / "uninterrupted.sgp.unfinished").open("wb") as file:
        np.savez(file, **legacy_arrays)
    preset_args = preset_args_factory("steps: 4, target_pesq: 3, min_pesq: 4.5")
    arguments = ("enroll", enrollment_audio_path, *preset_args, "-o")
    assert "Resuming" not in run_cli(*arguments, tmp_path / "uninterrupted.sgp")[2]
    step = GuardTrainer.step

    def step_until_interrupt(trainer):
        if trainer.completed_steps == 3:
            raise KeyboardInterrupt
        step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(GuardTrainer, "step", step_until_interrupt)
        assert run_cli(*arguments, tmp_path / "resumed.sgp")[0] == 130
    assert not (tmp_path / "resumed.sgp").exists()
    assert (tmp_path / "resumed.sgp.unfinished").stat().st_mode & 0o077 == 0
    assert "Resuming at step 2 of 4" in run_cli(*arguments, tmp_path / "resumed.sgp")[2]
    assert load_profile(tmp_path / "resumed.sgp") == load_profile(tmp_path / "uninterrupted.sgp")
    assert not (tmp_path / "resumed.sgp.unfinished").exists()


def test_insufficient_guard_keeps_min_pesq_and_is_reported_as_not_protected(
    run_cli, enrollment_audio_path, preset_args_factory, campplus_path
):
    preset_args = preset_args_factory("steps: 1, target_pesq: 4.45, min_pesq: 4.45", "live")
    exit_code, stdout, _ = run_cli("enroll", enrollment_audio_path, *preset_args, "--encoder", campplus_path)
    assert 4.45 <= float(re.search(r"Predicted quality: PESQ ([\d.]+)", stdout)[1]) < 4.5
    assert (exit_code, "NOT PROTECTED: campplus-test.onnx" in stdout) == (3, True)
    assert load_profile().format_coverage() == "NOT PROTECTED at enrolment against campplus-test.onnx."


@pytest.mark.parametrize(
    ("degrade_speech", "expected_message"),
    [
        (lambda speech: speech[:160_000], "s of speech; enrollment requires 25 s"),
        (lambda speech: speech * 0, "silent"),
        (lambda speech: np.clip(speech * 20, -1, 1) / 2, "me.wav is clipped"),
    ],
)
def test_unusable_speech_fails_with_its_cause(
    run_cli, tmp_path, speech, default_profile_path, degrade_speech, expected_message
):
    soundfile.write(tmp_path / "me.wav", degrade_speech(np.tile(speech, 3)), 16_000)
    exit_code, _, stderr = run_cli("enroll", tmp_path / "me.wav", "--encoder", "ge2e")
    assert (exit_code, expected_message in stderr, default_profile_path.exists()) == (1, True, False)


def test_microphone_enrollment_saves_no_recording(
    run_cli, preset_args_factory, speech, ge2e_encoder, tmp_path, monkeypatch
):
    blocks = np.array_split(resample(np.tile(speech, 3), 16_000, 44_100)[:, None], 99)
    install_mock_sounddevice(monkeypatch, [("Microphone", 1, 0)], input_blocks=blocks)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "\n"))
    monkeypatch.chdir(tmp_path)
    assert "the baker pushed open her shutters" in run_cli("enroll", *preset_args_factory("steps: 1"))[2]
    assert ge2e_encoder.embed(speech) @ load_profile().encoders[0].embedding > 0.95
    assert {path.name for path in tmp_path.iterdir()} == {"quick.yaml", "default.sgp"}


def test_shifted_enrollment_keeps_its_secret_warp_when_it_resumes(
    run_cli, enrollment_audio_path, preset_args_factory, default_profile_path, monkeypatch
):
    monkeypatch.setattr(enrollment, "_CHECKPOINT_INTERVAL_STEPS", 1)
    monkeypatch.setattr(warp_search, "_CANDIDATE_COUNT", 2)
    arguments = ("enroll", enrollment_audio_path, *preset_args_factory("steps: 1, warp: 0.25"))
    profile_path = default_profile_path.with_name("default.shifted.sgp")
    with monkeypatch.context() as patch:
        patch.setattr(enrollment.EnrollmentJob, "_choose_gain_scale", Mock(side_effect=KeyboardInterrupt))
        assert run_cli(*arguments)[0] == 130
    with np.load(f"{profile_path}.unfinished") as checkpoint:
        expected_warp = tuple(checkpoint["warp"])
    assert "Resuming" in run_cli(*arguments)[2]
    assert load_profile(profile_path).settings.warp == expected_warp
    assert 0.19 < np.sqrt(np.mean(np.log(expected_warp) ** 2)) < 0.26
    assert not default_profile_path.exists()
