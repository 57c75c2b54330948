import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

import streamguard
from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.differentiable_shaper import DifferentiableShaper
from streamguard.adversarial.guard_network import STATE_SIZE
from streamguard.audio.arrays import resample
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BASE_GUARD_GRAPH_PATH, DATA_DIRECTORY
from streamguard.config.preset import load_preset
from streamguard.config.profile import Profile, load_profile
from streamguard.engine.guard import NetworkGainSource
from streamguard.engine.masking import compute_peak_power
from streamguard.engine.processor import render
from streamguard.engine.shaper import Shaper
from streamguard.errors import PresetError, ProfileError
from tests.support.cli import command_imports_torch, parse_json_lines
from tests.support.guards import make_config_without_normalization, make_constant_guard
from tests.support.paths import SAMPLE_PATH, STORED_PROFILE_PATH
from tests.support.released import assert_released_keys


def render_speech(processor, speech, sample_rate=16_000):
    """Run mono 16 kHz `speech` through `processor` at `sample_rate`, and return the output at 16 kHz."""
    output = render(processor, resample(speech, 16_000, sample_rate)[:, None], sample_rate)
    return resample(output[:, 0], sample_rate, 16_000)


@pytest.mark.parametrize(("preset", "max_latency_ms"), [("live", 20), ("live-fast", 8)])
@pytest.mark.parametrize("sample_rate", [16_000, 22_050, 44_100, 48_000, 96_000])
def test_profile_protects_with_each_preset_and_sample_rate(
    profile_path, ge2e_encoder, speech, preset, max_latency_ms, sample_rate
):
    guard = streamguard.Guard(profile=profile_path, preset=preset)
    protected = render_speech(guard, speech[:96_000], sample_rate)
    assert ge2e_encoder.embed(protected) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold
    assert guard.latency_samples / sample_rate <= max_latency_ms / 1000


@pytest.mark.parametrize("preset", ["live", "live-fast"])
def test_inference_matches_training_forward_pass(speech, preset, monkeypatch):
    monkeypatch.setattr("streamguard.engine.guard.make_guard_config", make_config_without_normalization)
    shaping, clip = load_preset(preset).shaping, speech[:30_000]
    frames_per_step = round(8 / shaping.hop_ms)
    training_shaper = DifferentiableShaper.from_clips(clip[None], 16_000, shaping, torch.device("cpu"))
    stft = training_shaper.stft
    power = training_shaper.compute_power() / stft.full_scale_power
    step_gains, _ = load_base_guard({})(power[:, ::frames_per_step], torch.zeros(1, STATE_SIZE))
    frame_gains = step_gains.detach().repeat_interleave(frames_per_step, dim=1)[:, : power.shape[1]]
    expected = training_shaper(training_shaper.compute_perturbation(frame_gains * shaping.max_gain_db))[0]

    peak_power = compute_peak_power(stft, stft.compute_spectra(clip[:, None]))
    shaper = Shaper(shaping, NetworkGainSource(BASE_GUARD_GRAPH_PATH.read_bytes(), shaping), peak_power=peak_power)
    np.testing.assert_allclose(render_speech(shaper, clip), expected, atol=2e-4)


def test_nan_gains_produce_silence(speech):
    guard = streamguard.Guard(Profile((), make_constant_guard(float("nan"))))
    assert not render_speech(guard, speech[:8000]).any()


def test_guard_rejects_other_preset_type_and_invalid_graph(profile_path):
    with pytest.raises(PresetError, match="balanced uses no guard"):
        streamguard.Guard(profile_path, preset="balanced")
    with pytest.raises(ProfileError, match="guard does not run"):
        streamguard.Guard(Profile((), b"no graph"))


def test_stored_format_1_profile_loads_and_protects(speech, ge2e_encoder):
    """The first release with profiles wrote this file. Never regenerate it."""
    profile = load_profile(STORED_PROFILE_PATH)
    (entry,) = profile.encoders
    assert (entry.name, entry.weights_digest, entry.protected) == ("ge2e", ge2e_encoder.weights_digest, True)
    assert ge2e_encoder.embed(speech) @ entry.embedding > 0.95
    assert ge2e_encoder.embed(render_speech(streamguard.Guard(profile), speech)) @ entry.embedding < entry.threshold


def test_protect_with_profile_does_not_import_torch(run_cli, profile_path, tmp_path):
    output_path = tmp_path / "output.flac"
    assert not command_imports_torch("protect", SAMPLE_PATH, "--profile", profile_path, "-o", output_path)
    assert run_cli("check", output_path, "--voice", profile_path)[0] == 0
    assert run_cli("check", SAMPLE_PATH, "--voice", profile_path)[0] == 3
    conflicting_args = ["--profile", profile_path, "--preset", "strong"]
    assert run_cli("protect", SAMPLE_PATH, *conflicting_args, "-o", tmp_path / "rejected.flac")[0] == 2


def test_unenrolled_second_speaker_is_protected(run_cli, profile_path, tmp_path, speech):
    second_speaker = read_mono(DATA_DIRECTORY / "cohort" / "john.opus")[:96_000]
    input_path = tmp_path / "two-speakers.wav"
    soundfile.write(input_path, np.concatenate([speech[:96_000], second_speaker]), 16_000)
    exit_code, stdout, _ = run_cli("protect", input_path, "--profile", profile_path, "--json")
    assert (exit_code, [speaker["verdict"] for speaker in json.loads(stdout)["speakers"]]) == (0, ["protected"] * 2)


def test_bench_measures_declared_latency_without_torch(run_cli, tmp_path):
    assert not command_imports_torch("bench", "--blocks", 100)
    exit_code, stdout, _ = run_cli("bench", "--blocks", 100, "--json", "--plot", tmp_path / "plot.png")
    assert_released_keys("bench", parse_json_lines(stdout))
    rows = {(row["preset"], row["sample_rate"], row["block_frames"]): row for row in parse_json_lines(stdout)}
    assert (exit_code, len(rows)) == (0, 18)
    assert rows["live", 48_000, 480]["latency_ms"] == pytest.approx(767 / 48)
    assert rows["live-fast", 16_000, 128]["latency_ms"] == pytest.approx(127 / 16)
    assert all(row["microphone_to_app_ms"] is None for row in rows.values())  # There is no sound server.
    if shutil.which("cc"):
        assert all(row["plugin"]["latency_ms"] == row["latency_ms"] and row["plugin"]["rtf"] for row in rows.values())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_without_compiler_reports_guard_only(run_cli, monkeypatch):
    monkeypatch.setenv("CC", "absent-compiler")
    exit_code, stdout, stderr = run_cli("bench", "--blocks", 100)
    assert (exit_code, "live-fast" in stdout, "plug-in" in stdout) == (0, True, False)
    assert "The plug-in was not measured: the plug-in needs a C compiler" in stderr
