"""A lock-free ring buffer of mono samples, for one writer and any number of readers."""

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats


class RingBuffer:
    """Positions are absolute sample indices. A reader must lag the writer by less than the capacity.

    Args:
        samples: The storage, (capacity,).
        write_counter: The number of samples written so far, (1,). Both arrays may be in shared memory.
    """

    def __init__(self, samples: Floats, write_counter: NDArray[np.int64]) -> None:
        self.samples = samples
        self._write_counter = write_counter

    @classmethod
    def from_capacity(cls, capacity: int) -> "RingBuffer":
        """Allocate an empty buffer of `capacity` samples in private memory."""
        return cls(np.zeros(capacity, np.float32), np.zeros(1, np.int64))

    @property
    def write_position(self) -> int:
        """The total number of samples written."""
        return int(self._write_counter[0])

    def write_samples(self, block: Floats) -> None:
        """Append `block`, (samples,), which must not be longer than the capacity."""
        start = self.write_position % len(self.samples)
        count_before_wrap = min(len(block), len(self.samples) - start)
        self.samples[start : start + count_before_wrap] = block[:count_before_wrap]
        self.samples[: len(block) - count_before_wrap] = block[count_before_wrap:]
        self._write_counter[0] += len(block)

    def read_samples(self, start: int, stop: int) -> Floats:
        """Return a copy of the samples at the positions from `start` up to, but excluding, `stop`."""
        return self.samples.take(np.arange(start, stop), mode="wrap")
