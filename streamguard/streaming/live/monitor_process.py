"""The process that scores a live stream from its shared ring buffers."""

import logging
import time
from multiprocessing.connection import Connection

import numpy as np

from streamguard.encoders.loading import load_encoder
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.live.shared_state import RING_BUFFER_S, SharedState
from streamguard.streaming.monitor import MonitorResult, StreamMonitor

_READING_INTERVAL_S = 0.5


class RingReader:
    """Passes the processor's output to a monitor, aligned with the input from which it was computed."""

    def __init__(self, monitor: StreamMonitor, shared_state: SharedState) -> None:
        self._monitor, self._control = monitor, shared_state.control
        self._input_ring, self._output_ring = shared_state.get_ring_buffers()
        self._read_position, self._stream_index = self._input_ring.write_position, 0
        self._delayed_input = np.zeros(0, np.float32)

    def score_new_audio(self) -> MonitorResult:
        """Score the audio written since the last call. Audio that may have been overwritten is skipped."""
        control = self._control
        stop = min(self._input_ring.write_position, self._output_ring.write_position)
        if stop <= self._read_position:
            return MonitorResult()
        oldest_position = stop - (RING_BUFFER_S - 1) * control.sample_rate
        start = max(self._read_position, oldest_position, control.stream_start)
        if start != self._read_position or control.stream_index != self._stream_index:
            self._monitor.start_stream(control.sample_rate, 1)
            self._stream_index = control.stream_index
            self._delayed_input = np.zeros(control.delay_samples, np.float32)
        self._read_position = stop
        output = self._output_ring.read_samples(start, stop)
        pending_input = np.concatenate([self._delayed_input, self._input_ring.read_samples(start, stop)])
        aligned_input, self._delayed_input = np.split(pending_input, [len(output)])
        return self._monitor.score_audio(aligned_input[:, None], output[:, None])


def run_monitor_process(connection: Connection, config: StreamConfig, shared_state: SharedState) -> None:
    """Send a `MonitorResult` at a fixed interval, even without speech, so that it also serves as a heartbeat."""
    logging.disable()  # The parent process has already loaded these encoders and logged any messages.
    encoders = [load_encoder(source) for source in config.encoder_sources]
    reader = RingReader(config.create_monitor(encoders), shared_state)
    while True:
        connection.send(reader.score_new_audio())
        time.sleep(_READING_INTERVAL_S)
