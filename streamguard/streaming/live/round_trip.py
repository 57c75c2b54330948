"""Measures the delay of the live path with chirps, on temporary devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.preset import DEFAULT_LIVE_PRESET, load_guard_preset
from streamguard.engine.processor import Processor
from streamguard.errors import DeviceError
from streamguard.runtime.worker_process import WorkerProcess
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.devices.factory import detect_sound_system
from streamguard.streaming.devices.routing import Route
from streamguard.streaming.latency import make_base_profile
from streamguard.streaming.live.audio_process import open_duplex_streams, run_audio_process
from streamguard.streaming.live.chirps import CHIRP_PERIOD_S, find_chirp, make_chirp_period, measure_chirp_delays
from streamguard.streaming.live.gated_processor import GatedProcessor
from streamguard.streaming.live.shared_state import SharedState

_WARMUP_COUNT, _CHIRP_COUNT = 1, 3


class _ChirpProbe(Processor):
    """Outputs a chirp at the start of every period, and records its input."""

    latency_samples = 0

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        self._sample_rate = sample_rate
        self._output_period = make_chirp_period(sample_rate)

    def reset(self) -> None:
        self._input_blocks: list[Floats] = []
        self._sample_count = 0

    def _process(self, audio: Floats) -> Floats:
        self._input_blocks.append(audio[:, 0])
        indices = np.arange(self._sample_count, self._sample_count + len(audio))
        self._sample_count += len(audio)
        return self._output_period.take(indices, mode="wrap")[:, None]

    def estimate_delay_ms(self) -> float:
        """Return the median delay of the last chirps in the recorded input."""
        period_length = len(self._output_period)
        recording = np.concatenate([self._output_period[:0], *self._input_blocks])
        periods = recording[: len(recording) - len(recording) % period_length].reshape(-1, period_length)
        indices = [find_chirp(period, self._sample_rate) for period in periods[-_CHIRP_COUNT:]]
        return _compute_median([index / self._sample_rate * 1000 for index in indices if index is not None])


def measure_round_trip_ms() -> float:
    """Return the delay from the output to the input of a loopback device, on the streams that `live` uses.

    Raises:
        DeviceError: There is no loopback device, or it does not return the test signal.
    """
    with detect_sound_system().open_loopback() as route, _start_worker(_run_probe, route) as worker:
        return float(worker.receive_message())


def measure_microphone_to_app_ms(preset_name: str = DEFAULT_LIVE_PRESET) -> float:
    """Return the delay from a microphone to an app that records the virtual microphone in blocks of 10 ms.

    The audio process of `live` runs the base guard with the preset `preset_name`, between two temporary devices.
    A sound card adds its own delay.

    Raises:
        DeviceError: There is no sound server, or the test signal was not received.
    """
    config = StreamConfig(load_guard_preset(preset_name), make_base_profile())
    shared_state = SharedState()
    shared_state.control.gate_open = True
    sound_system = detect_sound_system()
    with sound_system.open_loopback() as microphone, sound_system.open_loopback() as cable:
        if not cable.output.on_server:
            raise DeviceError("the measurement requires PulseAudio or PipeWire")
        route = Route(microphone.input, cable.output)
        with _start_worker(run_audio_process, config, route, shared_state) as worker:
            worker.receive_message()
            names = (microphone.output.name, microphone.input.name, cable.input.name)
            delays = measure_chirp_delays(*names, _WARMUP_COUNT + _CHIRP_COUNT)
    return _compute_median([delay.total_ms for delay in delays[-_CHIRP_COUNT:]])


@contextmanager
def _start_worker(target: Callable[..., None], *arguments: object) -> Iterator[WorkerProcess]:
    worker = WorkerProcess("loopback test", target, *arguments)
    try:
        yield worker
    finally:
        worker.stop()


def _compute_median(delays_ms: list[float]) -> float:
    if not delays_ms:
        raise DeviceError("the test signal was not received from the loopback device")
    return float(np.median(delays_ms))


def _run_probe(connection: Connection, route: Route) -> None:
    probe, shared_state = _ChirpProbe(), SharedState()
    shared_state.control.gate_open = True
    with open_duplex_streams(GatedProcessor(probe, shared_state), route) as run_streams:
        run_streams((_WARMUP_COUNT + _CHIRP_COUNT + 0.5) * CHIRP_PERIOD_S)
        connection.send(probe.estimate_delay_ms())
