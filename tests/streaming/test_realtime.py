"""`request_realtime_priority`, with a mock of busctl."""

import os
import resource
import threading

from streamguard.streaming.live.realtime import request_realtime_priority
from tests.support.mock_service_manager import install_mock_manager


def test_realtimekit_is_asked_only_if_kernel_refuses_and_may_refuse_too(monkeypatch, tmp_path):
    def refuse_request(*_):
        raise PermissionError

    limits = []
    list_calls = install_mock_manager(monkeypatch, tmp_path, "busctl", exit_code=1)
    monkeypatch.setattr(resource, "setrlimit", lambda *arguments: limits.append(arguments))
    for set_scheduler in (lambda *_: None, refuse_request):
        monkeypatch.setattr(os, "sched_setscheduler", set_scheduler)
        request_realtime_priority()
    (call,) = list_calls()
    assert call.endswith(f"MakeThreadRealtimeWithPID ttu {os.getpid()} {threading.get_native_id()} 4")
    assert limits == [(resource.RLIMIT_RTTIME, (200_000, 200_000))]
