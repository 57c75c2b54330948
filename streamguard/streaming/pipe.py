"""Runs raw PCM samples from one byte stream through a processor into another."""

import time
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from typing import TYPE_CHECKING

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import quantize_samples
from streamguard.engine.processor import Processor, compensate_latency, zero_invalid_samples
from streamguard.errors import AudioError, UsageError

if TYPE_CHECKING:
    from streamguard.api.monitor import Monitor

_DTYPE_BY_FORMAT = {"s16le": "<i2", "f32le": "<f4"}
_MAX_BLOCK_SIZE = 8192
_MAX_LIVE_LEAD_S = 1  # A live source stays within this of real time, and never waits for the monitor.
_AUDIO_FILE_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM")


def run_pipe(
    processor: Processor,
    source: BufferedIOBase,
    sink: BufferedIOBase,
    sample_rate: int,
    channel_count: int,
    sample_format: str,
    on_ready: Callable[[], None] = lambda: None,
    monitor: "Monitor | None" = None,
) -> None:
    """Write as many samples to `sink` as `source` delivers, aligned with them. Each block is flushed immediately.

    Args:
        processor: It is prepared here.
        source: Interleaved samples without a header.
        sink: Receives the output in the same format.
        sample_rate: In Hz.
        channel_count: The number of interleaved channels.
        sample_format: "s16le" or "f32le".
        on_ready: Called once `processor` is prepared, when its latency is known.
        monitor: Receives every input and output block. A source that is ahead of real time waits for it.

    Raises:
        UsageError: `sample_format` is unknown.
        AudioError: The input starts with an audio file header, or ends with an incomplete frame.
    """
    if sample_format not in _DTYPE_BY_FORMAT:
        raise UsageError(f"unknown --format {sample_format!r}: expected {' or '.join(_DTYPE_BY_FORMAT)}")
    dtype = np.dtype(_DTYPE_BY_FORMAT[sample_format])
    is_integer = dtype.kind == "i"
    scale = np.float32(1 / 32768 if is_integer else 1)
    bytes_per_frame = dtype.itemsize * channel_count
    pending_bytes = bytearray()

    def read_blocks() -> Iterator[Floats]:
        is_first_read = True
        while data := source.read1(_MAX_BLOCK_SIZE * bytes_per_frame):
            if is_first_read and data.startswith(_AUDIO_FILE_SIGNATURES):
                raise AudioError("the input is an audio file, not raw samples: use `streamguard protect` for files")
            is_first_read = False
            pending_bytes.extend(data)
            complete_byte_count = len(pending_bytes) - len(pending_bytes) % bytes_per_frame
            samples = np.frombuffer(pending_bytes[:complete_byte_count], dtype).reshape(-1, channel_count)
            del pending_bytes[:complete_byte_count]
            input_block = zero_invalid_samples(samples.astype(np.float32) * scale)
            if monitor:
                monitor.add_input(input_block)
            yield input_block

    processor.prepare(sample_rate, _MAX_BLOCK_SIZE, channel_count)
    on_ready()
    start_time, output_duration_s = time.monotonic(), 0.0
    for block in compensate_latency(processor, read_blocks()):
        output_samples = (quantize_samples(block, 16) >> 16 if is_integer else block).astype(dtype)
        sink.write(output_samples.tobytes())
        sink.flush()
        if monitor:
            monitor.add_output(output_samples)
            output_duration_s += len(block) / sample_rate
            lead_s = output_duration_s - (time.monotonic() - start_time)
            if lead_s > _MAX_LIVE_LEAD_S:
                monitor.wait_for_capacity(lead_s - _MAX_LIVE_LEAD_S)
    if pending_bytes:
        raise AudioError(
            f"the input ended in the middle of a frame ({len(pending_bytes)} of {bytes_per_frame} bytes): "
            f"check --format {sample_format} and --channels {channel_count}"
        )
