"""A local HTTP server that mocks the Hugging Face hub, its content delivery network or a package index."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

REVISION = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `content` at every path, and lists `file_names` as the files of every repository.

    Attributes:
        fault: None, "forbidden", "timeout", "truncated" or "corrupt". It applies to every request.
        next_faults: For each HTTP method, the faults of its next requests: also "rate_limited".
        redirect_url: The server to which requests for files are redirected, or None.
        requests: The method, path and headers of each request.
    """

    def __init__(self, content=b"weights"):
        super().__init__(("127.0.0.1", 0), _MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.content, self.file_names = content, ["config.json", "model.safetensors", "pytorch_model.bin"]
        self.fault, self.next_faults, self.redirect_url = None, {"GET": [], "HEAD": []}, None
        self.requests, self.shutdown_event = [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def list_downloads(self):
        return [request for request in self.requests if request.method == "GET" and "/api/" not in request.path]


class _MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers))
        next_faults = server.next_faults[self.command]
        fault = next_faults.pop(0) if next_faults else server.fault
        if fault == "timeout":
            server.shutdown_event.wait()
        elif fault == "forbidden":
            self._send_response(403)
        elif fault == "rate_limited":
            self._send_response(429)
        elif self.path.startswith("/api/"):
            self._send_listing()
        else:
            self._send_file(fault)

    do_HEAD = do_GET

    def _send_listing(self):
        names, size = self.server.file_names, len(self.server.content)
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": size, "oid": REVISION} for name in names]
        else:
            listing = {"id": "mock/model", "sha": self._get_revision(), "siblings": [{"rfilename": n} for n in names]}
        self._send_response(200, json.dumps(listing).encode())

    def _send_file(self, fault):
        content = self.server.content
        etag = hashlib.sha256(content).hexdigest()
        headers = {"X-Repo-Commit": self._get_revision(), "ETag": etag}
        if self.server.redirect_url:
            target = {"Location": self.server.redirect_url + self.path, "X-Linked-Size": len(content)}
            self._send_response(302, headers=headers | target)
            return
        offset = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        if offset:
            headers["Content-Range"] = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        body = memoryview(content[::-1] if fault == "corrupt" else content)[offset:]
        headers["Content-Length"] = len(body)
        self._send_response(206 if offset else 200, body[: len(body) // 2] if fault == "truncated" else body, headers)

    def _get_revision(self):
        return next((part for part in self.path.split("/") if len(part) == len(REVISION)), REVISION)

    def _send_response(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass
