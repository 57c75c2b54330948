"""Splits a track into overlapping chunks that are processed independently, and joins the results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from streamguard_kernels.jit import Floats

_MAX_CHUNK_S = 30
# These limits on the sum over a chunk's channels bound the memory.
_MAX_TOTAL_SAMPLE_COUNT, _MAX_TOTAL_DURATION_S = 3_000_000, 60
_MIN_DURATION_LIMIT_S = 4  # The limit on the sample count never lowers the limit on the duration below this.
_CONTEXT_S = 1
_CROSSFADE_S = 0.02


@dataclass(frozen=True)
class Chunk:
    """A range of one track, with context on both sides."""

    index: int
    sample_rate: int
    start_sample: int  # the offset of `audio` in the track
    audio: Floats  # (samples, channels)
    valid_region: slice  # of `audio`; the rest is context, which overlaps the adjacent chunks
    file_fraction: float = 1  # the chunk's weight in the progress of its file
    track_id: str = ""  # equal for all chunks of one track, and different between tracks

    @property
    def valid_duration_s(self) -> float:
        return float(self.valid_region.stop - self.valid_region.start) / self.sample_rate

    def with_audio(self, audio: Floats) -> "Chunk":
        return replace(self, audio=audio)


def count_chunks(sample_count: int, sample_rate: int, channel_count: int) -> int:
    """Return the number of chunks that `split_into_chunks` yields for a track of this format."""
    memory_limit_s = max(_MAX_TOTAL_SAMPLE_COUNT / channel_count / sample_rate, _MIN_DURATION_LIMIT_S)
    max_duration_s = min(_MAX_CHUNK_S, _MAX_TOTAL_DURATION_S / channel_count, memory_limit_s)
    return -(-sample_count // round(max_duration_s * sample_rate))


def split_into_chunks(
    blocks: Iterable[Floats], sample_count: int, sample_rate: int, channel_count: int
) -> Iterator[Chunk]:
    """Yield chunks with valid regions of equal length. Only about one chunk is buffered at a time.

    Args:
        blocks: consecutive arrays (samples, channels) of any lengths.
        sample_count: the total length of `blocks`.
    """
    chunk_count = count_chunks(sample_count, sample_rate, channel_count)
    context_length = _CONTEXT_S * sample_rate
    buffered_blocks: list[Floats] = []
    index = buffer_start = buffer_end = 0
    for block in blocks:
        buffered_blocks.append(block)
        buffer_end += len(block)
        while index < chunk_count:
            valid_start = sample_count * index // chunk_count
            valid_end = sample_count * (index + 1) // chunk_count
            start, end = max(valid_start - context_length, 0), min(valid_end + context_length, sample_count)
            if buffer_end < end:
                break
            buffer = buffered_blocks[0] if len(buffered_blocks) == 1 else np.concatenate(buffered_blocks)
            buffer = buffer[start - buffer_start :]
            buffered_blocks, buffer_start = [buffer], start
            yield Chunk(index, sample_rate, start, buffer[: end - start], slice(valid_start - start, valid_end - start))
            index += 1


def join_chunks(chunks: Iterable[Chunk]) -> Iterator[Floats]:
    """Yield the valid region (samples, channels) of each chunk, crossfaded from the previous chunk's context."""
    overlap: Floats | None = None
    for chunk in chunks:
        block = chunk.audio[chunk.valid_region].copy()
        if overlap is not None:
            fade_out = np.linspace(1, 0, len(overlap), dtype=np.float32)[:, None]
            block[: len(overlap)] += fade_out * (overlap - block[: len(overlap)])
        crossfade_length = round(_CROSSFADE_S * chunk.sample_rate)
        overlap = chunk.audio[chunk.valid_region.stop :][:crossfade_length]
        yield block
