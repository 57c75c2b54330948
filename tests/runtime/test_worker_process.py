import os
from multiprocessing.connection import Connection

import pytest

from streamguard.errors import StreamGuardError
from streamguard.runtime import device_setting
from streamguard.runtime.worker_process import WorkerProcess


def print_and_send_device(connection):
    os.write(1, b"a library's message")
    connection.send(device_setting.get_requested_device())


def test_worker_inherits_device_but_not_standard_output(monkeypatch, capfd):
    monkeypatch.setattr(device_setting, "_requested_device", "cpu")
    worker = WorkerProcess("worker", print_and_send_device)
    assert worker.receive_message() == "cpu"
    worker.stop()
    assert capfd.readouterr().out == ""


def test_broken_pipe_in_poll_is_reported_as_stopped_worker(monkeypatch):
    def poll_as_on_windows(_connection):
        raise BrokenPipeError(109, "The pipe has been ended")

    worker = WorkerProcess("worker", id)
    worker.stop()
    monkeypatch.setattr(Connection, "poll", poll_as_on_windows)
    with pytest.raises(StreamGuardError, match="the worker has stopped"):
        worker.poll_messages()
