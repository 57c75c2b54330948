"""The part of the audio path that every backend shares: the gate, the processor, and the copies for the monitor."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.engine.processor import Processor, zero_invalid_samples
from streamguard.errors import DeviceError
from streamguard.streaming.live.shared_state import SharedState

_MAX_BLOCK_S = 0.01
_DROPOUT_DEBOUNCE_S = 0.5  # One stall causes several consecutive symptoms, which count as one dropout.
_PEAK_TIME_S, _LOAD_TIME_S = 0.33, 0.5  # time constants
_RATE_WINDOW_S = 1
_RATE_TOLERANCE = 0.05  # 44.1 and 48 kHz differ by 8%.
_RATE_MISMATCH_LIMIT = 3  # Consecutive windows. One stall distorts two.
_MAX_RATE_SPREAD = 0.03  # A wrong rate is steady. The loss of blocks on an overloaded server is not.


class GatedProcessor:
    """Runs `processor` between two gates. Call `prepare` first.

    Attributes:
        control: The session's control block.
        clock: Returns the monotonic time in seconds.
        latency_s: The processor's delay.
        load: The smoothed run time of `process_input`, as a fraction of the audio's duration.
    """

    def __init__(
        self, processor: Processor, shared_state: SharedState, *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._processor = processor
        self._input_ring, self._output_ring = shared_state.get_ring_buffers()  # for the monitor process
        self.control, self.clock = shared_state.control, clock
        self.latency_s = self.load = 0.0

    def prepare(self, sample_rate: int) -> None:
        """Prepare the processor for the input's `sample_rate`, in Hz, and start a new stream in the shared state."""
        control = self.control
        self._sample_rate = control.sample_rate = sample_rate
        self._max_block_size = round(_MAX_BLOCK_S * sample_rate)
        self._processor.prepare(sample_rate, self._max_block_size)
        self.latency_s = self._processor.latency_samples / sample_rate

        # A previous audio process may have been killed between its writes to the two ring buffers.
        missing_count = self._output_ring.write_position - self._input_ring.write_position
        self._input_ring.write_samples(np.zeros(missing_count, np.float32))
        control.delay_samples = self._processor.latency_samples
        control.stream_start = self._output_ring.write_position
        control.stream_index += 1

        control.input_heartbeat = control.output_heartbeat = 0
        self._last_dropout_time = -_DROPOUT_DEBOUNCE_S
        self._rate_window_start, self._rate_window_sample_count = 0.0, 0
        self._rate_errors = deque([0.0], _RATE_MISMATCH_LIMIT)
        self._input_gate_gain = self._output_gate_gain = 0.0

    def process_input(self, samples: Floats) -> Floats:
        """Return the processor's output for the captured `samples`, (samples,), of any positive length.

        Raises:
            DeviceError: The input does not arrive at its sample rate.
        """
        control = self.control
        now = control.input_heartbeat = self.clock()
        duration_s = len(samples) / self._sample_rate
        self._verify_input_rate(now, len(samples))
        samples = zero_invalid_samples(samples)
        decayed_peak = control.input_peak * max(1 - duration_s / _PEAK_TIME_S, 0)
        control.input_peak = max(decayed_peak, float(np.abs(samples).max()))
        output = np.empty_like(samples)
        for start in range(0, len(samples), self._max_block_size):
            block_slice = slice(start, start + self._max_block_size)
            # The input is gated too, or speech captured while muted would leave a broadcast's delay after unmuting.
            self._input_gate_gain = self._apply_gate(samples[block_slice], self._input_gate_gain)
            output[block_slice] = self._processor.process(samples[block_slice])
            self._output_ring.write_samples(output[block_slice])
            self._input_ring.write_samples(samples[block_slice])
        self.load += min(duration_s / _LOAD_TIME_S, 1) * ((self.clock() - now) / duration_s - self.load)
        return output

    def gate_output(self, samples: Floats) -> Floats:
        """Return `samples`, (samples,), gated and clipped to full scale, for the output device. Modifies `samples`."""
        self._output_gate_gain = self._apply_gate(samples, self._output_gate_gain)
        return samples.clip(-1, 1)

    def record_dropout(self) -> None:
        """Count a dropout, unless the gate is closed or one was just counted."""
        if self.control.gate_open and self.clock() - self._last_dropout_time >= _DROPOUT_DEBOUNCE_S:
            self.control.dropout_count += 1
            self._last_dropout_time = self.clock()

    def _apply_gate(self, samples: Floats, previous_gain: float) -> float:
        """Ramp `samples` in place from `previous_gain` to the gate's gain, 0 or 1, and return that gain."""
        target_gain = float(self.control.gate_open)
        if not previous_gain == target_gain == 1:
            samples *= np.linspace(previous_gain, target_gain, len(samples), dtype=np.float32)
        return target_gain

    def _verify_input_rate(self, now: float, sample_count: int) -> None:
        """Raise `DeviceError` if the measured rate stays off: the guard would then shape the wrong frequencies."""
        if not self._rate_window_start:  # The first window starts with the first block.
            self._rate_window_start = now
            return
        self._rate_window_sample_count += sample_count
        elapsed_s = now - self._rate_window_start
        if elapsed_s < _RATE_WINDOW_S:
            return
        errors = self._rate_errors
        errors.append(self._rate_window_sample_count / elapsed_s / self._sample_rate - 1)
        self._rate_window_start, self._rate_window_sample_count = now, 0
        if min(map(abs, errors)) > _RATE_TOLERANCE and max(errors) - min(errors) < _MAX_RATE_SPREAD:
            raise DeviceError(f"the microphone no longer delivers {self._sample_rate} samples a second")
