"""Benchmarks the algorithmic latency and the processing time of the guard and its plug-in on this computer."""

import tempfile
import time
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import psutil
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BASE_GUARD_GRAPH_PATH, BENCHMARK_SPEECH_PATH, ENCODER_SAMPLE_RATE
from streamguard.config.preset import GuardPreset, list_builtin_presets, load_guard_preset, load_preset
from streamguard.config.profile import Profile
from streamguard.engine.guard import Guard
from streamguard.engine.guard_weights import load_guard_weights
from streamguard.engine.processor import Processor

_SAMPLE_RATES = (16_000, 44_100, 48_000)
_BLOCK_SIZES = (128, 480, 1024)


@dataclass(frozen=True)
class GuardBenchmark:
    """The result for one preset, sample rate and block size. The quantiles are of the time to process one block."""

    preset: str
    sample_rate: int
    block_size: int
    block_count: int
    latency_ms: float  # Algorithmic, measured by cross-correlation. A sound card adds its own.
    block_ms: float  # The duration of a block, which is the time available to process it.
    median_ms: float
    p99_ms: float
    p999_ms: float
    max_ms: float
    rtf: float  # real-time factor
    memory_mb: float  # resident set size of the whole process

    def to_dict(self) -> dict[str, object]:
        """Return the record of `bench --json`. Its keys are released."""
        return {
            "preset": self.preset,
            "sample_rate": self.sample_rate,
            "block_frames": self.block_size,
            "blocks": self.block_count,
            "latency_ms": self.latency_ms,
            "block_ms": self.block_ms,
            "median_ms": self.median_ms,
            "p99_ms": self.p99_ms,
            "p999_ms": self.p999_ms,
            "worst_ms": self.max_ms,
            "rtf": self.rtf,
            "memory_mb": self.memory_mb,
        }


def make_base_profile() -> Profile:
    """Return a profile of no speaker with the base guard, whose computational cost is that of an enrolled guard."""
    return Profile((), BASE_GUARD_GRAPH_PATH.read_bytes())


@cache
def read_benchmark_speech(sample_rate: int) -> Floats:
    """Return mono synthetic speech at `sample_rate`. Do not modify it."""
    return resample(read_mono(BENCHMARK_SPEECH_PATH), ENCODER_SAMPLE_RATE, sample_rate)


def list_live_presets() -> list[str]:
    """Return the names of the built-in presets that run the base guard, which is not shifted."""
    presets = map(load_preset, list_builtin_presets())
    return [preset.name for preset in presets if isinstance(preset, GuardPreset) and not preset.is_shifted]


def list_benchmark_cases() -> list[tuple[str, int, int]]:
    """Return every (preset name, sample rate, block size) that `streamguard bench` measures."""
    return list(product(list_live_presets(), _SAMPLE_RATES, _BLOCK_SIZES))


def build_base_plugin(preset_name: str) -> Processor:
    """Compile the base guard into a plug-in that is loaded but not installed.

    Raises:
        PluginError: There is no C compiler, or the build failed.
    """
    from streamguard.plugin.host import PluginProcessor  # The audio process imports this module, and needs neither.
    from streamguard.plugin.library import build_library

    weights = load_guard_weights(make_base_profile().guard_graph)
    with tempfile.TemporaryDirectory() as directory:
        return PluginProcessor(build_library(weights, load_guard_preset(preset_name).shaping, Path(directory)))


def benchmark_guard(
    preset_name: str, sample_rate: int, block_size: int, block_count: int, plugin: Processor | None = None
) -> GuardBenchmark:
    """Time `block_count` blocks of `block_size` samples of synthetic speech through the base guard.

    Args:
        plugin: The result of `build_base_plugin(preset_name)`, to time it instead of a `Guard`.
    """
    guard = plugin or Guard(make_base_profile(), preset=preset_name)
    guard.prepare(sample_rate, block_size)
    speech = read_benchmark_speech(sample_rate)
    input_blocks = speech[: len(speech) - len(speech) % block_size].reshape(-1, block_size)
    output_blocks = np.zeros_like(input_blocks)
    times_ms = np.zeros(block_count)
    for iteration in range(block_count):
        block_index = iteration % len(input_blocks)
        start_time = time.perf_counter()
        output_blocks[block_index] = guard.process(input_blocks[block_index])
        times_ms[iteration] = (time.perf_counter() - start_time) * 1000

    delay_samples = _estimate_delay(input_blocks[:block_count].ravel(), output_blocks[:block_count].ravel())
    block_ms = block_size / sample_rate * 1000
    median_ms, p99_ms, p999_ms, max_ms = map(float, np.quantile(times_ms, [0.5, 0.99, 0.999, 1]))
    return GuardBenchmark(
        preset=preset_name,
        sample_rate=sample_rate,
        block_size=block_size,
        block_count=block_count,
        latency_ms=delay_samples / sample_rate * 1000,
        block_ms=block_ms,
        median_ms=median_ms,
        p99_ms=p99_ms,
        p999_ms=p999_ms,
        max_ms=max_ms,
        rtf=float(times_ms.mean() / block_ms),
        memory_mb=psutil.Process().memory_info().rss / 1e6,
    )


def _estimate_delay(input_waveform: Floats, output_waveform: Floats) -> int:
    """Return the lag, in samples, of the peak of the circular cross-correlation."""
    cross_spectrum = np.fft.rfft(output_waveform) * np.fft.rfft(input_waveform, len(output_waveform)).conj()
    return int(np.fft.irfft(cross_spectrum).argmax())
