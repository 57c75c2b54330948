"""The input and output callbacks of a live stream on PortAudio.

The output callback reads only what the processor has written, so no failure can pass unprotected input through.
"""

import time

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.streaming.devices.portaudio import BLOCK_DURATION_S
from streamguard.streaming.jitter_buffer import JitterBuffer
from streamguard.streaming.live.gated_processor import GatedProcessor

_SMOOTHING_FACTOR = 0.02  # per block


class DuplexCallbacks:
    """Connects an input stream to an output stream through `processor` and a jitter buffer.

    Call `prepare` before either stream starts.

    Attributes:
        error: The first exception in a callback. Once it is set, the output is permanently silent.
    """

    def __init__(self, processor: GatedProcessor) -> None:
        self._processor, self._control = processor, processor.control
        self.error: Exception | None = None

    def prepare(self, input_rate: int, output_rate: int, input_latency_s: float, output_latency_s: float) -> None:
        """Prepare the processor for the devices' sample rates (Hz) and latencies."""
        self._processor.prepare(input_rate)
        self._jitter_buffer = JitterBuffer(input_rate, output_rate)
        self._max_callback_interval_s = output_latency_s + 2 * BLOCK_DURATION_S
        self._fixed_latency_s = input_latency_s + output_latency_s + self._processor.latency_s
        self._control.latency_s = self._fixed_latency_s

    def wait_for_error(self, timeout_s: float) -> None:
        """Let the callbacks run for `timeout_s`, then raise their error if there is one."""
        time.sleep(timeout_s)
        if self.error:
            raise self.error

    def on_input(self, block: Floats, *_: object) -> None:
        """Process a captured `block`, (samples, channels), and buffer the result. Runs on the input thread."""
        try:
            self._jitter_buffer.ring_buffer.write_samples(self._processor.process_input(block.mean(axis=1)))
        except Exception as error:  # PortAudio would abort the stream without reporting it.
            self.error = self.error or error

    def on_output(self, output: Floats, *_: object) -> None:
        """Fill the uninitialized `output`, (samples, channels), from the jitter buffer. Runs on the output thread."""
        output[:] = 0
        try:
            control = self._control
            now = self._processor.clock()
            callback_interval_s = now - control.output_heartbeat
            control.output_heartbeat = now
            samples = np.zeros(len(output), np.float32)
            is_continuous = self._jitter_buffer.read_block(samples)
            # Stalls are detected by the clock, because not every host API reports an underflow after one.
            if not is_continuous or callback_interval_s > self._max_callback_interval_s:
                self._processor.record_dropout()
            latency_s = self._fixed_latency_s + min(self._jitter_buffer.delay_s, 1)
            control.latency_s += _SMOOTHING_FACTOR * (latency_s - control.latency_s)
            samples = self._processor.gate_output(samples)
            if self.error is None:
                output[:] = samples[:, None]
        except Exception as error:
            self.error = self.error or error
