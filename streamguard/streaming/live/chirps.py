"""Times chirps from a microphone on a sound server to an app that records another source."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np
import scipy.signal
from streamguard_kernels.jit import Floats

from streamguard.streaming.devices.pulse_streams import SERVER_BLOCK_SIZE, SERVER_SAMPLE_RATE, PulseConnection

CHIRP_PERIOD_S = 0.5  # This is also the longest delay that can be measured.

_CHIRP_DURATION_S, _CHIRP_AMPLITUDE = 0.05, 0.03
_CHIRP_START_HZ, _CHIRP_END_HZ = 300, 3500
_MIN_GAIN = 0.1  # A weaker correlation peak is not counted as the chirp.
_APP_BLOCK_S = 0.01  # WebRTC's
_PLAYBACK_QUEUE_COUNT = SERVER_SAMPLE_RATE // 2


class ChirpDelay(NamedTuple):
    added_ms: float  # How much later the app gets a sample than from the microphone itself.
    app_buffer_ms: float  # The mean duration of the app's blocks, for which the first sample of each waits.

    @property
    def total_ms(self) -> float:
        return self.added_ms + self.app_buffer_ms


class _TimedRecording:
    def __init__(self, connection: PulseConnection, source_name: str, block_size: int) -> None:
        self._stream = connection.open_capture(source_name, block_size)
        self._blocks: list[Floats] = []
        self._arrival_times: list[float] = []

    def read_block(self, now: float) -> None:
        if len(block := self._stream.read_samples()):
            self._blocks.append(block)
            self._arrival_times.append(now)

    def get_mean_block_s(self) -> float:
        return float(np.mean([len(block) for block in self._blocks])) / SERVER_SAMPLE_RATE

    def find_chirp_time(self, start_time: float) -> float | None:
        """Return when the chirp in the period after `start_time` began, taking each block to end at its arrival."""
        first, stop = np.searchsorted(self._arrival_times, [start_time, start_time + CHIRP_PERIOD_S])
        blocks = self._blocks[first:stop]
        chirp_index = find_chirp(np.concatenate(blocks), SERVER_SAMPLE_RATE) if blocks else None
        if chirp_index is None:
            return None
        end_indices = np.cumsum([len(block) for block in blocks])
        # The median over the period's blocks, because any one of them may be read late.
        first_sample_time = np.median(self._arrival_times[first:stop] - end_indices / SERVER_SAMPLE_RATE)
        return float(first_sample_time + chirp_index / SERVER_SAMPLE_RATE)


def make_chirp_period(sample_rate: int) -> Floats:
    """Return a chirp followed by silence, `CHIRP_PERIOD_S` in all, (samples,)."""
    chirp = _make_chirp(sample_rate)
    return np.pad(chirp, (0, round(CHIRP_PERIOD_S * sample_rate) - len(chirp)))


def find_chirp(waveform: Floats, sample_rate: int) -> int | None:
    """Return the index at which the chirp starts in `waveform`, (samples,), or None if it is absent."""
    chirp = _make_chirp(sample_rate)
    if len(waveform) < len(chirp):
        return None
    correlation = scipy.signal.correlate(waveform, chirp, "valid")
    return int(correlation.argmax()) if correlation.max() > _MIN_GAIN * chirp @ chirp else None


def measure_chirp_delays(sink_name: str, microphone_name: str, source_name: str, chirp_count: int) -> list[ChirpDelay]:
    """Play chirps to `sink_name`, which `microphone_name` captures. Return the delays of those at `source_name`.

    Both sources are recorded on one clock, so the delay of the playback does not count.
    """
    period = make_chirp_period(SERVER_SAMPLE_RATE)
    with closing(PulseConnection()) as connection:
        app_block_size = round(_APP_BLOCK_S * SERVER_SAMPLE_RATE)
        microphone = _TimedRecording(connection, microphone_name, app_block_size)
        app = _TimedRecording(connection, source_name, app_block_size)
        playback = connection.open_playback(sink_name, SERVER_BLOCK_SIZE)
        playback.write_samples(np.zeros(len(period) // 2, np.float32))
        start_time = time.monotonic()
        while (now := time.monotonic()) < start_time + (chirp_count + 1) * CHIRP_PERIOD_S:
            microphone.read_block(now)
            app.read_block(now)
            if playback.get_queued_count() < _PLAYBACK_QUEUE_COUNT:
                playback.write_samples(period)
            connection.process_events(CHIRP_PERIOD_S)
    delays = []
    for index in range(chirp_count):
        input_time = microphone.find_chirp_time(start_time + index * CHIRP_PERIOD_S)
        output_time = input_time and app.find_chirp_time(input_time - _CHIRP_DURATION_S)
        if input_time and output_time:
            delays.append(ChirpDelay((output_time - input_time) * 1000, app.get_mean_block_s() * 1000))
    return delays


def _make_chirp(sample_rate: int) -> Floats:
    times_s = np.arange(round(_CHIRP_DURATION_S * sample_rate)) / sample_rate
    chirp = scipy.signal.chirp(times_s, _CHIRP_START_HZ, _CHIRP_DURATION_S, _CHIRP_END_HZ)
    return np.asarray(_CHIRP_AMPLITUDE * chirp, np.float32)
