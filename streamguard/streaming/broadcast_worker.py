"""The worker process of `BroadcastProcessor`, which runs the optimizer on each chunk."""

import logging
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

from streamguard.audio.arrays import resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BENCHMARK_SPEECH_PATH, ENCODER_SAMPLE_RATE
from streamguard.config.preset import BroadcastPreset
from streamguard.encoders.loading import load_encoder
from streamguard.protection.renderers.optimizer import OptimizerRenderer
from streamguard.runtime.asr_weights import fetch_asr_weights
from streamguard.runtime.parallel import get_cpu_count, retain_freed_memory
from streamguard.runtime.torch_device import choose_device
from streamguard.streaming.broadcast_schedule import BroadcastSchedule, choose_schedule

_WORST_CASE_SETTINGS = {"stop_score": -3, "early_stop_score": -3}  # Unreachable, so every step is taken.


def serve_chunks(
    connection: Connection,
    preset: BroadcastPreset,
    encoder_sources: tuple[str, ...],
    device: str,
    sample_rate: int,
    channel_count: int,
) -> None:
    """Send the `BroadcastSchedule` that this computer meets, then answer each chunk with its protected version.

    Raises:
        TooSlowError: No schedule meets its deadline.
    """
    logging.disable()  # The parent process has already reported downloads and missing models.
    retain_freed_memory()
    torch.set_num_threads(max(get_cpu_count() // 2, 1))  # Leave cores for the audio, the monitor and other apps.
    encoders = [load_encoder(source) for source in encoder_sources]
    torch_device = choose_device(device)
    asr_weights = fetch_asr_weights() if preset.optimizer.asr_loss_weight else None

    speech = resample(read_mono(BENCHMARK_SPEECH_PATH), ENCODER_SAMPLE_RATE, sample_rate)

    def create_renderer(**settings: float) -> OptimizerRenderer:
        renderer_preset = preset.model_copy(update={"optimizer": preset.optimizer.model_copy(update=settings)})
        return OptimizerRenderer(renderer_preset, encoders, {}, asr_weights, seed=0, device=torch_device)

    def measure_time_s(schedule: BroadcastSchedule) -> float:
        renderer = create_renderer(steps=schedule.step_count, **_WORST_CASE_SETTINGS)
        chunk = schedule.make_silent_chunk(sample_rate, channel_count)
        chunk.audio[:] = np.resize(speech, len(chunk.audio))[:, None]
        start_time = time.perf_counter()
        _protect_chunk(renderer, chunk)
        return time.perf_counter() - start_time

    measure_time_s(BroadcastSchedule(preset.streaming.chunk_s, 0, step_count=2))  # Compiles and allocates.
    schedule = choose_schedule(preset, len(encoders), measure_time_s)
    renderer = create_renderer(steps=schedule.step_count)
    connection.send(schedule)
    while True:
        chunk = connection.recv()
        connection.send(_protect_chunk(renderer, chunk) if chunk.audio.any() else chunk)


def _protect_chunk(renderer: OptimizerRenderer, chunk: Chunk) -> Chunk:
    (result,) = renderer.analyze_chunks([chunk], chunk.valid_duration_s, lambda *_: None)
    return renderer.render_chunk(chunk, result)
