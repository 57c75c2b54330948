"""Drives a live stream's callbacks from two simulated device clocks, faster than real time."""

import numpy as np

from streamguard.streaming.live.callbacks import DuplexCallbacks
from streamguard.streaming.live.gated_processor import GatedProcessor
from streamguard.streaming.live.shared_state import SharedState


class SimulatedDevices:
    """An input and an output device, with blocks of 10 ms.

    Args:
        processor: The processor between them.
        sample_rates: Of the input and the output.
        drift: The fraction by which the input clock runs faster than the output clock.
        burst_size: The number of input blocks that arrive together.
        jitter_s: The maximum random delay of each burst.
    """

    def __init__(self, processor, *, sample_rates=(48_000, 48_000), drift=0.0, burst_size=1, jitter_s=0.002):
        self.now, self.drift = 100.0, drift
        shared_state = SharedState()
        self.control = shared_state.control
        self.callbacks = DuplexCallbacks(GatedProcessor(processor, shared_state, clock=lambda: self.now))
        input_rate, output_rate = sample_rates
        self.callbacks.prepare(input_rate, output_rate, input_latency_s=0.01, output_latency_s=0.03)
        self._input_block_size, self._output_block_size = round(input_rate / 100), round(output_rate / 100)
        self._input_block_s = self._input_block_size / input_rate
        self._output_block_s = self._output_block_size / output_rate
        self._burst_size, self._jitter_s, self._rng = burst_size, jitter_s, np.random.default_rng(0)
        self._nominal_input_time = self._next_input_time = self._next_output_time = self.now
        self._captured_count = 0

    def stream_audio(self, waveform, duration_s):
        """Capture `waveform`, (samples,), in a loop for `duration_s`. Return the output, (samples,)."""
        block_count = round(duration_s / self._output_block_s)
        output_blocks = np.full((block_count, self._output_block_size, 1), np.nan, np.float32)
        for output_block in output_blocks:
            while self._next_input_time <= self._next_output_time:
                self._capture_burst(waveform)
            self.now = max(self.now, self._next_output_time)
            self.callbacks.on_output(output_block)
            self._next_output_time += self._output_block_s
        return output_blocks.ravel()

    def simulate_stall(self, duration_s, *, keep_backlog):
        """Run no callback for `duration_s`. That period's input then arrives at once, or is lost."""
        self.now += duration_s
        self._next_output_time += duration_s
        if not keep_backlog:
            self._nominal_input_time += duration_s
            self._next_input_time += duration_s

    def _capture_burst(self, waveform):
        self.now = max(self.now, self._next_input_time)
        for _ in range(self._burst_size):
            indices = np.arange(self._captured_count, self._captured_count + self._input_block_size)
            self.callbacks.on_input(waveform[indices % len(waveform), None])
            self._captured_count += self._input_block_size
        self._nominal_input_time += self._burst_size * self._input_block_s / (1 + self.drift)
        self._next_input_time = self._nominal_input_time + self._jitter_s * self._rng.random()
