"""Access control, uploads and the private directory, through plain HTTP."""

import os
import signal
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from streamguard.app import uploads
from tests.support.app_process import AppProcess
from tests.support.polling import wait_until


@pytest.fixture(scope="module")
def launch_url_path(tmp_path_factory):
    """The file to which the mock browser beside it writes its argument."""
    directory = tmp_path_factory.mktemp("browser")
    (directory / "browser").write_text(f'#!/bin/sh\necho "$1" > "{directory}/url"\n')
    (directory / "browser").chmod(0o755)
    return directory / "url"


@pytest.fixture(scope="module")
def shared_app(tmp_path_factory, launch_url_path):
    with AppProcess(tmp_path_factory.mktemp("app"), env={"BROWSER": str(launch_url_path.with_name("browser"))}) as app:
        yield app
    assert (app.process.returncode, list(app.private_root.glob("run-*")), "Traceback" in app.stderr) == (0, [], False)


@pytest.fixture
def app(shared_app):
    yield shared_app
    shared_app.clear_state()


def start_upload(app, byte_count):
    """Send only the headers of an upload, and return the connection."""
    connection = app.open_connection()
    headers = {"Origin": app.origin, "Content-Length": str(byte_count)}
    connection.request("POST", f"{app.address.path}api/uploads?name=talk.wav", headers=headers)
    return connection


def test_server_listens_only_on_loopback(app):
    connections = psutil.Process(app.process.pid).net_connections()
    assert [tuple(entry.laddr) for entry in connections if entry.status == "LISTEN"] == [
        ("127.0.0.1", app.address.port)
    ]


def test_browser_gets_single_use_link_without_token(app, launch_url_path):
    launch_url = wait_until(lambda: launch_url_path.exists() and launch_url_path.read_text().strip())
    assert launch_url.startswith(app.origin) and app.address.path.strip("/") not in launch_url
    first, second = (app.send_request("GET", urlsplit(launch_url).path) for _ in range(2))
    assert (first.status, first.headers["Location"], second.status) == (303, app.url, 403)


@pytest.mark.parametrize("prefix", ["", "/wrong", "/%C3%A9", "/{token}x", "/x/{token}"])
@pytest.mark.parametrize(("method", "path"), [("GET", "/"), ("GET", "/api/state"), ("POST", "/api/quit")])
def test_request_without_token_is_refused(app, prefix, method, path):
    token = app.address.path.strip("/")
    response = app.send_request(method, prefix.format(token=token) + path)
    assert response.status == 403 and token.encode() not in response.body


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("GET", {"Host": "rebound.invalid"}),
        ("GET", {"Host": "127.0.0.1:1"}),
        ("GET", {"Origin": "http://other.invalid"}),
        ("GET", {"Origin": None, "Sec_Fetch_Site": "same-site"}),
        ("POST", {"Origin": "http://127.0.0.1:1"}),
        ("POST", {"Origin": "null"}),
        ("POST", {"Origin": None}),
    ],
)
def test_other_host_or_origin_is_refused(app, method, headers):
    assert app.send_request(method, "api/state" if method == "GET" else "api/quit", **headers).status == 403


def test_responses_forbid_caching_framing_and_other_sources(app):
    headers = app.send_request("GET", "").headers
    assert headers["Cache-Control"] == "no-store" and "Access-Control-Allow-Origin" not in headers
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(headers["Content-Security-Policy"].split("; "))


@pytest.mark.parametrize("path", ["../routes.py", "%2e%2e/routes.py", "..%2froutes.py", "api/jobs/x/outputs/output"])
def test_only_page_files_and_outputs_are_served(app, path):
    assert app.send_request("GET", path).status == 404


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [
        ({"upload_ids": [__file__]}, 404),
        ({"upload_ids": []}, 400),
        ({"preset": __file__}, 400),
        ({"preset": "broadcast"}, 400),
        ({"kind": "unknown"}, 400),
        ({"kind": "compare", "presets": ["balanced"], "start_s": -1}, 400),
        ({"preset": "x" * 70_000}, 413),
    ],
)
def test_job_takes_only_uploads_and_offered_presets(app, fields, expected_status):
    upload_id = app.upload_file("talk.wav", b"")
    request = {"kind": "protect", "upload_ids": [upload_id], "preset": "balanced"} | fields
    response = app.send_request("POST", "api/jobs", request)
    assert (response.status, list(response.parse_json())) == (expected_status, ["error"])
    assert app.send_request("DELETE", f"api/uploads/{upload_id}").status == 200


def test_playlist_cannot_make_server_read_another_file(app, speech_wav_path):
    playlists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{speech_wav_path}\n#EXT-X-ENDLIST\n",
        "list.ffconcat": f"ffconcat version 1.0\nfile '{speech_wav_path}'\n",
    }
    for name, text in playlists.items():
        request = {"kind": "compare", "upload_ids": [app.upload_file(name, text.encode())], "presets": ["balanced"]}
        app.send_request("POST", "api/jobs", request)
    assert [(job["state"], job["result"]) for job in app.wait_for_jobs()] == [("failed", None)] * 2


@pytest.mark.parametrize("name", ["../../escaped.wav", "a.wav/../b", "nul\0.w\0v", "-" * 2000, ""])
def test_upload_name_does_not_become_a_path(app, name):
    upload_id = app.upload_file(name, b"content")
    (path,) = app.list_private_files()
    assert (path.stem, path.read_bytes()) == (f"upload-{upload_id}", b"content")
    assert [entry.stat().st_mode & 0o077 for entry in (path, path.parent, app.private_root)] == [0, 0, 0]
    app.send_request("DELETE", f"api/uploads/{upload_id}")


def test_upload_is_streamed_to_disk_and_removed_if_interrupted(app):
    connection = start_upload(app, 8 << 20)
    connection.send(bytes(4 << 20))
    wait_until(lambda: [path for path in app.list_private_files() if path.stat().st_size > 3 << 20])
    connection.close()
    wait_until(lambda: not app.list_private_files())


def test_upload_over_limit_or_without_length_is_refused_before_its_body(app):
    connection = start_upload(app, uploads.MAX_UPLOAD_BYTES + 1)
    response = connection.getresponse()
    assert (response.status, b"limit of 4 GB" in response.read()) == (413, True)
    connection.close()
    assert app.send_request("POST", "api/uploads", iter([b"chunked"])).status == 411
    assert app.list_private_files() == []


def test_upload_is_refused_if_disk_has_no_space_for_output(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=15 * 10**8))
    coroutine = uploads.UploadStore(tmp_path).save_upload("talk.wav", 10**9, None, is_for_enrollment=False)
    with pytest.raises(uploads.HTTPException, match="too little free space"):
        coroutine.send(None)


def test_private_directory_is_emptied_after_crash_and_on_exit(app):
    """The shared server uses the same cache directory, and its file must survive the others' cleanup."""
    directory = app.profile_path.parent
    upload_id = app.upload_file("kept.wav", b"kept")
    kept_paths = app.list_private_files()
    is_hangup_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN  # The server inherits this, as under nohup.
    for exit_signal in (signal.SIGKILL, signal.SIGTERM if is_hangup_ignored else signal.SIGHUP):
        with AppProcess(directory, "--no-browser") as other_app:
            assert app.list_private_files() == kept_paths and other_app.address.path != app.address.path
            other_app.upload_file("talk.wav", b"unprotected")
            os.kill(other_app.process.pid, exit_signal)
            has_crashed = exit_signal == signal.SIGKILL
            assert other_app.process.wait(120) == (-exit_signal if has_crashed else 0)
        assert len(app.list_private_files()) == 1 + has_crashed
    app.send_request("DELETE", f"api/uploads/{upload_id}")


def test_port_in_use_prints_single_line_error(run_cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        exit_code, _, stderr = run_cli("app", "--port", listener.getsockname()[1])
    assert (exit_code, stderr.count("\n"), "cannot listen on 127.0.0.1" in stderr) == (1, 1, True)


def test_missing_extra_is_named(run_cli, monkeypatch):
    monkeypatch.setattr("streamguard.runtime.optional_dependencies.find_spec", lambda _: None)
    exit_code, _, stderr = run_cli("app")
    assert (exit_code, "app extra" in stderr) == (2, True)
