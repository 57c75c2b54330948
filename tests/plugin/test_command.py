"""`streamguard plugin install` and `remove`."""

import shutil
import stat
from dataclasses import replace

import numpy as np
import pytest

from streamguard.config.profile import load_profile
from streamguard.engine.guard import Guard
from streamguard.engine.guard_weights import load_guard_weights
from streamguard.plugin.host import PluginProcessor
from streamguard.plugin.library import LIBRARY_NAME


@pytest.fixture
def installed_path(bundle_path, tmp_path):
    """A copy of the bundle in `tmp_path`."""
    return shutil.copytree(bundle_path, tmp_path / "lv2" / bundle_path.name)


def read_files(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_bundle_is_private_and_holds_weights_but_no_embedding(bundle_path, profile_path):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in bundle_path.parent.rglob("*")}
    assert modes == {"streamguard.lv2": 0o700, "manifest.ttl": 0o600, "streamguard.so": 0o600}
    profile, content = load_profile(profile_path), b"".join(read_files(bundle_path).values())
    assert load_guard_weights(profile.guard_graph).values.tobytes() in content
    values = [value for value in profile.encoders[0].embedding if value][:2]
    for encode in (str.encode, np.float32, np.float64):
        encodings = (encode(str(value)) for value in values)
        assert not any(bytes(memoryview(encoding)) in content for encoding in encodings)


@pytest.mark.usefixtures("bundle_path")
def test_install_and_remove_use_default_directory_and_profile(
    run_cli, profile_path, default_profile_path, tmp_path, monkeypatch
):
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    monkeypatch.setattr("sys.platform", "linux")
    shutil.copy(profile_path, default_profile_path)
    exit_code, stdout, stderr = run_cli("plugin", "install")
    assert (exit_code, f"{tmp_path}/.lv2/streamguard.lv2" in stdout, "scores nothing" in stderr) == (0, True, True)
    shutil.copytree(tmp_path / ".lv2/streamguard.lv2", tmp_path / ".lv2/.streamguard-build-killed")
    assert "Removed" in run_cli("plugin", "remove")[1]
    assert not any((tmp_path / ".lv2").iterdir())
    assert run_cli("plugin", "remove")[:2] == (0, f"No plug-in is installed in {tmp_path}/.lv2\n")


def test_install_replaces_bundle_and_reports_unprotected_enrollment(run_cli, installed_path, profile_path, tmp_path):
    profile = load_profile(profile_path)
    replace(profile, encoders=(profile.encoders[0].model_copy(update={"protected": False}),)).save(tmp_path / "a.sgp")
    installed_path.chmod(0o755)
    options = ["--profile", tmp_path / "a.sgp", "--preset", "live-fast", "-o", installed_path.parent]
    exit_code, _, stderr = run_cli("plugin", "install", *options)
    assert (exit_code, "NOT PROTECTED" in stderr, stat.S_IMODE(installed_path.stat().st_mode)) == (3, True, 0o700)
    plugin = PluginProcessor(installed_path / LIBRARY_NAME)
    plugin.prepare(48_000, 480)
    assert plugin.latency_samples == 383


@pytest.mark.parametrize(
    ("variables", "options", "expected_exit_code", "expected_message"),
    [
        ({"PATH": "", "CC": ""}, [], 1, "needs a C compiler, and none was found (tried cc, gcc, clang). Install one"),
        ({"CC": "absent-compiler -m64"}, [], 1, "(tried absent-compiler)"),
        ({"CC": "false"}, [], 1, "false exited with status 1"),
        ({}, ["--preset", "disguise"], 2, "uses no guard"),
        ({}, ["--profile", "absent.sgp"], 1, "no profile at absent.sgp"),
    ],
)
def test_failed_install_keeps_earlier_bundle(
    run_cli, installed_path, profile_path, monkeypatch, variables, options, expected_exit_code, expected_message
):
    for name, value in {"STREAMGUARD_PROFILE": str(profile_path), **variables}.items():
        monkeypatch.setenv(name, value)
    expected_files = read_files(installed_path.parent)
    exit_code, stdout, stderr = run_cli("plugin", "install", *options, "-o", installed_path.parent)
    assert (exit_code, stdout, expected_message in stderr) == (expected_exit_code, "", True)
    assert read_files(installed_path.parent) == expected_files


@pytest.mark.usefixtures("bundle_path")
def test_library_that_differs_from_guard_is_not_installed(run_cli, profile_args, tmp_path, monkeypatch):
    monkeypatch.setattr(Guard, "_process", lambda _, audio: audio)
    exit_code, _, stderr = run_cli("plugin", "install", *profile_args, "-o", tmp_path / "lv2")
    assert (exit_code, "differs from the guard" in stderr, read_files(tmp_path / "lv2")) == (1, True, {})


@pytest.mark.parametrize("subcommand", ["install", "remove"])
def test_foreign_files_are_never_replaced_or_removed(run_cli, installed_path, profile_path, monkeypatch, subcommand):
    monkeypatch.setenv("STREAMGUARD_PROFILE", str(profile_path))
    (installed_path / "notes.txt").write_text("mine")
    expected_files = read_files(installed_path)
    exit_code, _, stderr = run_cli("plugin", subcommand, "-o", installed_path.parent)
    assert (exit_code, "contains notes.txt" in stderr, read_files(installed_path)) == (1, True, expected_files)
