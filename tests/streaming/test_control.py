"""The control socket, and the options of `live` that use it."""

import queue
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client

import pytest

from streamguard.errors import StreamGuardError
from streamguard.streaming.live import control
from streamguard.streaming.live.control import NotRunningError, send_command, serve_commands


@pytest.fixture(autouse=True)
def socket_path(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")  # Short, because the length of socket paths is limited.
    for name in ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(directory))
    return directory / "streamguard-live" / "socket"


def test_only_owner_can_open_socket_and_only_one_instance_serves_it(socket_path):
    with serve_commands(queue.SimpleQueue()):
        with pytest.raises(StreamGuardError, match="has the control socket"), serve_commands(queue.SimpleQueue()):
            pass
        assert [stat.S_IMODE(path.stat().st_mode) for path in (socket_path.parent, socket_path)] == [0o700, 0o600]
    assert not socket_path.exists()


def test_directory_that_others_can_access_is_rejected(socket_path):
    socket_path.parent.mkdir()
    socket_path.parent.chmod(0o755)
    with pytest.raises(StreamGuardError, match="only you can access"):
        send_command("mute")


def test_command_is_served_despite_stale_socket_and_invalid_clients(socket_path):
    control.get_runtime_directory()
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(socket_path))
    with pytest.raises(NotRunningError):
        send_command("status")
    requests = queue.SimpleQueue()
    with serve_commands(requests), Client(str(socket_path)), ThreadPoolExecutor(1) as executor:
        for invalid_request in (b"quit", b"mute" * 100):
            with Client(str(socket_path)) as client:
                client.send_bytes(invalid_request)
                with pytest.raises((EOFError, ConnectionResetError)):
                    client.recv_bytes()
        reply = executor.submit(send_command, "mute")
        request = requests.get(timeout=60)
        request.send_reply({"muted": True})
        assert (request.command, reply.result()) == ("mute", {"muted": True})


def test_unconfirmed_command_is_an_error(monkeypatch):
    monkeypatch.setattr(control, "_REPLY_TIMEOUT_S", 0.01)
    with serve_commands(queue.SimpleQueue()), pytest.raises(StreamGuardError, match="did not confirm"):
        send_command("mute")


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        (["--mute"], 1, "is not running"),
        (["--status", "--json"], 1, "is not running"),
        (["--mute", "--unmute"], 2, "cannot be combined with --unmute"),
        (["--toggle", "--preset", "live"], 2, "cannot be combined with --preset"),
    ],
)
def test_control_option_fails_without_instance_or_with_other_options(
    run_cli, arguments, expected_exit_code, expected_message
):
    exit_code, _, stderr = run_cli("live", *arguments)
    assert (exit_code, expected_message in stderr) == (expected_exit_code, True)
