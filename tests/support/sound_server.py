"""A private PulseAudio or PipeWire server with a fake microphone, and a `streamguard live` process on it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.support.polling import wait_until

SAMPLE_RATE = 48_000
SERVER_PROGRAMS = {
    "pulseaudio": ["pulseaudio"],
    "pipewire": ["dbus-daemon", "pipewire", "wireplumber", "pipewire-pulse"],
}
LIVE_COMMAND = (sys.executable, "-m", "streamguard", "live")
_MODULE_FORMAT_ARGS = [f"rate={SAMPLE_RATE}", "channels=1", "channel_map=mono", "format=float32le"]
_CLIENT_FORMAT_ARGS = ["--raw", "--format=float32le", f"--rate={SAMPLE_RATE}", "--channels=1"]


def is_installed(kind):
    """Return whether the programs for the server `kind`, a key of `SERVER_PROGRAMS`, are on the path."""
    return all(map(shutil.which, [*SERVER_PROGRAMS[kind], "pactl"]))


class SoundServer:
    """The source `fake_mic` captures what is played to the sink `room`.

    `server_env` holds the variables that direct a client to this server and no other. `env` adds them to `os.environ`.
    With `start_new_session`, each program has its own session, and so its own scheduling group, as on a desktop.
    """

    def __init__(self, kind, *, start_new_session=False):
        self.kind, self.start_new_session = kind, start_new_session
        self.directory = Path(tempfile.mkdtemp(prefix="sg"))  # Short, because the length of socket paths is limited.
        self.server_env = {
            "XDG_RUNTIME_DIR": str(self.directory),
            "XDG_CONFIG_HOME": str(self.directory),
            "XDG_STATE_HOME": str(self.directory),
            "PULSE_SERVER": f"unix:{self.directory}/pulse/native",
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.directory}/bus",
            "DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={self.directory}/bus",
            "JACK_NO_START_SERVER": "1",
        }
        self.env = os.environ | self.server_env
        self._processes, self._recorders = [], []

    def __enter__(self):
        try:
            self.start_processes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill_processes()
        shutil.rmtree(self.directory)

    def start_processes(self):
        """Start the server, and create `room` and `fake_mic`."""
        (self.directory / "pulse").mkdir(exist_ok=True)
        for socket_name in ("bus", "pipewire-0", "pulse/native"):
            (self.directory / socket_name).unlink(missing_ok=True)
        if self.kind == "pulseaudio":
            options = ["--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm=yes"]
            protocol = f"module-native-protocol-unix socket={self.directory}/pulse/native auth-anonymous=1"
            self.process = self._spawn_process("pulseaudio", "-n", *options, "--realtime=no", "-L", protocol)
        else:
            bus_address = self.env["DBUS_SESSION_BUS_ADDRESS"]
            self._spawn_process("dbus-daemon", "--session", "--nofork", f"--address={bus_address}")
            wait_until((self.directory / "bus").exists)
            self._spawn_process("pipewire")
            wait_until((self.directory / "pipewire-0").exists)
            self._spawn_process("wireplumber")
            self.process = self._spawn_process("pipewire-pulse")
        wait_until(lambda: subprocess.run(["pactl", "info"], env=self.env, capture_output=True).returncode == 0)
        self.add_sink("room")
        self.add_microphone()

    def kill_processes(self):
        """Kill the server, and the players and recorders that were started on it."""
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()

    def run_pactl(self, *arguments):
        return subprocess.run(["pactl", *arguments], env=self.env, capture_output=True, text=True, check=True).stdout

    def add_sink(self, name):
        self.run_pactl("load-module", "module-null-sink", f"sink_name={name}", "norewinds=1", *_MODULE_FORMAT_ARGS)

    def add_microphone(self, name="fake_mic"):
        name_args = [f"source_name={name}", f"source_properties=device.description={name}"]
        self.run_pactl("load-module", "module-remap-source", "master=room.monitor", *name_args, *_MODULE_FORMAT_ARGS)
        wait_until(lambda: f"\t{name}\t" in self.run_pactl("list", "short", "sources"))

    def remove_device(self, name):
        module_lines = self.run_pactl("list", "short", "modules").splitlines()
        (module_line,) = (line for line in module_lines if f"_name={name} " in line)
        self.run_pactl("unload-module", module_line.split()[0])

    def play_audio(self, waveform):
        """Start to play a mono `waveform` at `SAMPLE_RATE` to `room`, and return the player process."""
        arguments = ["--device=room", "--latency-msec=300", *_CLIENT_FORMAT_ARGS]  # no gaps on a busy machine
        with tempfile.TemporaryFile() as file:
            file.write(np.float32(waveform).tobytes())
            file.seek(0)
            return self._spawn_process("pacat", *arguments, stdin=file)

    def start_recording(self, source="streamguard", client_name="Recorder"):
        """Start to record `source`, and return a function that reads all that has been recorded so far."""
        descriptor, path = tempfile.mkstemp(dir=self.directory)
        arguments = [
            f"--device={source}",
            f"--client-name={client_name}",
            "--stream-name=test-recording",
            "--latency-msec=40",
            *_CLIENT_FORMAT_ARGS,
        ]
        self._recorders.append(self._spawn_process("parec", *arguments, stdout=descriptor))
        os.close(descriptor)
        wait_until(lambda: Path(path).stat().st_size)
        return lambda: np.fromfile(path, np.float32)

    def stop_recordings(self):
        """Kill every recorder, and wait until the server has dropped their streams."""
        for recorder in self._recorders:
            recorder.kill()
        wait_until(lambda: "test-recording" not in self.run_pactl("list", "source-outputs"))

    def get_default_source(self):
        return self.run_pactl("get-default-source").strip()

    def set_default_device(self, kind, name):
        """`kind` is "source" or "sink". PipeWire applies the change asynchronously."""
        self.run_pactl(f"set-default-{kind}", name)
        wait_until(lambda: self.run_pactl(f"get-default-{kind}").strip() == name)

    def _spawn_process(self, *command, **streams):
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        env = self.env | {"HOME": str(self.directory)}
        process = subprocess.Popen(command, env=env, start_new_session=self.start_new_session, **null_streams | streams)
        self._processes.append(process)
        return process


class LiveProcess:
    """`streamguard live --json` on a `SoundServer`. `statuses` collects the records that it prints."""

    def __init__(self, server, *arguments, env=None, command=LIVE_COMMAND):
        self._stderr_path = server.directory / "live.stderr"
        with self._stderr_path.open("w") as stderr_file:
            self.process = subprocess.Popen(
                [*command, "--json", *map(str, arguments)],
                env=server.env | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                start_new_session=server.start_new_session,
            )
        self.statuses = []
        threading.Thread(target=self._read_statuses, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.list_descendants(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_for_status(self, predicate, timeout_s=90):
        """Return the first status printed after this call that satisfies `predicate`."""
        first_index = len(self.statuses)

        def find_status():
            assert self.process.poll() is None, self.stderr
            return next(filter(predicate, self.statuses[first_index:]), None)

        try:
            return wait_until(find_status, timeout_s)
        except TimeoutError as error:
            raise TimeoutError(f"{self.stderr}\n{self.statuses[-1:]}") from error

    def wait_until_sending(self):
        return self.wait_for_status(lambda status: status["sending"])

    def press_key(self, key):
        self.process.stdin.write(key.encode())
        self.process.stdin.flush()

    def list_descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def find_worker(self, role):
        """Return the worker process whose `role` is "audio", "monitor" or "optimizer"."""
        workers = [process for process in self.list_descendants() if "spawn_main" in " ".join(process.cmdline())]
        (worker,) = (process for process in workers if _identify_role(process) == role)
        return worker

    def _read_statuses(self):
        for line in self.process.stdout:
            self.statuses.append(json.loads(line))


def _identify_role(process):
    libraries = " ".join(mapping.path for mapping in process.memory_maps())
    if "libpulse.so" in libraries:
        return "audio"
    return "optimizer" if "libtorch" in libraries else "monitor"
