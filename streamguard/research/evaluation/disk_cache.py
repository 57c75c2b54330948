"""A content-addressed disk cache, so that runs can resume and share the results of their control conditions."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.runtime.atomic_write import write_atomically
from streamguard.runtime.parallel import map_ordered


def compute_cache_key(label: str, *arrays: Floats) -> str:
    """Return the hexadecimal SHA-256 of `label` and of the lengths and contents of `arrays`."""
    digest = hashlib.sha256(f"{label} {list(map(len, arrays))}".encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class DiskCache:
    """Stores each result as one .npy file in `directory`."""

    directory: Path
    worker_count: int = 1

    def get_or_compute(self, label: str, compute: Callable[..., ArrayLike], *clips: Floats) -> np.ndarray:
        """Return `compute(*clips)` as an array. `label` must identify everything but `clips` that determines it."""
        path = self.directory / f"{compute_cache_key(label, *clips)}.npy"
        if path.exists():
            return np.asarray(np.load(path))
        # order="A" gives the memory layout that np.load gives, so later sums round alike on a hit and on a miss.
        result = np.array(compute(*clips), order="A")
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, result, allow_pickle=False)
        return result

    def map_cached(self, label: str, compute: Callable[..., ArrayLike], *iterables: Iterable[Floats]) -> np.ndarray:
        """Return the stacked results of `map(compute, *iterables)`, cached per call and computed in parallel."""
        argument_tuples = zip(*iterables, strict=False)
        results = map_ordered(
            lambda clips: self.get_or_compute(label, compute, *clips), argument_tuples, self.worker_count
        )
        return np.array(list(results))
