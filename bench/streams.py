"""Measure how many 48 kHz streams of 20 ms int16 blocks one core protects in real time. Use an idle machine.

Each stream has its own `Guard`. All blocks arrive at once, every 20 ms, and a block misses its deadline unless it is
finished before the next ones arrive.
"""

import argparse
import os
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from bench.common import print_table
from streamguard import Guard
from streamguard.streaming.latency import read_benchmark_speech

SAMPLE_RATE, BLOCK_SIZE = 48_000, 960
BLOCK_S = BLOCK_SIZE / SAMPLE_RATE


@contextmanager
def pin_to_one_core():
    if not hasattr(os, "sched_setaffinity"):  # The script has one thread, so it still uses one core at a time.
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_streams(guards, blocks, cycle_count):
    """Return the times (cycles, streams), in seconds, from each block's arrival to its output."""
    delays_s = np.zeros((cycle_count, len(guards)))
    start_time = time.perf_counter()
    for cycle_index in range(cycle_count):
        arrival_time = start_time + cycle_index * BLOCK_S
        time.sleep(max(arrival_time - time.perf_counter(), 0))
        for stream_index, guard in enumerate(guards):
            guard.process(blocks[(cycle_index + 7 * stream_index) % len(blocks)])  # Streams differ in their speech.
            delays_s[cycle_index, stream_index] = time.perf_counter() - arrival_time
    return delays_s


def generate_rows(profile_paths, preset, stream_counts, duration_s):
    speech = read_benchmark_speech(SAMPLE_RATE)
    blocks = np.int16(speech[: len(speech) - len(speech) % BLOCK_SIZE].clip(-1, 1) * 32767).reshape(-1, BLOCK_SIZE)
    guards = []
    for stream_count in sorted(stream_counts):
        while len(guards) < stream_count:
            guards.append(Guard(profile_paths[len(guards) % len(profile_paths)], preset=preset))
            guards[-1].prepare(SAMPLE_RATE, BLOCK_SIZE)
        delays_s = run_streams(guards, blocks, max(round(duration_s / BLOCK_S), 1))
        cycle_times = [f"{time_s * 1000:.1f} ms" for time_s in np.quantile(delays_s[:, -1], [0.5, 0.999, 1])]
        memory = f"{psutil.Process().memory_info().rss / 1e6:.0f} MB"
        yield [stream_count, delays_s.size, int((delays_s > BLOCK_S).sum()), *cycle_times, memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", nargs="+", type=Path, metavar="PROFILE", help="the streams use these in turn")
    parser.add_argument("--preset", default="live", help="a guard preset")
    parser.add_argument("--streams", nargs="+", type=int, default=[50, 75, 100, 125], help="stream counts to try")
    parser.add_argument("--seconds", type=float, default=20, help="duration for each stream count")
    arguments = parser.parse_args()
    headings = ["Streams", "Blocks", "Missed deadlines", "Cycle: median", "99.9%", "Maximum", "Memory"]
    with pin_to_one_core():
        print_table(headings, generate_rows(arguments.profiles, arguments.preset, arguments.streams, arguments.seconds))


if __name__ == "__main__":
    main()
