"""`streamguard app` in a subprocess, with its own cache directory and profile, and a plain HTTP client for it."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import psutil

from streamguard.runtime.model_store import get_models_directory
from tests.support.polling import wait_until


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def parse_json(self):
        return json.loads(self.body)


class AppProcess:
    """The models must be installed: downloads are disabled, so every other encoder is unavailable."""

    def __init__(self, directory, *arguments, env=None, base_env=None, command=(sys.executable, "-m", "streamguard")):
        self.profile_path = directory / "default.sgp"
        self.private_root = directory / "cache" / "streamguard" / "app"
        self._stderr_path = directory / "app.stderr"
        environment = {"STREAMGUARD_MODELS": str(get_models_directory())} | dict(base_env or os.environ)
        environment |= {
            "XDG_CACHE_HOME": str(directory / "cache"),
            "XDG_RUNTIME_DIR": str(directory),
            "PULSE_SERVER": f"unix:{directory}/none",
            "STREAMGUARD_PROFILE": str(self.profile_path),
            "HF_HUB_OFFLINE": "1",
        }
        with self._stderr_path.open("a") as stderr_file:
            self.process = subprocess.Popen(
                [*command, "app", *map(str, arguments)],
                env=environment | (env or {}),
                cwd=directory,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                text=True,
            )
        with self.process.stdout as stdout:
            self.url = stdout.readline().strip()
        assert self.url, self.stderr
        self.address = urlsplit(self.url)
        self.origin = f"http://{self.address.netloc}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is not None:
            return
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            for process in [self.process, *descendants]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def list_private_files(self):
        """Return the uploads and outputs of all servers that use this cache directory."""
        paths = (Path(parent, name) for parent, _, names in os.walk(self.private_root) for name in names)
        return [path for path in paths if path.suffix != ".lock"]

    def open_connection(self):
        return http.client.HTTPConnection(self.address.netloc, timeout=120)

    def send_request(self, method, path, body=None, **headers):
        """A relative `path` gets the token. A dict `body` is sent as JSON. A header that is None is omitted."""
        headers = {
            name.replace("_", "-"): value for name, value in ({"Origin": self.origin} | headers).items() if value
        }
        connection = self.open_connection()
        try:
            target = path if path.startswith("/") else self.address.path + path
            connection.request(method, target, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def upload_file(self, name, content):
        return self.send_request("POST", f"api/uploads?{urlencode({'name': name})}", content).parse_json()["id"]

    def get_state(self):
        return self.send_request("GET", "api/state").parse_json()

    def wait_for_jobs(self):
        """Return the jobs once none is active."""
        wait_until(lambda: all(job["state"] not in ("queued", "running") for job in self.get_state()["jobs"]), 300)
        return self.get_state()["jobs"]

    def clear_state(self):
        """Cancel and remove every job, and remove every enrollment recording."""
        for job in self.get_state()["jobs"]:
            self.send_request("POST", f"api/jobs/{job['id']}/cancel")
        for job in self.wait_for_jobs():
            self.send_request("DELETE", f"api/jobs/{job['id']}")
        for recording in self.get_state()["recordings"]:
            self.send_request("DELETE", f"api/uploads/{recording['id']}")
