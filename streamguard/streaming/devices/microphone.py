"""Records from a microphone into memory. Nothing is written to disk."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.streaming.devices.factory import detect_sound_system
from streamguard.streaming.devices.portaudio import BLOCK_DURATION_S, open_stream, run_stream
from streamguard.streaming.devices.pulse_streams import SERVER_SAMPLE_RATE, PulseConnection

_MAX_DURATION_S = 600


def record_microphone(device_query: str | None, wait_for_stop: Callable[[], object]) -> tuple[Floats, int]:
    """Record while `wait_for_stop` runs, for at most ten minutes.

    Args:
        device_query: A name or part of one. None selects the default microphone.
        wait_for_stop: Called once recording has started. Recording stops when it returns.

    Returns:
        Mono audio, (samples, 1), and its sample rate.
    """
    microphone = detect_sound_system().select_microphone(device_query)
    if microphone.on_server:
        return _record_from_server(microphone.name, wait_for_stop)[:, None], SERVER_SAMPLE_RATE
    blocks = [np.zeros((0, 1), np.float32)]

    def append_block(block: Floats, *_: object) -> None:
        if len(blocks) * BLOCK_DURATION_S <= _MAX_DURATION_S:
            blocks.append(block.mean(axis=1, keepdims=True))

    stream = open_stream(microphone, append_block)
    with run_stream(stream):
        wait_for_stop()
    return np.concatenate(blocks), round(stream.samplerate)


def _record_from_server(source_name: str, wait_for_stop: Callable[[], object]) -> Floats:
    stop_event = threading.Event()

    def read_until_stopped() -> Floats:
        blocks, remaining_count = [np.zeros(0, np.float32)], _MAX_DURATION_S * SERVER_SAMPLE_RATE
        while remaining_count > 0 and not stop_event.is_set():
            connection.process_events(BLOCK_DURATION_S)
            blocks.append(stream.read_samples()[:remaining_count])
            remaining_count -= len(blocks[-1])
        return np.concatenate(blocks)

    with closing(PulseConnection()) as connection, ThreadPoolExecutor(1) as executor:
        stream = connection.open_capture(source_name, round(BLOCK_DURATION_S * SERVER_SAMPLE_RATE))
        recording = executor.submit(read_until_stopped)
        try:
            wait_for_stop()
        finally:
            stop_event.set()
        return recording.result()
