"""Device selection, precision, threading and memory limits for torch."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import UsageError
from streamguard.runtime.parallel import get_cpu_count

_MAX_UNCHECKPOINTED_SAMPLES = 48 * ENCODER_SAMPLE_RATE
_MICRO_BATCH_SAMPLES = 12 * ENCODER_SAMPLE_RATE
_CPU_BATCH_S = 33
_MAX_BATCH_S = 600
# For each encoder and second of audio, measured for CAM++ on a CPU. A batch that still runs out of memory is halved.
_BYTES_PER_SECOND = 25e6

_partition_lock = threading.Lock()
_saved_thread_counts: list[int] = []  # A shared stack, so that the last of several overlapping jobs restores the first.


def choose_device(name: str) -> torch.device:
    """Return the device `name`: "cpu", "cuda", "mps", or "auto" for CUDA if it works and the CPU otherwise.

    Raises:
        UsageError: The device is unknown or unavailable, or this build of torch cannot run on it.
    """
    if name == "cpu":  # Without a query of the driver, which may be the reason for this choice.
        return torch.device("cpu")
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available_names = [device_name for device_name, is_available in availability.items() if is_available]
    if name not in ("auto", *available_names):
        raise UsageError(f"no device {name!r} is available: choose from auto, {', '.join(available_names)}")
    if name == "mps":
        return torch.device("mps")
    if not availability["cuda"]:
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").item()  # `is_available` is also true for a GPU that this build has no kernels for.
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        problem = f"torch {torch.__version__} cannot run on this GPU ({cause})"
        if name == "cuda":
            raise UsageError(f"{problem}: use --device cpu, or a build of torch that supports the GPU") from error
        logging.getLogger(__name__).warning("%s, and uses the CPU", problem)
        return torch.device("cpu")
    return torch.device("cuda")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On the CPU, the two share memory."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)  # A copy from pageable memory would synchronize the GPU.


def get_batch_duration_s(device: torch.device, encoder_count: int) -> float:
    """Return the seconds of audio to optimize in one batch, to fit a GPU's free memory or a CPU's caches."""
    if device.type != "cuda":
        return _CPU_BATCH_S
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return float(min(free_bytes / (_BYTES_PER_SECOND * encoder_count), _MAX_BATCH_S))


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the type in which `autocast_bf16` computes on `device`."""
    return torch.bfloat16 if _has_bfloat16(device) else torch.float32


def autocast_bf16(device: torch.device) -> AbstractContextManager[object]:
    """Autocast to bfloat16 if the hardware supports it. The precision is sufficient for gradients, but not scores."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, enabled=_has_bfloat16(device))


@contextmanager
def partition_threads(device: torch.device, job_count: int) -> Iterator[int]:
    """Divide torch's threads among concurrent workers, and yield the worker count, which is 1 on an accelerator.

    Workers that each use every CPU are many times slower, from oversubscription.
    """
    with _partition_lock:
        thread_count = torch.get_num_threads()
        _saved_thread_counts.append(thread_count)
        cpu_count = min(get_cpu_count(), thread_count)
        worker_count = max(min(cpu_count, job_count), 1) if device.type == "cpu" else 1
        torch.set_num_threads(cpu_count // worker_count)
    try:
        yield worker_count
    finally:
        with _partition_lock:
            torch.set_num_threads(_saved_thread_counts.pop())


def split_micro_batches(batch: Tensor) -> list[slice]:
    """Return slices of `batch` (count, samples) at 16 kHz, whose activations fit a CPU's cache. A GPU takes one."""
    count = math.ceil(batch.numel() / _MICRO_BATCH_SAMPLES) if batch.device.type == "cpu" else 1
    size = math.ceil(len(batch) / count)
    return [slice(start, start + size) for start in range(0, len(batch), size)]


def forward_checkpointed(network: nn.Module, batch: Tensor, sample_count: int) -> Tensor:
    """Return `network(batch)`. A large batch on the CPU runs as micro-batches with gradient checkpointing.

    Distinct channels are each embedded, so this keeps the memory for multichannel audio near that for mono.

    Args:
        sample_count: The amount of audio that `batch` represents, in samples at `ENCODER_SAMPLE_RATE`.
    """
    if batch.device.type != "cpu" or sample_count <= _MAX_UNCHECKPOINTED_SAMPLES:
        return cast(Tensor, network(batch))
    micro_batches = batch.chunk(math.ceil(4 * sample_count / _MAX_UNCHECKPOINTED_SAMPLES))
    return torch.cat([checkpoint(network, micro_batch, use_reentrant=False) for micro_batch in micro_batches])
