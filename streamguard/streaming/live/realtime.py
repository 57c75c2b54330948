"""Real-time scheduling for the audio thread on Linux, so that other programs cannot delay it."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

_PRIORITY = 4  # below PulseAudio's 5, and PipeWire's
_MAX_RUN_TIME_US = 200_000  # RealtimeKit requires this limit on running without a pause. Linux kills a process at it.
_REALTIMEKIT_OBJECT = ("org.freedesktop.RealtimeKit1", "/org/freedesktop/RealtimeKit1", "org.freedesktop.RealtimeKit1")
_COMMAND_TIMEOUT_S = 2


def request_realtime_priority() -> None:
    """Ask the kernel for the calling thread, or else RealtimeKit, as sound servers do. A refusal is not an error."""
    if sys.platform != "linux":
        return
    import resource

    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(_PRIORITY))
        return
    arguments = map(str, ("ttu", os.getpid(), threading.get_native_id(), _PRIORITY))
    command = ["busctl", "--system", "call", *_REALTIMEKIT_OBJECT, "MakeThreadRealtimeWithPID", *arguments]
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        resource.setrlimit(resource.RLIMIT_RTTIME, (_MAX_RUN_TIME_US, _MAX_RUN_TIME_US))
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_TIMEOUT_S, check=False)
