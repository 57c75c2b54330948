"""Copies one side of a stream into excerpts of equal length."""

from collections import deque

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import convert_to_float32


class ExcerptSplitter:
    """`excerpts` receives float32 arrays (excerpt_length, channels). The first `skipped_count` samples are omitted."""

    def __init__(self, excerpt_length: int, channel_count: int, skipped_count: int = 0) -> None:
        self.excerpts = deque[Floats]()
        self.sample_count = -skipped_count  # of the samples that were not omitted
        self._shape = excerpt_length, channel_count
        self._buffer = self._allocate_buffer()

    def add_block(self, block: np.ndarray) -> None:
        """Copy `block` (samples, channels) of floats, int16 or int32."""
        skipped_count = min(max(-self.sample_count, 0), len(block))
        self.sample_count += skipped_count
        block = block[skipped_count:]
        while len(block):
            start = self.sample_count % len(self._buffer)
            count = min(len(block), len(self._buffer) - start)
            self._buffer[start : start + count] = convert_to_float32(block[:count])
            self.sample_count += count
            block = block[count:]
            if start + count == len(self._buffer):
                self.excerpts.append(self._buffer)
                self._buffer = self._allocate_buffer()

    def flush(self) -> None:
        """Append the incomplete excerpt, if any. No block may follow."""
        if count := max(self.sample_count, 0) % len(self._buffer):
            self.excerpts.append(self._buffer[:count])

    def _allocate_buffer(self) -> Floats:
        return np.empty(self._shape, np.float32, order="F")  # Reducing each channel is many times faster in this order.
