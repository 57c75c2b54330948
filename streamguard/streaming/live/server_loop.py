"""The audio loop of a live stream on a sound server: one thread writes each block as soon as it has been captured.

Only the processor's output is written, and the server plays silence when nothing is.
"""

import time

from streamguard.streaming.devices.pulse_streams import SERVER_BLOCK_SIZE, SERVER_SAMPLE_RATE, PulseConnection
from streamguard.streaming.devices.routing import Route
from streamguard.streaming.live.gated_processor import GatedProcessor
from streamguard.streaming.playback_queue import MAX_TARGET_S, PlaybackQueue

# PipeWire runs both devices in one cycle. PulseAudio gives each its own timer, so their phases vary by a block.
_PULSEAUDIO_MIN_TARGET_S = 4 * SERVER_BLOCK_SIZE / SERVER_SAMPLE_RATE


class ServerLoop:
    """Prepares `processor`, and opens the streams of `route` on `connection`.

    With `has_constant_delay`, the playback queue stays at its maximum length and does not follow the load.
    """

    def __init__(
        self, processor: GatedProcessor, connection: PulseConnection, route: Route, *, has_constant_delay: bool
    ) -> None:
        self._processor, self._connection = processor, connection
        processor.prepare(SERVER_SAMPLE_RATE)
        min_target_s = 0.0 if "PipeWire" in connection.query_server_name() else _PULSEAUDIO_MIN_TARGET_S
        self._queue = PlaybackQueue(
            SERVER_SAMPLE_RATE, SERVER_BLOCK_SIZE, MAX_TARGET_S if has_constant_delay else min_target_s
        )
        self._playback = connection.open_playback(route.output.name)
        self._capture = connection.open_capture(route.input.name)
        self._underrun_count = 0

    def transfer_audio(self, duration_s: float) -> None:
        """Run the loop for `duration_s`. Raises the processor's error, or `DeviceError` if a stream fails."""
        deadline = time.monotonic() + duration_s
        while (remaining_s := deadline - time.monotonic()) > 0:
            self._connection.process_events(remaining_s)
            self._transfer_block()

    def _transfer_block(self) -> None:
        processor, playback = self._processor, self._playback
        input_samples = self._capture.read_samples()
        if not len(input_samples):
            return
        has_underrun, self._underrun_count = playback.underrun_count > self._underrun_count, playback.underrun_count
        samples, is_continuous = self._queue.schedule_block(
            processor.process_input(input_samples), playback.get_queued_count(), has_underrun=has_underrun
        )
        if len(samples):  # Nothing is written to an output device that has stopped.
            playback.write_samples(processor.gate_output(samples))
            processor.control.output_heartbeat = processor.clock()
        if not is_continuous:
            processor.record_dropout()
        processor.control.latency_s = processor.latency_s + self._queue.delay_s
