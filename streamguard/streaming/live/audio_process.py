"""The process that owns the audio streams. It does nothing else, since a busy Python thread would starve them."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection

from streamguard.engine.guard import Guard
from streamguard.runtime.worker_process import forward_errors
from streamguard.streaming.broadcast import BroadcastProcessor
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.devices.portaudio import open_stream, run_stream
from streamguard.streaming.devices.pulse_streams import PulseConnection
from streamguard.streaming.devices.routing import Route
from streamguard.streaming.live.callbacks import DuplexCallbacks
from streamguard.streaming.live.gated_processor import GatedProcessor
from streamguard.streaming.live.realtime import request_realtime_priority
from streamguard.streaming.live.server_loop import ServerLoop
from streamguard.streaming.live.shared_state import SharedState

_CONTROL_INTERVAL_S = 0.1


@contextmanager
def open_duplex_streams(
    processor: GatedProcessor, route: Route, *, has_constant_delay: bool = False
) -> Iterator[Callable[[float], None]]:
    """Prepare `processor` and open the devices of `route`.

    Yields:
        A function to call continuously. It runs the streams for a duration in seconds, and raises their first error.
    """
    if route.output.on_server:
        with closing(PulseConnection()) as connection:
            loop = ServerLoop(processor, connection, route, has_constant_delay=has_constant_delay)
            gc.freeze()  # A full collection over the imported libraries takes several blocks.
            request_realtime_priority()
            yield loop.transfer_audio
        return
    callbacks = DuplexCallbacks(processor)
    input_stream = open_stream(route.input, callbacks.on_input)
    output_stream = open_stream(route.output, callbacks.on_output)
    callbacks.prepare(
        round(input_stream.samplerate), round(output_stream.samplerate), input_stream.latency, output_stream.latency
    )
    gc.freeze()
    with run_stream(output_stream), run_stream(input_stream):
        yield callbacks.wait_for_error


def run_audio_process(connection: Connection, config: StreamConfig, route: Route, shared_state: SharedState) -> None:
    """Send one message once the streams run, then synchronize the processor with the control block.

    It runs until it is killed, or has sent the first error of the streams or the processor.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # ALSA's diagnostics would overwrite the status panel.
    control = shared_state.control
    reported_late_count = 0
    with config.open_processor(blocking=False) as processor:
        gated_processor = GatedProcessor(processor, shared_state)
        is_broadcast = isinstance(processor, BroadcastProcessor)  # Its user delays the video by a fixed time.
        streams = open_duplex_streams(gated_processor, route, has_constant_delay=is_broadcast)
        # An error is sent before the streams close, or the session would report their absence instead.
        with streams as run_streams, forward_errors(connection):
            connection.send(None)
            while True:
                run_streams(_CONTROL_INTERVAL_S)
                control.load = gated_processor.load
                if isinstance(processor, Guard):
                    processor.strength = control.strength
                if isinstance(processor, BroadcastProcessor):
                    control.load, control.is_late = processor.load, processor.is_late
                    if processor.late_chunk_count > reported_late_count:
                        gated_processor.record_dropout()
                    reported_late_count = processor.late_chunk_count
