"""Chooses a broadcast's chunk duration and step count from measured times, and lays out its chunks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamguard.audio.chunks import Chunk
from streamguard.config.preset import BroadcastPreset
from streamguard.errors import TooSlowError

_LEFT_CONTEXT_S, _LOOKAHEAD_S = 0.6, 0.05  # input before and after each chunk's valid region
_MAX_LOAD = 0.85  # of the deadline, which leaves a margin for other programs
_MIN_STEP_COUNT = 6
_CHUNK_SCALES = (1, 2)  # A longer chunk spends less of its time on context, but delays the stream.


class BroadcastSchedule(NamedTuple):
    chunk_s: float
    deadline_s: float
    step_count: int
    load: float = 0  # the measured worst case, as a fraction of the deadline

    def make_silent_chunk(self, sample_rate: int, channel_count: int) -> Chunk:
        """Return a chunk with the shape and valid region of the stream's chunks."""
        context_length, chunk_length, lookahead_length = (
            round(duration_s * sample_rate) for duration_s in (_LEFT_CONTEXT_S, self.chunk_s, _LOOKAHEAD_S)
        )
        audio = np.zeros((context_length + chunk_length + lookahead_length, channel_count), np.float32)
        return Chunk(0, sample_rate, 0, audio, slice(context_length, context_length + chunk_length))


def choose_schedule(
    preset: BroadcastPreset, encoder_count: int, measure_time_s: Callable[[BroadcastSchedule], float]
) -> BroadcastSchedule:
    """Return the preset's chunk with as many of its steps as meet the deadline, or else a longer chunk.

    Raises:
        TooSlowError: No schedule meets its deadline.
    """
    min_step_count = min(_MIN_STEP_COUNT, preset.optimizer.steps)
    for scale in _CHUNK_SCALES:
        chunk_s, deadline_s = scale * preset.streaming.chunk_s, scale * preset.streaming.deadline_s
        schedule = BroadcastSchedule(chunk_s, deadline_s, min_step_count)
        min_load = measure_time_s(schedule) / deadline_s
        if min_load > _MAX_LOAD:
            continue
        step_count = preset.optimizer.steps
        while step_count > min_step_count:
            load = measure_time_s(schedule._replace(step_count=step_count)) / deadline_s
            if load <= _MAX_LOAD:
                return schedule._replace(step_count=step_count, load=load)
            # The time is linear in the step count.
            step_count = min_step_count + int(
                (step_count - min_step_count) * (_MAX_LOAD - min_load) / (load - min_load)
            )
        return schedule._replace(load=min_load)
    remedy = "fewer target encoders (--encoder ge2e), or " if encoder_count > 1 else ""
    raise TooSlowError(
        f"this computer cannot keep up with the preset {preset.name}: {min_step_count} steps on a chunk of "
        f"{chunk_s:g} s take {min_load * deadline_s:.1f} s of the {deadline_s:g} s allowed. "
        f"Use {remedy}your guard (--preset live)"
    )
