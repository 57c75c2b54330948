"""What a program written for release 0.1.0 relies on. Slow commands' keys are checked in their own tests."""

import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import streamguard_presets
import typer
import yaml

import streamguard
from streamguard.cli.main import app
from streamguard.engine.processor import Processor
from tests.support.released import (
    RELEASE_DIRECTORY,
    assert_released_keys,
    describe_commands,
    describe_signature,
    load_released_interface,
)

RELEASED = load_released_interface()


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_command_keeps_flags_and_defaults(command):
    current = describe_commands(typer.main.get_command(app))[command]
    assert {flag: current.get(flag) for flag in RELEASED["commands"][command]} == RELEASED["commands"][command]


def test_python_names_are_exported():
    assert all(callable(getattr(streamguard, name)) for name in RELEASED["names"])
    assert Processor.__abstractmethods__ == {"_prepare", "_process", "reset"}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_python_signature_is_unchanged(name):
    assert describe_signature(reduce(getattr, name.split("."), streamguard)) == RELEASED["signatures"][name]


def test_protect_and_check_keep_json_keys(run_cli, speech_wav_path, profile_args):
    record = json.loads(run_cli("protect", speech_wav_path, *profile_args, "--json")[1])
    assert_released_keys("protect", record)
    output = run_cli("check", record["output"], "--voice", speech_wav_path, "--encoder", "ge2e", "--json")[1]
    assert_released_keys("check", json.loads(output))


@pytest.mark.parametrize("path", sorted(RELEASE_DIRECTORY.glob("presets/*.yaml")), ids=lambda path: path.stem)
def test_stored_preset_opens_whole(run_cli, path):
    expected = yaml.safe_load(path.read_text())
    if "optimiser" in expected:  # Later keys default to the released behavior.
        expected["optimiser"] |= {
            "inner_steps": 1,
            "early_stop": -3,
            "single_target": {"max_ge2e_inner_steps": 50, "quality_weight": 1},
            "momentum": 0.6,
            "min_snr_db": 25,
            "warm_start_db": 0,
        }
    if "enrolment" in expected:
        expected["enrolment"] |= {"min_pesq": 3.7, "contrast": {}}  # No `target_pesq`, so no effect.
        expected["enrolment"] |= dict.fromkeys(["stand_ins", "disturbance", "noise_cost", "warp", "extra_margin_db"], 0)
    assert yaml.safe_load(run_cli("presets", path)[1]) == expected


@pytest.mark.parametrize("path", sorted(RELEASE_DIRECTORY.glob("systems/*.yaml")), ids=lambda path: path.stem)
def test_stored_system_opens_whole(tmp_path, path):
    from streamguard.config.system import load_system

    text = path.read_text().replace("PACKAGE_DATA", str(Path(streamguard_presets.__file__).parent))
    (tmp_path / "own.yaml").write_text(text)
    values = load_system(tmp_path / "own.yaml").model_dump(
        mode="json", by_alias=True, exclude={"name"}, exclude_none=True
    )
    assert values == yaml.safe_load(text)
    assert "weights" not in values or Path(values["weights"]).is_file()


@pytest.mark.parametrize("name", RELEASED["calibration_paths"])
def test_stored_calibration_is_found(run_cli, ge2e_encoder, speech_wav_path, tmp_path, monkeypatch, name):
    from streamguard.runtime.model_store import get_models_directory

    for model in ("ge2e", "silero-vad", "pyannote-segmentation"):
        if (get_models_directory() / model).exists():
            shutil.copytree(get_models_directory() / model, tmp_path / "models" / model)
    monkeypatch.setenv("STREAMGUARD_MODELS", str(tmp_path / "models"))
    calibration_path = tmp_path / "models" / RELEASED["calibration_paths"][name]
    calibration_path.parent.mkdir(exist_ok=True)
    shutil.copy(RELEASE_DIRECTORY / "calibration.json", calibration_path)
    source = name if name == "ge2e" else RELEASE_DIRECTORY / name
    output = run_cli("check", speech_wav_path, "--voice", speech_wav_path, "--encoder", source, "--json")[1]
    (scores,) = json.loads(output)["encoders"]
    assert (scores["limit"], scores["calibrated_on"]) == (0.625, "12 speakers in voices")
