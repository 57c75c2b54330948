"""`streamguard service`, with mocks of the service managers. systemd's own parser checks the unit."""

import os
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from streamguard.errors import UsageError
from streamguard.streaming.service import SystemdManager, get_service_manager, load_mute_state
from tests.support.mock_service_manager import install_mock_manager, read_unit_command
from tests.support.mock_sounddevice import install_mock_sounddevice


@pytest.fixture(autouse=True)
def unit_path(monkeypatch, tmp_path):
    """The path of the unit. Every directory that the service uses is temporary."""
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    install_mock_sounddevice(monkeypatch, [("Microphone", 1, 0), ("BlackHole 2ch", 2, 2)])
    return tmp_path / "systemd" / "user" / "streamguard.service"


def test_install_writes_absolute_paths_and_uninstall_removes_unit(
    run_cli, monkeypatch, tmp_path, unit_path, profile_path
):
    list_calls = install_mock_manager(monkeypatch, tmp_path, "systemctl", output="dead")
    monkeypatch.chdir(profile_path.parent)
    arguments = ("--profile", profile_path.name, "--input", "micro", "--mute-if-recognised")
    assert run_cli("service", "install", *arguments)[0] == 0
    expected_arguments = {"--service", f"--profile={profile_path}", "--input=Microphone", "--mute-if-recognised"}
    assert expected_arguments < set(read_unit_command(unit_path))
    assert list_calls()[-2:] == ["--user enable streamguard.service", "--user restart streamguard.service"]
    exit_code, stdout, _ = run_cli("service", "status")
    assert (exit_code, "Service: dead" in stdout, "journalctl" in stdout) == (1, True, True)

    assert "will start muted" in run_cli("live", "--toggle")[2] and load_mute_state()
    assert run_cli("service", "uninstall")[0] == 0
    assert "--user disable --now streamguard.service" in list_calls()
    assert not unit_path.exists() and not load_mute_state()
    assert "not installed" in run_cli("service", "uninstall")[2]
    assert run_cli("service", "status", "--json")[:2] == (1, '{"service": "not installed", "live": null}\n')


def test_install_writes_nothing_without_service_manager(run_cli, monkeypatch, tmp_path, unit_path, profile_args):
    install_mock_manager(monkeypatch, tmp_path, "systemctl", output="Failed to connect to bus", exit_code=1)
    exit_code, _, stderr = run_cli("service", "install", *profile_args)
    assert (exit_code, "Failed to connect to bus" in stderr, unit_path.exists()) == (1, True, False)


def test_make_default_requires_sound_server(run_cli, profile_args):
    exit_code, _, stderr = run_cli("live", *profile_args, "--make-default")
    assert (exit_code, "requires PulseAudio or PipeWire" in stderr) == (2, True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_parses_special_characters_as_text(unit_path):
    unit_path.parent.mkdir(parents=True)
    command = [sys.executable, '--input=a "b" 100%h $HOME\\ é\nRestart=no']
    unit_path.write_bytes(SystemdManager().format_definition(command, {"NAME": "x y%h$z"}))
    environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    result = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit_path], env=environment, capture_output=True, text=True, check=True
    )
    # The dump escapes quotes, dollar signs, backslashes and line breaks. $$ becomes $ when the command runs.
    assert r'"--input=a \"b\" 100%h \$\$HOME\\ é\nRestart=no"' in result.stdout
    assert "Environment: NAME=x y%h$z" in result.stdout and "Restart: always" in result.stdout


def test_launchd_agent_is_kept_alive_and_replaced(monkeypatch, tmp_path):
    list_calls = install_mock_manager(monkeypatch, tmp_path, "launchctl", output="12\t0\tstreamguard.live")
    monkeypatch.setattr(sys, "platform", "darwin")
    manager = get_service_manager()
    manager.install(["--input=<a> & b"])
    agent = plistlib.loads(manager.path.read_bytes())
    assert (agent["KeepAlive"], agent["ProgramArguments"][-2:]) == (True, ["--service", "--input=<a> & b"])
    assert [call.split()[0] for call in list_calls()[-2:]] == ["bootout", "bootstrap"]
    assert manager.get_state() == "running"
    assert manager.uninstall() and not manager.path.exists()


def test_windows_has_no_service(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UsageError, match="requires systemd"):
        get_service_manager()
