"""Mono float32 streams on a PulseAudio or PipeWire server, through libpulse's asynchronous API.

PortAudio reaches the server through ALSA's plug-in, which needs large buffers. pulsectl has no streams, and libpulse's
simple API can neither pin a stream to its device nor report an underrun.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.errors import DeviceError

PID_PROPERTY = "streamguard.engine"  # Identifies our streams on a sound server. Its value is the process id.
SERVER_SAMPLE_RATE = 48_000
SERVER_BLOCK_SIZE = 256  # 5.3 ms, which is the smallest quantum that PipeWire gives a PulseAudio client by default
SERVER_ERROR_MESSAGE, STREAM_ERROR_MESSAGE = "the sound server is not answering", "the stream lost its device"

_SAMPLE_BYTES = 4
_PLAYBACK_CAPACITY = SERVER_SAMPLE_RATE  # samples
_SERVER_DEFAULT = 0xFFFFFFFF
# From pulse/def.h and pulse/sample.h.
_SAMPLE_FLOAT32LE = 5
_CONTEXT_NOAUTOSPAWN, _CONTEXT_READY, _STREAM_READY = 1, 4, 2  # Higher states mean failed or terminated.
_DONT_MOVE, _ADJUST_LATENCY, _EARLY_REQUESTS = 0x200, 0x2000, 0x4000


class _SampleSpec(ctypes.Structure):
    _fields_ = (("format", c_int), ("rate", c_uint32), ("channels", ctypes.c_uint8))


class _BufferAttributes(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("maxlength", "tlength", "prebuf", "minreq", "fragsize"))


class _ServerInfo(ctypes.Structure):  # the first fields of pa_server_info
    _fields_ = tuple((name, c_char_p) for name in ("user_name", "host_name", "server_version", "server_name"))


_ServerInfoCallback = ctypes.CFUNCTYPE(None, c_void_p, POINTER(_ServerInfo), c_void_p)
_NotifyCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
_SIGNATURES = {  # name -> (result type, argument types...)
    "pa_mainloop_new": (c_void_p,),
    "pa_mainloop_get_api": (c_void_p, c_void_p),
    "pa_mainloop_prepare": (c_int, c_void_p, c_int),
    "pa_mainloop_poll": (c_int, c_void_p),
    "pa_mainloop_dispatch": (c_int, c_void_p),
    "pa_mainloop_free": (None, c_void_p),
    "pa_proplist_from_string": (c_void_p, c_char_p),
    "pa_proplist_free": (None, c_void_p),
    "pa_context_new_with_proplist": (c_void_p, c_void_p, c_char_p, c_void_p),
    "pa_context_connect": (c_int, c_void_p, c_char_p, c_int, c_void_p),
    "pa_context_get_state": (c_int, c_void_p),
    "pa_context_get_server_info": (c_void_p, c_void_p, _ServerInfoCallback, c_void_p),
    "pa_operation_unref": (None, c_void_p),
    "pa_context_disconnect": (None, c_void_p),
    "pa_context_unref": (None, c_void_p),
    "pa_stream_new": (c_void_p, c_void_p, c_char_p, POINTER(_SampleSpec), c_void_p),
    "pa_stream_connect_record": (c_int, c_void_p, c_char_p, POINTER(_BufferAttributes), c_int),
    "pa_stream_connect_playback": (c_int, c_void_p, c_char_p, POINTER(_BufferAttributes), c_int, c_void_p, c_void_p),
    "pa_stream_get_state": (c_int, c_void_p),
    "pa_stream_get_buffer_attr": (POINTER(_BufferAttributes), c_void_p),
    "pa_stream_set_underflow_callback": (None, c_void_p, _NotifyCallback, c_void_p),
    "pa_stream_peek": (c_int, c_void_p, POINTER(c_void_p), POINTER(c_size_t)),
    "pa_stream_drop": (c_int, c_void_p),
    "pa_stream_writable_size": (c_size_t, c_void_p),
    "pa_stream_write": (c_int, c_void_p, c_char_p, c_size_t, c_void_p, c_int64, c_int),
    "pa_stream_unref": (None, c_void_p),
}


@cache
def _load_libpulse() -> ctypes.CDLL:
    library = ctypes.CDLL("libpulse.so.0")
    for name, (result_type, *argument_types) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    return library


class CaptureStream:
    """Created by `PulseConnection.open_capture`."""

    def __init__(self, handle: int) -> None:
        self._library, self._handle = _load_libpulse(), handle

    def read_samples(self) -> Floats:
        """Return the samples that have arrived since the last call, (samples,), without blocking."""
        address, byte_count, data = c_void_p(), c_size_t(), bytearray()
        while not self._library.pa_stream_peek(self._handle, byref(address), byref(byte_count)) and byte_count.value:
            # A null address is a hole in the stream.
            data += ctypes.string_at(address, byte_count.value) if address else bytes(byte_count.value)
            self._library.pa_stream_drop(self._handle)
        return np.frombuffer(data, np.float32)


class PlaybackStream:
    """Created by `PulseConnection.open_playback`. The writer decides how much is queued, up to one second.

    Attributes:
        underrun_count: How often the server has found the queue empty.
    """

    def __init__(self, handle: int) -> None:
        self._library, self._handle = _load_libpulse(), handle
        self.underrun_count = 0
        self._underrun_callback = _NotifyCallback(self._count_underrun)  # libpulse holds no reference to it.
        self._library.pa_stream_set_underflow_callback(handle, self._underrun_callback, None)

    def get_queued_count(self) -> int:
        """Return the number of samples that were written and that the server has not reported as played."""
        attributes = self._library.pa_stream_get_buffer_attr(self._handle)
        if not attributes:
            raise DeviceError(STREAM_ERROR_MESSAGE)
        return int(attributes.contents.tlength - self._library.pa_stream_writable_size(self._handle)) // _SAMPLE_BYTES

    def write_samples(self, samples: Floats) -> None:
        """Queue float32 `samples`, (samples,), without blocking. The next `process_events` sends them."""
        if len(samples) and self._library.pa_stream_write(self._handle, samples.tobytes(), samples.nbytes, None, 0, 0):
            raise DeviceError(STREAM_ERROR_MESSAGE)

    def _count_underrun(self, *_: object) -> None:
        self.underrun_count += 1


class PulseConnection:
    """A connection and its event loop, for one thread. Its streams are valid until `close`.

    The server ends a stream whose device disappears, and never moves it to another device.
    """

    def __init__(self) -> None:
        library = self._library = _load_libpulse()
        self._stream_handles: list[int] = []
        self._loop = library.pa_mainloop_new()
        properties = library.pa_proplist_from_string(f"{PID_PROPERTY}={os.getpid()} node.dont-reconnect=true".encode())
        api = library.pa_mainloop_get_api(self._loop)
        self._context = library.pa_context_new_with_proplist(api, b"StreamGuard", properties)
        library.pa_proplist_free(properties)
        try:
            if library.pa_context_connect(self._context, None, _CONTEXT_NOAUTOSPAWN, None):
                raise DeviceError(SERVER_ERROR_MESSAGE)
            self._wait_until(lambda: library.pa_context_get_state(self._context) == _CONTEXT_READY)
        except BaseException:
            self.close()
            raise

    def query_server_name(self) -> str:
        """Return a name such as "pulseaudio" or "PulseAudio (on PipeWire 0.3.65)"."""
        names: list[bytes] = []
        callback = _ServerInfoCallback(lambda _, info, __: names.append(info.contents.server_name if info else b""))
        self._library.pa_operation_unref(self._library.pa_context_get_server_info(self._context, callback, None))
        self._wait_until(lambda: bool(names))
        return names[0].decode(errors="replace")

    def open_capture(self, source_name: str, block_size: int = SERVER_BLOCK_SIZE) -> CaptureStream:
        """Start to record `source_name`, in blocks of about `block_size` samples."""
        attributes = _BufferAttributes(*[_SERVER_DEFAULT] * 4, block_size * _SAMPLE_BYTES)
        arguments = (source_name.encode(), attributes, _DONT_MOVE | _ADJUST_LATENCY)
        return CaptureStream(self._open_stream(self._library.pa_stream_connect_record, *arguments))

    def open_playback(self, sink_name: str, block_size: int = SERVER_BLOCK_SIZE) -> PlaybackStream:
        """Start a stream to `sink_name`, which takes about `block_size` samples at a time."""
        block_bytes = block_size * _SAMPLE_BYTES
        attributes = _BufferAttributes(
            _SERVER_DEFAULT, _PLAYBACK_CAPACITY * _SAMPLE_BYTES, block_bytes, block_bytes, _SERVER_DEFAULT
        )
        # With early requests, the sink's latency follows minreq and not the capacity.
        arguments = (sink_name.encode(), attributes, _DONT_MOVE | _EARLY_REQUESTS, None, None)
        return PlaybackStream(self._open_stream(self._library.pa_stream_connect_playback, *arguments))

    def process_events(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for an event, then send and receive all that is pending.

        Raises:
            DeviceError: The connection or one of its streams has failed.
        """
        library, loop = self._library, self._loop
        timeout_us, event_count = round(timeout_s * 1e6), 1
        while event_count > 0:
            library.pa_mainloop_prepare(loop, timeout_us)
            library.pa_mainloop_poll(loop)
            timeout_us, event_count = 0, library.pa_mainloop_dispatch(loop)
        if library.pa_context_get_state(self._context) > _CONTEXT_READY:
            raise DeviceError(SERVER_ERROR_MESSAGE)
        if any(library.pa_stream_get_state(handle) > _STREAM_READY for handle in self._stream_handles):
            raise DeviceError(STREAM_ERROR_MESSAGE)

    def close(self) -> None:
        """End the streams and disconnect. It does not wait for the server."""
        self._library.pa_context_disconnect(self._context)
        for handle in self._stream_handles:
            self._library.pa_stream_unref(handle)
        self._library.pa_context_unref(self._context)
        self._library.pa_mainloop_free(self._loop)

    def _open_stream(self, connect: Callable[..., int], *arguments: object) -> int:
        specification = _SampleSpec(_SAMPLE_FLOAT32LE, SERVER_SAMPLE_RATE, 1)
        handle: int = self._library.pa_stream_new(self._context, b"StreamGuard", specification, None)
        self._stream_handles.append(handle)
        if connect(handle, *arguments):
            raise DeviceError(STREAM_ERROR_MESSAGE)
        self._wait_until(lambda: self._library.pa_stream_get_state(handle) == _STREAM_READY)
        return handle

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():  # libpulse fails a request that has no reply after 30 s.
            self.process_events(1)
