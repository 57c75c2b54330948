"""Runs `streamguard live` as a child process, and watches or mutes the instance that is running, whoever started it."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from streamguard.app.settings import AppSettings, PresetChoice
from streamguard.errors import StreamGuardError, UsageError
from streamguard.streaming.devices.factory import detect_sound_system
from streamguard.streaming.live.control import NotRunningError, send_command

_STOP_TIMEOUT_S = 15
_ERROR_PREFIX = "streamguard: "


def describe_sound_system() -> dict[str, Any]:
    sound_system = detect_sound_system()
    microphones = [
        {"name": device.name, "label": device.label}
        for device in sound_system.list_devices()
        if device.direction == "input" and not device.is_virtual
    ]
    return {"microphones": microphones, "can_set_default": sound_system.can_set_default}


class _LiveChild:
    """One run of `live --json`. It ends by itself if this process dies, because its standard output breaks."""

    def __init__(self, options: list[str]) -> None:
        # -P keeps the working directory out of the module search path.
        command = [sys.executable, "-P", "-m", "streamguard", "live", "--json", *options]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace")
        self.messages: list[str] = []  # the distinct lines of standard error
        self.summary: dict[str, Any] | None = None
        self._was_stopped = False
        self._readers = [threading.Thread(target=read, daemon=True) for read in (self._read_stdout, self._read_stderr)]
        for reader in self._readers:
            reader.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None or any(reader.is_alive() for reader in self._readers)

    @property
    def error(self) -> str | None:
        """Why the process ended without a summary, unless it was stopped."""
        if self.is_running or self.summary or self._was_stopped:
            return None
        errors = [line.removeprefix(_ERROR_PREFIX) for line in self.messages if line.startswith(_ERROR_PREFIX)]
        return errors[-1] if errors else f"the process ended with exit status {self._process.returncode}"

    def stop(self) -> None:
        assert self._process.stdin
        self._was_stopped = self._was_stopped or self._process.poll() is None
        with suppress(OSError, ValueError), self._process.stdin as stdin:
            stdin.write("q")
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for reader in self._readers:
            reader.join(_STOP_TIMEOUT_S)

    def _read_stdout(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # A killed process may leave half a line.
                    self.summary = json.loads(line).get("summary")

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                if (message := line.strip()) not in self.messages:
                    self.messages.append(message)


class LiveController:
    """Its methods block, and may be called from any thread."""

    def __init__(self, settings: AppSettings) -> None:
        self._settings = settings
        self._child: _LiveChild | None = None
        self._lock = threading.Lock()

    def get_state(self) -> dict[str, Any]:
        """Return the current `live --json` record, if any, and what is known of the last child process."""
        child, record, error = self._child, None, None
        try:
            record = send_command("status")
        except NotRunningError:
            error = child and child.error
        except StreamGuardError as status_error:
            error = str(status_error)
        is_child_running = child is not None and child.is_running
        return {
            "record": record,
            "is_child_running": is_child_running,
            "messages": list(child.messages) if child and is_child_running else [],
            "summary": child and child.summary,
            "error": error,
        }

    def start(self, choice: PresetChoice, microphone: str | None, *, mute_on_accept: bool, make_default: bool) -> None:
        """Start the child, and return before it has loaded its models. Raises `UsageError` if `live` is running."""
        settings = self._settings
        options = [
            f"--preset={choice.source}",
            f"--device={settings.device}",
            *(f"--encoder={source}" for source in settings.encoders),
            *(f"--without={name}" for name in settings.excluded_encoders),
            *([f"--profile={settings.profile_path}"] if choice.needs_profile else []),
            *([f"--input={microphone}"] if microphone else []),
            *(["--mute-if-recognised"] if mute_on_accept else []),
            *(["--make-default"] if make_default else []),
        ]
        with self._lock:
            state = self.get_state()
            if state["record"] or state["is_child_running"]:
                raise UsageError("the live microphone is already running")
            self._child = _LiveChild(options)

    def set_muted(self, is_muted: bool) -> None:
        send_command("mute" if is_muted else "unmute")

    def stop(self) -> None:
        """Stop the child, if any. An instance that was started elsewhere keeps running."""
        with self._lock:
            if self._child:
                self._child.stop()
