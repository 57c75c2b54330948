"""The shared memory of a session's processes. It has no locks, since a process may be killed while holding one."""

import ctypes

import numpy as np

from streamguard.engine.processor import MAX_SAMPLE_RATE
from streamguard.runtime.worker_process import SPAWN_CONTEXT
from streamguard.streaming.ring_buffer import RingBuffer

RING_BUFFER_S = 4  # the capacity at the highest sample rate


class ControlBlock(ctypes.Structure):
    """Control values and statistics. Each field has one writing process."""

    _fields_ = (
        # Written by the session.
        ("gate_open", ctypes.c_bool),  # The output is silent while this is False.
        ("strength", ctypes.c_double),  # requested `Guard.strength`
        # Written by the audio process.
        ("sample_rate", ctypes.c_int64),
        ("stream_index", ctypes.c_int64),  # incremented at each start of the audio process
        ("stream_start", ctypes.c_int64),  # write position of the ring buffers at the last start
        ("delay_samples", ctypes.c_int64),  # of the output ring buffer relative to the input ring buffer
        ("input_heartbeat", ctypes.c_double),  # time of the last callback, on the monotonic clock
        ("output_heartbeat", ctypes.c_double),
        ("input_peak", ctypes.c_double),  # decaying peak amplitude
        ("load", ctypes.c_double),  # processing time as a fraction of the time available
        ("latency_s", ctypes.c_double),  # from the input device to the output device
        ("dropout_count", ctypes.c_int64),
        ("is_late", ctypes.c_bool),  # whether a broadcast is sending silence in place of a late chunk
    )


class SharedState:
    """A control block and two ring buffers. Pass it to a worker process as a start argument."""

    def __init__(self) -> None:
        self.control = SPAWN_CONTEXT.RawValue(ControlBlock)
        self.control.strength = 1.0
        capacity = RING_BUFFER_S * MAX_SAMPLE_RATE
        self._ring_memory = [(SPAWN_CONTEXT.RawArray("f", capacity), SPAWN_CONTEXT.RawArray("q", 1)) for _ in range(2)]

    def get_ring_buffers(self) -> tuple[RingBuffer, RingBuffer]:
        """Return views of the ring buffers that hold the processor's input and its output."""
        input_ring, output_ring = (
            RingBuffer(np.ctypeslib.as_array(samples), np.ctypeslib.as_array(write_counter))
            for samples, write_counter in self._ring_memory
        )
        return input_ring, output_ring
