"""Runs the file optimizer on a stream: one chunk at a time, in a worker process, with a fixed latency."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk, join_chunks
from streamguard.config.preset import BroadcastPreset
from streamguard.engine.limiter import Limiter
from streamguard.engine.processor import Processor
from streamguard.runtime.worker_process import WorkerProcess
from streamguard.streaming.broadcast_schedule import BroadcastSchedule

_WORKER_NAME = "optimiser"  # This spelling reaches the `problem` value of `live --json`.


class _PendingChunk(NamedTuple):
    future: Future[Chunk]
    deadline: float  # on the monotonic clock


class BroadcastProcessor(Processor):
    """Protects any speaker without a profile. A chunk that misses its deadline is replaced by silence.

    `prepare` times benchmark chunks, and raises `TooSlowError` if no schedule keeps up. `close` stops the worker.

    Args:
        preset: The optimizer settings, the chunk duration and the deadline.
        encoder_sources: The names or paths of the target encoders.
        device: The torch device of the worker.
        blocking: Whether `process` waits for a chunk until its deadline, for input faster than real time.

    Attributes:
        schedule: The chunk duration, deadline and step count that `prepare` chose.
        late_chunk_count: The number of chunks that were replaced by silence.
        is_late: Whether the chunk that is being output missed its deadline.
        load: The last chunk's processing time, as a fraction of the deadline.
    """

    def __init__(
        self, preset: BroadcastPreset, encoder_sources: tuple[str, ...], device: str, *, blocking: bool
    ) -> None:
        self._worker_arguments = (preset, encoder_sources, device)
        self._blocking = blocking
        self._worker: WorkerProcess | None = None
        self._executor = ThreadPoolExecutor(1)  # Keeps the blocking requests to the worker off the audio thread.
        self._pending_chunks = deque[_PendingChunk]()
        self._limiter = Limiter()
        self.late_chunk_count = 0
        self.is_late = False
        self.load = 0.0

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        self.close()
        self._worker = WorkerProcess(_WORKER_NAME, _run_worker, *self._worker_arguments, sample_rate, channels)
        self.schedule: BroadcastSchedule = self._worker.receive_message()
        self.load = self.schedule.load
        self._sample_rate = sample_rate
        self._silent_chunk = self.schedule.make_silent_chunk(sample_rate, channels)
        self._input_buffer, self._valid_region = self._silent_chunk.audio.copy(), self._silent_chunk.valid_region
        self._chunk_length = self._valid_region.stop - self._valid_region.start
        deadline_length = round(self.schedule.deadline_s * sample_rate)
        self.latency_samples = len(self._input_buffer) - self._valid_region.start + deadline_length
        self._limiter.prepare(sample_rate, max_frames, channels)

    def reset(self) -> None:
        while self._pending_chunks:
            self._pending_chunks.pop().future.cancel()
        self._input_buffer[:] = 0
        self._input_length = self._valid_region.start
        self._next_chunk_index = 0
        self._output_buffer = np.zeros((self.latency_samples, self._channels), np.float32)
        self._previous_chunk = self._silent_chunk
        self._start_time: float | None = None
        self._limiter.reset()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()

    def _process(self, audio: Floats) -> Floats:
        self._start_time = self._start_time or time.monotonic()
        output_blocks = [audio[:0]]
        while len(audio):
            if not len(self._output_buffer):
                self._output_buffer = self._collect_chunk()
            free_length = len(self._input_buffer) - self._input_length
            sample_count = min(len(audio), len(self._output_buffer), free_length)
            self._input_buffer[self._input_length : self._input_length + sample_count] = audio[:sample_count]
            self._input_length += sample_count
            audio = audio[sample_count:]
            output_blocks.append(self._output_buffer[:sample_count])
            self._output_buffer = self._output_buffer[sample_count:]
            if self._input_length == len(self._input_buffer):
                self._submit_chunk(self._start_time)
        return self._limiter.process(np.concatenate(output_blocks))

    def _submit_chunk(self, start_time: float) -> None:
        """Queue the full input buffer for the worker, and keep its end as the next chunk's context."""
        chunk = Chunk(self._next_chunk_index, self._sample_rate, 0, self._input_buffer.copy(), self._valid_region)
        output_position = self.latency_samples + self._next_chunk_index * self._chunk_length
        playback_time = start_time + output_position / self._sample_rate
        deadline = max(playback_time, time.monotonic() + self.schedule.deadline_s)
        self._pending_chunks.append(_PendingChunk(self._executor.submit(self._protect_chunk, chunk), deadline))
        self._next_chunk_index += 1
        self._input_length -= self._chunk_length
        self._input_buffer[: self._input_length] = self._input_buffer[self._chunk_length :]

    def _protect_chunk(self, chunk: Chunk) -> Chunk:
        assert self._worker
        start_time = time.monotonic()
        protected_chunk: Chunk = self._worker.send_request(chunk)
        self.load = (time.monotonic() - start_time) / self.schedule.deadline_s
        return protected_chunk

    def _collect_chunk(self) -> Floats:
        """Return the audio of the oldest pending chunk, crossfaded with the previous one, or silence if it is late."""
        pending = self._pending_chunks.popleft()
        if self._blocking:
            wait([pending.future], max(pending.deadline - time.monotonic(), 0))
        self.is_late = not pending.future.done()
        self.late_chunk_count += self.is_late
        pending.future.cancel()
        chunk = self._silent_chunk if self.is_late else pending.future.result()
        _, audio = join_chunks([self._previous_chunk, chunk])
        self._previous_chunk = chunk
        return audio


def _run_worker(*arguments: Any) -> None:
    from streamguard.streaming.broadcast_worker import serve_chunks  # Only the worker process may import torch.

    serve_chunks(*arguments)
