"""Thread pools and allocator tuning for work that releases the GIL: torch, ONNX Runtime and the kernels."""

import ctypes
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # mallopt parameters, from glibc's malloc.h

_cpu_limit: int | None = None


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity and `set_cpu_limit`."""
    available_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(available_count, _cpu_limit or available_count)


def set_cpu_limit(count: int | None) -> None:
    """Limit `get_cpu_count` to `count` for the whole process. None removes the limit."""
    global _cpu_limit
    _cpu_limit = count
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy is already called from several worker threads.


@cache
def _get_semaphore(cpu_count: int) -> threading.Semaphore:
    return threading.Semaphore(cpu_count)


def limit_concurrency(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Wrap `function` so that at most `get_cpu_count()` wrapped calls run at once, across all thread pools.

    A wrapped function must not call another, which could deadlock.
    """

    def call_with_semaphore(item: Item) -> Result:
        with _get_semaphore(get_cpu_count()):
            return function(item)

    return call_with_semaphore


@contextmanager
def borrow_idle_cpus(max_count: int) -> Iterator[int]:
    """Reserve up to `max_count` of the CPUs that no `limit_concurrency` call is using, and yield their number."""
    semaphore, count = _get_semaphore(get_cpu_count()), 0
    while count < max_count and semaphore.acquire(blocking=False):
        count += 1
    try:
        yield count
    finally:
        if count:
            semaphore.release(count)


def retain_freed_memory() -> None:
    """Stop glibc from returning each freed tensor to the kernel. The page faults cost a tenth of the run time."""
    if platform.libc_ver()[0] != "glibc":
        return
    # Older glibc releases reject the second mmap threshold and keep the first.
    settings = [(_M_TRIM_THRESHOLD, 1024), (_M_TOP_PAD, 64), (_M_MMAP_THRESHOLD, 32), (_M_MMAP_THRESHOLD, 1024)]
    for parameter, megabytes in settings:
        ctypes.CDLL(None).mallopt(parameter, megabytes << 20)


def release_freed_memory() -> None:
    """Return free heap pages to the kernel. Call it between batches, or fragmentation accumulates over a long file."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def map_ordered(function: Callable[[Item], Result], items: Iterable[Item], worker_count: int) -> Iterator[Result]:
    """Like `map`, on `worker_count` threads. About two items per worker are prefetched, which bounds memory use."""
    if worker_count <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count)
    try:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            while futures and (len(futures) > 2 * worker_count or futures[0].done()):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
