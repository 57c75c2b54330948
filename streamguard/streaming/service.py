"""Installs `streamguard live` as a systemd user service or a launchd agent, and keeps its mute state."""

import os
import plistlib
import re
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from streamguard.errors import StreamGuardError, UsageError
from streamguard.runtime.atomic_write import write_atomically

_RESTART_DELAY_S = 2
_COMMAND_TIMEOUT_S = 60
# They select the code and the files that the installing command has validated.
_PATH_VARIABLES = ("STREAMGUARD_PROFILE", "STREAMGUARD_MODELS", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME")
_UNIT_NAME, _AGENT_LABEL = "streamguard.service", "streamguard.live"
_UNIT_TEMPLATE = """\
# Written by `streamguard service install`.
[Unit]
Description=StreamGuard protected microphone
After=pipewire-pulse.service pulseaudio.service
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Environment={environment}
Restart=always
RestartSec={restart_delay_s}
KillMode=mixed
TimeoutStopSec=10
SuccessExitStatus=3

[Install]
WantedBy=default.target
"""


class ServiceManager(ABC):
    """The system's manager of the user's services. Its methods raise `StreamGuardError` if it fails."""

    path: Path  # of the service's definition
    log_location: str

    @property
    def is_installed(self) -> bool:
        return self.path.exists()

    def install(self, live_arguments: Sequence[str]) -> None:
        """Run `streamguard live` with `live_arguments` now, at every login, and again whenever it ends."""
        # With -P, a directory named streamguard in the working directory cannot shadow the package.
        command = [sys.executable, "-P", "-m", "streamguard", "live", "--service", *live_arguments]
        environment = {name: str(Path(os.environ[name]).absolute()) for name in _PATH_VARIABLES if os.environ.get(name)}
        if python_path := os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(
                str(Path(entry).absolute()) for entry in python_path.split(os.pathsep)
            )
        definition = self.format_definition(command, environment)
        self.get_state()  # Nothing is written if the manager cannot be reached.
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(definition)
        self._start_service()

    def uninstall(self) -> bool:
        """Stop and remove the service. Return whether it was installed."""
        if not self.is_installed:
            return False
        self._remove_service()
        save_mute_state(is_muted=False)
        return True

    @abstractmethod
    def format_definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        """Return the content of the file at `path`."""

    @abstractmethod
    def get_state(self) -> str:
        """Return the manager's word for the state of the service."""

    @abstractmethod
    def _start_service(self) -> None:
        """Load the definition at `path`, and replace a running instance."""

    @abstractmethod
    def _remove_service(self) -> None:
        """Stop the service, and delete its definition."""


class SystemdManager(ServiceManager):
    def __init__(self) -> None:
        self.path = platformdirs.user_config_path() / "systemd" / "user" / _UNIT_NAME
        self.log_location = f"journalctl --user -u {_UNIT_NAME}"

    def format_definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        # systemd expands variables in a command's arguments, but not in its program or in Environment.
        words = [command[0], *(argument.replace("$", "$$") for argument in command[1:])]
        return _UNIT_TEMPLATE.format(
            command=" ".join(map(_quote_unit_word, words)),
            environment=" ".join(_quote_unit_word(f"{name}={value}") for name, value in environment.items()),
            restart_delay_s=_RESTART_DELAY_S,
        ).encode()

    def get_state(self) -> str:
        return self._run_systemctl("show", "--property=SubState", "--value", _UNIT_NAME).strip()

    def _start_service(self) -> None:
        self._run_systemctl("enable", _UNIT_NAME)  # This also reloads the definitions.
        self._run_systemctl("restart", _UNIT_NAME)

    def _remove_service(self) -> None:
        self._run_systemctl("disable", "--now", _UNIT_NAME)
        self.path.unlink()
        self._run_systemctl("daemon-reload")

    def _run_systemctl(self, *arguments: str) -> str:
        return _run_command("systemctl", "--user", *arguments)


class LaunchdManager(ServiceManager):
    """This has not been run on macOS."""

    def __init__(self) -> None:
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{_AGENT_LABEL}.plist"
        self.log_location = str(Path.home() / "Library" / "Logs" / "streamguard.log")
        self._domain = f"gui/{os.getuid()}"

    def format_definition(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        agent = {
            "Label": _AGENT_LABEL,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(environment),
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": _RESTART_DELAY_S,
            "ProcessType": "Interactive",  # launchd throttles the CPU of other agents.
            "StandardErrorPath": self.log_location,
        }
        return plistlib.dumps(agent)

    def get_state(self) -> str:
        for line in _run_command("launchctl", "list").splitlines():
            if line.split()[-1:] == [_AGENT_LABEL]:  # The columns are PID, status and label.
                return "waiting" if line.startswith("-") else "running"
        return "unloaded"

    def _start_service(self) -> None:
        self._unload_agent()
        _run_command("launchctl", "bootstrap", self._domain, str(self.path))

    def _remove_service(self) -> None:
        self._unload_agent()
        self.path.unlink()

    def _unload_agent(self) -> None:
        if self.get_state() != "unloaded":
            _run_command("launchctl", "bootout", f"{self._domain}/{_AGENT_LABEL}")


def get_service_manager() -> ServiceManager:
    """Return this system's manager, or raise `UsageError` if there is none."""
    if sys.platform == "linux":
        return SystemdManager()
    if sys.platform == "darwin":
        return LaunchdManager()
    raise UsageError("a service requires systemd (Linux) or launchd (macOS): run `streamguard live` instead")


def is_service_installed() -> bool:
    return sys.platform in ("linux", "darwin") and get_service_manager().is_installed


def load_mute_state() -> bool:
    """Return whether the service is to start muted."""
    return _get_mute_marker_path().exists()


def save_mute_state(*, is_muted: bool) -> None:
    """Store the service's mute state, so that it survives a restart and a reboot."""
    if is_muted:
        with write_atomically(_get_mute_marker_path()):
            pass
    else:
        _get_mute_marker_path().unlink(missing_ok=True)


def _get_mute_marker_path() -> Path:
    return platformdirs.user_state_path("streamguard") / "muted"


def _quote_unit_word(word: str) -> str:
    """Quote `word` as systemd.syntax(7) specifies, and escape the specifier character."""
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped}"'.replace("%", "%%")


def _run_command(*command: str) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S, check=False
        )
    except FileNotFoundError as error:
        raise StreamGuardError(f"{command[0]} is not installed: start `streamguard live` at login instead") from error
    except subprocess.TimeoutExpired as error:
        raise StreamGuardError(f"`{' '.join(command)}` did not finish in {_COMMAND_TIMEOUT_S} s") from error
    if result.returncode:
        raise StreamGuardError(f"`{' '.join(command)}` failed: {' '.join(result.stderr.split())}")
    return result.stdout
