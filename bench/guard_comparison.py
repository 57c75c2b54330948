"""Time `Guard.process` beside that of another installed release, in alternating processes. Use an idle machine."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.common import print_table
from streamguard.streaming.latency import read_benchmark_speech

SAMPLE_RATE, BLOCK_SIZE = 48_000, 480
# It uses only what every release has, and prints the mean time for a block.
TIMING_PROGRAM = f"""
import sys, time, numpy, streamguard
guard, blocks = streamguard.Guard(sys.argv[1]), numpy.load(sys.argv[2])
guard.prepare({SAMPLE_RATE}, {BLOCK_SIZE})
start_time = time.perf_counter()
for block in blocks:
    guard.process(block)
print((time.perf_counter() - start_time) / len(blocks))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=shlex.split, help="the other release's interpreter, such as old/bin/python")
    parser.add_argument("profile", type=Path, help="a profile that both releases can read")
    parser.add_argument("--blocks", type=int, default=6000, help="number of blocks in each run")
    parser.add_argument("--runs", type=int, default=5, help="number of runs of each release")
    arguments = parser.parse_args()
    commands = {"baseline": arguments.baseline, "this release": [sys.executable]}
    with tempfile.TemporaryDirectory() as directory:
        blocks_path = Path(directory, "blocks.npy")
        np.save(blocks_path, np.resize(read_benchmark_speech(SAMPLE_RATE), (arguments.blocks, BLOCK_SIZE)))
        options = ["-P", "-c", TIMING_PROGRAM, arguments.profile, blocks_path]  # -P ignores the current directory.
        times_s = [
            [float(subprocess.check_output([*command, *options])) for command in commands.values()]
            for _ in range(arguments.runs)
        ]
    medians_s = np.median(times_s, axis=0)
    rows = (
        [name, f"{time_s * 1e6:.0f} µs", f"{time_s * SAMPLE_RATE / BLOCK_SIZE:.4f}", f"{time_s / medians_s[0]:.0%}"]
        for name, time_s in zip(commands, medians_s, strict=True)
    )
    print_table(["Release", "Block", "RTF", "Of the baseline"], rows)


if __name__ == "__main__":
    main()
