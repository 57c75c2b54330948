"""Smoke runs of the guard's speed benchmarks."""

import shlex

from tests.support.markdown import parse_tables


def test_streams_counts_blocks_for_each_stream_count(run_script, profile_path):
    (rows,) = parse_tables(run_script("bench.streams", profile_path, "--streams", 1, 3, "--seconds", 0.1))
    assert [(row["Streams"], row["Blocks"]) for row in rows] == [("1", "5"), ("3", "15")]


def test_guard_comparison_times_both_releases(run_script, profile_path):
    baseline = shlex.join(["sh", "-c", "echo 0.001"])
    (rows,) = parse_tables(run_script("bench.guard_comparison", baseline, profile_path, "--blocks", 5, "--runs", 1))
    assert [(row["Release"], float(row["RTF"]) > 0) for row in rows] == [("baseline", True), ("this release", True)]
    assert rows[0]["Block"] == "1000 µs"
