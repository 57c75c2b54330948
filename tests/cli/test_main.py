"""`--version`, closed standard streams and an ASCII locale."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import yaml

import streamguard

COMMAND = [sys.executable, "-m", "streamguard"]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run_with_redirection(redirection, *command):
    return subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", *command], capture_output=True, text=True)


def run_in_ascii_locale(*arguments):
    return subprocess.run([*COMMAND, *arguments], env=os.environ | ASCII_LOCALE, capture_output=True)


def test_version_is_that_of_the_project(run_cli):
    version = importlib.metadata.version("streamguard")
    assert streamguard.__version__ == version
    assert run_cli("--version") == (0, f"streamguard {version}\n", "")


@pytest.mark.parametrize("redirection", ["<&-", ">&-"])
def test_pipe_with_closed_stream_prints_single_line_error(redirection):
    result = run_with_redirection(redirection, *COMMAND, "pipe", "--rate", "16000", "--preset", "disguise")
    assert (result.returncode, result.stderr.count("\n"), "is closed" in result.stderr) == (2, 1, True)


@pytest.mark.usefixtures("ge2e_encoder")
def test_enroll_without_standard_input_asks_for_files(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    exit_code, _, stderr = run_cli("enroll", "--encoder", "ge2e")
    sys.stdin.close()
    assert (exit_code, "pass audio files" in stderr) == (2, True)


def test_no_file_gets_the_descriptor_of_closed_standard_input():
    script = (
        "import os, sys; from streamguard.cli.standard_streams import prepare_standard_streams;"
        "prepare_standard_streams(); file = open(sys.executable); print(os.read(0, 1))"
    )
    assert run_with_redirection("<&-", sys.executable, "-c", script).stdout == "b''\n"


def test_printed_preset_is_utf8_in_ascii_locale(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: balanced\ndescription: Zoë ×2", encoding="utf-8")
    assert yaml.safe_load(run_in_ascii_locale("presets", tmp_path / "own.yaml").stdout)["description"] == "Zoë ×2"


def test_non_ascii_file_name_is_protected_in_ascii_locale(speech_wav_path, profile_args):
    path = speech_wav_path.rename(speech_wav_path.with_name("Zoë.wav"))
    result = run_in_ascii_locale("protect", path, *profile_args)
    assert (result.returncode, b"Not recognised by ge2e" in result.stdout) == (0, True), result.stderr
    assert path.with_name("Zoë.protected.wav").exists()
