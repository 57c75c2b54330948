"""Records a few seconds of the protected output into memory, and plays them to the user."""

import threading
import time
from collections.abc import Callable
from typing import Literal

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.errors import DeviceError
from streamguard.streaming.devices.routing import SoundSystem
from streamguard.streaming.devices.speakers import play_audio
from streamguard.streaming.live.shared_state import SharedState

Phase = Literal["recording", "playing"]

RECORDING_S = 5
_READ_INTERVAL_S = 0.1


class PlaybackCheck:
    """`report_error` is called, from another thread, with a message if a check fails.

    Attributes:
        phase: None while no check is running.
    """

    def __init__(
        self, shared_state: SharedState, sound_system: SoundSystem, report_error: Callable[[str], None]
    ) -> None:
        self._control = shared_state.control
        _, self._output_ring = shared_state.get_ring_buffers()
        self._sound_system, self._report_error = sound_system, report_error
        self.phase: Phase | None = None

    def start_recording(self) -> None:
        """Start a check in the background, unless one is running."""
        if self.phase is None:
            self.phase = "recording"
            threading.Thread(target=self._run_check, daemon=True).start()

    def _run_check(self) -> None:
        try:
            waveform = self._record_output()
            self.phase = "playing"
            play_audio(self._sound_system, waveform, self._control.sample_rate)
        except DeviceError as error:
            self._report_error(f"Nothing was played back: {error}.")
        finally:
            self.phase = None

    def _record_output(self) -> Floats:
        control = self._control
        # The output of what is said from now on starts after the processor's delay.
        position = self._output_ring.write_position + control.delay_samples
        end_position = position + RECORDING_S * control.sample_rate
        blocks = []
        while control.gate_open and position < end_position:
            time.sleep(_READ_INTERVAL_S)
            stop = min(max(self._output_ring.write_position, position), end_position)
            blocks.append(self._output_ring.read_samples(position, stop))
            position = stop
        if not control.gate_open:
            raise DeviceError("the microphone is muted or silent")
        return np.concatenate(blocks)
