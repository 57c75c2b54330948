"""The base class of gradient-based renderers: batching, parallel workers and recovery from out-of-memory errors."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from streamguard.audio.chunks import Chunk
from streamguard.config.preset import Preset
from streamguard.encoders.encoder import Encoder
from streamguard.errors import EncoderError
from streamguard.protection.renderers.base import ProgressCallback, Renderer, ResultT
from streamguard.runtime.parallel import get_cpu_count, limit_concurrency, map_ordered, release_freed_memory
from streamguard.runtime.torch_device import get_batch_duration_s, partition_threads

_MAX_WORKER_COUNT = 8  # Each worker holds the activations of one batch.
_AUDIO_PER_WORKER_S = 30
# While the device optimizes one batch, the host decodes, segments and scores another.
_ACCELERATOR_WORKER_COUNT = 2


class GradientRenderer(Renderer[ResultT]):
    """Moves `encoders` to `device`, and passes batches of chunks to `_analyze_batch`."""

    def __init__(
        self,
        preset: Preset,
        encoders: list[Encoder],
        unavailable_encoders: dict[str, str],
        identity: bytes,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self._seed, self._device = seed, device
        for encoder in encoders:
            encoder.module.to(device)
        identity = f"{seed} ".encode() + identity
        super().__init__(
            preset.name, encoders, unavailable_encoders, identity, preset.shaping, settings=preset.serialize_settings()
        )

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[ResultT, None, None]:
        is_cpu = self._device.type == "cpu"
        batch_duration_s = get_batch_duration_s(self._device, len(self.encoders))
        batches = _generate_batches(
            chunks, batch_duration_s if is_cpu else batch_duration_s / _ACCELERATOR_WORKER_COUNT
        )
        job_count = min(_MAX_WORKER_COUNT, math.ceil(duration_s / _AUDIO_PER_WORKER_S))
        cancelled = threading.Event()

        def report_progress(chunk: Chunk, fraction: float) -> None:
            if cancelled.is_set():  # Otherwise Ctrl-C would wait for every running batch.
                raise CancelledError
            progress(chunk, fraction)

        try:
            with partition_threads(self._device, job_count) as worker_count:
                core_count = get_cpu_count() // worker_count
                worker_count = worker_count if is_cpu else _ACCELERATOR_WORKER_COUNT
                analyze = partial(self._analyze_or_split_batch, progress=report_progress, core_count=core_count)
                for results in map_ordered(limit_concurrency(analyze), batches, worker_count):
                    release_freed_memory()
                    yield from results
        finally:
            cancelled.set()

    @abstractmethod
    def _analyze_batch(self, batch: list[Chunk], advance: Callable[[float], None], core_count: int) -> list[ResultT]:
        """Return one result for each chunk. Call `advance` with each newly completed fraction of the batch."""

    def _create_rng(self, chunk: Chunk) -> np.random.Generator:
        return np.random.default_rng([self._seed, chunk.index])

    def _analyze_or_split_batch(self, batch: list[Chunk], progress: ProgressCallback, core_count: int) -> list[ResultT]:
        """Analyze `batch`. If the device runs out of memory, retry with each half."""
        reported_fraction = 0.0

        def advance_progress(fraction: float) -> None:
            nonlocal reported_fraction
            reported_fraction += fraction
            for chunk in batch:
                progress(chunk, fraction)

        # Retrying outside the exception handler releases the tensors. The caller may be in inference mode.
        with suppress(torch.OutOfMemoryError), torch.inference_mode(False):
            return self._analyze_batch(batch, advance_progress, core_count)
        if len(batch) == 1:
            raise EncoderError(f"the {self._device} device has too little free memory: use --device cpu")
        advance_progress(-reported_fraction)
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [result for half in halves for result in self._analyze_or_split_batch(half, progress, core_count)]


def _generate_batches(chunks: Iterable[Chunk], max_duration_s: float) -> Iterator[list[Chunk]]:
    """Group consecutive chunks up to `max_duration_s` in total. A longer chunk is a batch by itself."""
    batch: list[Chunk] = []
    for chunk in chunks:
        duration_s = sum(len(member.audio) / member.sample_rate for member in [*batch, chunk])
        if batch and duration_s > max_duration_s:
            yield batch
            batch = []
        batch.append(chunk)
    if batch:
        yield batch
