"""Smoke runs of the benchmarks in bench/, and the check that every script has a smoke run."""

import ast
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.guards import ONE_STEP_GUARD_YAML
from tests.support.interference import make_music
from tests.support.markdown import parse_tables
from tests.support.paths import REPOSITORY_ROOT
from tests.support.signals import make_noise
from tests.support.sound_server import is_installed
from tests.support.synthetic_corpus import read_voice, write_wav

pytestmark = pytest.mark.model_download
GE2E_ARGUMENTS = ("--encoders", "ge2e")


def list_script_modules():
    paths = [path for path in (REPOSITORY_ROOT / "bench").rglob("*.py") if '"__main__"' in path.read_text("utf-8")]
    module_names = (".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts) for path in paths)
    return {name.removesuffix(".__main__") for name in module_names}


def list_smoke_tested_modules():
    """Return the first argument of every `run_script` call in this directory's tests."""
    trees = [ast.parse(path.read_text("utf-8")) for path in Path(__file__).parent.glob("test_*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {ast.literal_eval(call.args[0]) for call in calls if ast.unparse(call.func) == "run_script"}


def test_every_script_has_a_smoke_run():
    assert list_smoke_tested_modules() == list_script_modules()


def test_broadcast_evaluates_piped_trials(run_script, evaluation_corpus, tmp_path):
    preset_path = tmp_path / "one-step.yaml"
    preset_path.write_text(
        "extends: broadcast\noptimiser: {steps: 1, retries: 0, words: 0}\nstreaming: {chunk_s: 5, work_s: 5}"
    )
    output = run_script("bench.broadcast", "--preset", preset_path, "--channels", "direct")
    (quality,), (acceptance,) = parse_tables(output)
    assert "RTF" in output
    assert float(quality["STOI"]) > 0.8  # A trial that is cut at the wrong offset scores far lower.
    assert acceptance["Clean"] == "100%"


def test_golden_outputs_prints_one_hash_per_output(run_script, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The script sets it; this restores it afterwards.
    lines = run_script("bench.golden_outputs", "--groups", "guard").splitlines()
    assert len(lines) == 4
    assert all(re.fullmatch(r"[0-9a-f]{16} .+", line) for line in lines)


def test_release_comparison_times_both_commands(run_script, training_corpus, monkeypatch):
    importlib.import_module("bench.speed")  # Other tests need its real command.
    monkeypatch.setattr("bench.common.STREAMGUARD_COMMAND", ("sh", "-c", 'echo "$@" >> commands.txt', "sh"))
    arguments = ("--speakers", "cori", "john", "--seconds", 4, *GE2E_ARGUMENTS)
    (rows,) = parse_tables(run_script("bench.release_comparison", "true", *arguments))
    assert [(row["Audio"], row["Release"]) for row in rows] == [
        ("conversation, 4 s", "baseline"),
        ("conversation, 4 s", "this release"),
    ]
    assert Path("commands.txt").read_text().count("protect --overwrite --preset balanced --encoder ge2e") == 2


def test_gpu_compares_and_times_the_cpu(run_script, one_step_preset_args):
    sizes = ("--seconds", 10, "--enrollment-seconds", 8, "--cpu-enrollment-steps", 1, "--baseline-steps", 1)
    output = run_script("bench.gpu", "--device", "cpu", *GE2E_ARGUMENTS, *one_step_preset_args, *sizes)
    comparisons, timings = parse_tables(output)
    assert [float(row["Cosine"]) for row in comparisons] == pytest.approx([1] * 4, abs=1e-4)
    assert [row["Job"] for row in timings[1:]] == ["protect, 1 s", "enroll, 1 steps"]


def test_guard_enrolls_and_evaluates_both_conditions(run_script, corpus, tmp_path):
    corpus.add_speaker("eval", "cori", read_voice("cori"), [28, 2], enrollment_count=1)
    corpus.add_speaker("eval", "john", read_voice("john"), [2, 2], enrollment_count=1)
    noise = make_noise(16_000)[:, 0]
    write_wav(corpus.directory / "noise" / "white.wav", noise)
    write_wav(corpus.directory / "rooms" / "decay.wav", noise[:800] * np.exp(-np.arange(800) / 100))
    preset_path = tmp_path / "one-step.yaml"
    preset_path.write_text(ONE_STEP_GUARD_YAML)
    options = ("--speakers", "cori", "--preset", preset_path, "--channels", "direct")
    tables = parse_tables(run_script("bench.guard", *options, *GE2E_ARGUMENTS))
    assert [row["Preset"] for (row,) in tables[::2]] == [
        "one-step, reverberation and noise",
        "one-step, maximum strength",
    ]
    assert len(list(tmp_path.glob("out/profiles/cori-*.sgp"))) == 1


def test_interfaces_times_selected_rows_and_resumes(run_script, evaluation_corpus, tmp_path):
    sizes = ("--minutes", 1, "--files", 2, "--speaker", "cori")
    selection = ("--only", "`presets`", "disguise` 1 min", "masking_threshold` 2 files")
    (rows,) = parse_tables(run_script("bench.interfaces", *sizes, *selection, "--plot", "speed.png"))
    assert [row["Interface"] for row in rows] == [
        "`pipe --preset disguise`",
        "`presets`",
        "`streamguard.masking_threshold`",
    ]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert parse_tables(run_script("bench.interfaces", *sizes, *selection)) == [rows]


def test_leaks_scores_restored_and_concatenated_output(run_script, corpus, one_step_preset_args):
    corpus.add_speaker("eval", "cori", read_voice("cori"), [1] * 8 + [2])
    sizes = ("--files", 1, "--array-speakers", 1, "--array-seconds", 1, "--total-seconds", 2)
    (restoration,), (concatenation,) = parse_tables(run_script("bench.leaks", *sizes, *one_step_preset_args))
    assert restoration["Case"] == "hum"
    assert float(restoration["Input, restored"]) > 0.6
    assert concatenation["All arrays: mean, max, accepted"].endswith("of 1")


def test_limit_tabulates_each_threshold(run_script, corpus):
    corpus.add_speaker("train", "cori", read_voice("cori"), [1.5] * 10)
    for name in ("john", "ljspeech"):
        corpus.add_speaker("train", name, read_voice(name), [2])
    output = run_script("bench.limit", *GE2E_ARGUMENTS, "--steps", 1)
    (rows,) = parse_tables(output)
    assert "3 real speakers" in output
    assert [row["Normalized score"] for row in rows] == ["1.0", "0.9", "0.8", "0.7"]
    assert all(row["Clips below it"].endswith("of 1") for row in rows)


def test_live_simulation_reports_the_delay(run_script, evaluation_corpus, profile_path):
    output = run_script("bench.live", "--speaker", "cori", "--simulate", profile_path, "--minutes", 0.05)
    ((row,),) = parse_tables(output)
    assert row["Hour"] == "1"
    assert 16 < float(row["Delay"].split()[0]) < 150  # The guard alone has 16 ms.


@pytest.mark.sound_server
@pytest.mark.skipif(not is_installed("pulseaudio"), reason="pulseaudio is not installed")
def test_live_soak_measures_both_paths(run_script, evaluation_corpus, profile_args):
    output = run_script("bench.live", "--speaker", "cori", "--minutes", 0.05, *profile_args)
    (rows,) = parse_tables(output)
    assert [row["Path"] for row in rows] == ["pulseaudio, `live`", "pulseaudio, pass-through"]
    assert "readings accepted" in output
    (delay_rows,) = parse_tables(run_script("bench.live", "--delay", "--minutes", 0.03, *profile_args))
    assert float(delay_rows[0]["Median"].split()[0]) > 16  # the guard's own latency


def test_references_prints_the_campplus_path(run_script, campplus_path):
    assert run_script("bench.references") == f"{campplus_path}\n"


def test_speakers_distinguishes_two_voices(run_script, corpus):
    for name in ("cori", "john"):
        corpus.add_speaker("eval", name, read_voice(name), [4, 4])
    ((row,),) = parse_tables(run_script("bench.speakers", "--clips", 1, *GE2E_ARGUMENTS))
    assert (row["One counted as one"], row["Alert: enrolled"]) == ("2 of 2", "0 of 2")


def test_speed_prints_three_tables(run_script, training_corpus, tmp_path):
    preset_path = tmp_path / "one-step.yaml"
    preset_path.write_text("extends: balanced\noptimiser: {steps: 1, retries: 0, words: 0}")
    sizes = ("--seconds", 1, "--blocks", 50, "--baseline-steps", 1)
    output = run_script("bench.speed", "--speaker", "cori", "--jobs", f"{preset_path}:ge2e", *sizes)
    masking, protection, guards = parse_tables(output)
    assert all(float(row["µs per frame"]) > 0 for row in masking)
    assert protection[1]["Job"] == "`one-step`, `ge2e`"
    assert "`live`, 16.0 ms latency" in [row["48 kHz, 480-sample blocks"] for row in guards]


def test_vad_detects_more_voice_than_music(run_script, evaluation_corpus, tmp_path):
    write_wav(tmp_path / "music" / "chords.wav", make_music(32_000))
    write_wav(tmp_path / "singing" / "voice.wav", read_voice("ljspeech")[:32_000])
    (rows,) = parse_tables(run_script("bench.vad", "music", "singing"))
    detected = {row["Audio"]: int(row["Detected"].rstrip("%")) for row in rows}
    assert len(detected) == 6
    assert detected["Singing"] > detected["Instrumental music"]


def test_voice_shifts_evaluates_a_shift(run_script, evaluation_corpus):
    (quality,), (acceptance,) = parse_tables(run_script("bench.voice_shifts", "1.2,1.1", *GE2E_ARGUMENTS))
    assert quality["Preset"] == acceptance["Preset"] == "pitch ×1.2, formants ×1.1"
    assert float(quality["PESQ"]) < 4


def test_api_times_each_length(run_script, profile_path, speech_wav_path):
    arguments = ("--seconds", 1, 2, "--cases", "protect_file", "check_profile")
    (rows,) = parse_tables(run_script("bench.api", profile_path, speech_wav_path, *arguments))
    assert [list(row) for row in rows] == [["Case", "1 s", "2 s"]] * 2
