"""Directory jobs, multi-chunk files, interrupted runs and the cluster."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

from streamguard.audio.reader import read_mono
from streamguard.audio.writer import OutputFormat
from streamguard.protection.files import FileOptions, protect_files
from streamguard.protection.renderers import optimizer as optimizer_renderer
from streamguard.protection.renderers.factory import create_renderer
from streamguard.protection.workspace import STATE_DIRECTORY_NAME
from streamguard.runtime import parallel
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import run_ffmpeg
from tests.support.polling import wait_until

PROTECT_COMMAND = [sys.executable, "-m", "streamguard", "protect"]


def find_files(directory, suffix=""):
    """Unlike `rglob`, `os.walk` tolerates the directories that a running job removes."""
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names if name.endswith(suffix)]


def list_output_files(directory):
    paths = [path for path in find_files(directory) if path.is_file() and STATE_DIRECTORY_NAME not in str(path)]
    return {str(path.relative_to(directory)) for path in paths}


@pytest.fixture
def input_directory(tmp_path, speech_wav_path):
    for name in ("a.wav", "deep/é b.wav", "deep/c.wav"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(speech_wav_path, tmp_path / "in" / name)
    return tmp_path / "in"


@pytest.fixture
def batch_sizes(monkeypatch):
    """The chunk count of each batch that the optimizer receives."""
    sizes, optimize_chunks = [], optimizer_renderer.optimize_chunks

    def record_batch(optimizer, *args):
        sizes.append(len(optimizer.states))
        optimize_chunks(optimizer, *args)

    monkeypatch.setattr(optimizer_renderer, "optimize_chunks", record_batch)
    return sizes


@pytest.fixture
def long_wav_path(tmp_path, speech):
    soundfile.write(tmp_path / "long.wav", np.resize(speech, 110 * 16_000), 16_000)
    return tmp_path / "long.wav"


def test_directory_is_mirrored_in_one_batch_despite_invalid_files(
    run_cli, input_directory, tmp_path, one_step_preset_args, batch_sizes
):
    (input_directory / "b.wav").write_bytes((input_directory / "a.wav").read_bytes()[:9000])
    (input_directory / "deep" / "dangling.mp3").symlink_to("nowhere")
    (input_directory / "._a.wav").write_bytes(b"a Mac's resource fork")
    exit_code, stdout, stderr = run_cli(
        "protect", input_directory, "-o", tmp_path / "out", "--json", *one_step_preset_args
    )
    assert (exit_code, batch_sizes) == (1, [3])
    assert list_output_files(tmp_path / "out") == {"a.wav", "deep/é b.wav", "deep/c.wav"}
    assert ["error" in record for record in parse_json_lines(stdout)] == [False, True, False, True, False]
    assert "truncated" in stderr and "2 failed" in stderr


def test_input_modified_during_run_does_not_stop_other_files(
    run_cli, input_directory, tmp_path, one_step_preset_args, monkeypatch
):
    analyze_chunks = optimizer_renderer.OptimizerRenderer.analyze_chunks

    def truncate_and_analyze(*arguments):
        os.truncate(input_directory / "a.wav", 9000)
        return analyze_chunks(*arguments)

    monkeypatch.setattr(optimizer_renderer.OptimizerRenderer, "analyze_chunks", truncate_and_analyze)
    exit_code, _, stderr = run_cli("protect", input_directory, "-o", tmp_path / "out", *one_step_preset_args)
    assert (exit_code, list_output_files(tmp_path / "out")) == (1, {"deep/é b.wav", "deep/c.wav"})
    assert "changed while it was being read" in stderr


def test_second_run_skips_only_completed_files(run_cli, input_directory, tmp_path, profile_args, one_step_preset_args):
    def run_protect(*options):
        exit_code, stdout, stderr = run_cli("protect", input_directory, "-o", tmp_path / "out", "--json", *options)
        return exit_code, [record.get("skipped") for record in parse_json_lines(stdout)], stderr

    assert run_protect(*profile_args)[:2] == (0, [False] * 3)
    assert run_protect(*profile_args)[:2] == (0, [True] * 3)
    shutil.copy(input_directory / "a.wav", tmp_path / "out" / "a.wav")
    (tmp_path / "out" / "deep" / "c.wav").unlink()
    assert run_protect(*profile_args)[:2] == (2, [None, False, True])
    os.utime(input_directory / "deep" / "c.wav", (1, 1))
    assert run_protect(*profile_args, "--overwrite")[:2] == (0, [False, False, True])

    assert "made with other settings" in run_protect(*one_step_preset_args)[2]
    assert run_protect(*one_step_preset_args, "--overwrite")[:2] == (3, [False] * 3)
    assert "not fully protected: add --overwrite" in run_protect(*one_step_preset_args)[2]
    assert run_protect(*one_step_preset_args, "--overwrite")[:2] == (3, [False] * 3)
    assert not any(b"wav" in path.read_bytes() for path in (tmp_path / "out").rglob("*.json"))


def test_outputs_in_input_directory_are_not_treated_as_inputs(run_cli, input_directory, profile_args):
    for _ in range(2):
        assert run_cli("protect", input_directory, *profile_args)[0] == 0
    assert len(list_output_files(input_directory)) == 6


def test_directory_run_decides_by_content_and_names_every_other_file(run_cli, speech_wav_path, tmp_path, profile_args):
    directory = tmp_path / "in"
    (directory / ".cache").mkdir(parents=True)
    run_ffmpeg("-i", speech_wav_path, directory / "a.mp2", directory / "a.wv", "-f", "mpegts", directory / "a.dat")
    shutil.copy(speech_wav_path, directory / ".hidden.wav")
    (directory / "cut.bin").write_bytes(speech_wav_path.read_bytes()[:9000])
    (directory / "notes.ts").write_text("const speech = 1;")
    (directory / "link").symlink_to(tmp_path)
    exit_code, stdout, stderr = run_cli("protect", directory, "-o", tmp_path / "out", "--json", *profile_args)
    assert (exit_code, len(parse_json_lines(stdout))) == (1, 4)
    assert list_output_files(tmp_path / "out") == {"a.dat.flac", "a.mp2.flac", "a.wv.flac"}
    assert all(f"{name}: left out" in stderr for name in (".cache", ".hidden.wav", "link", "notes.ts"))
    assert "cut.bin cannot be read: the file is truncated" in stderr and "4 left out" in stderr


@pytest.mark.parametrize(("overwrite", "second_run_fails"), [(False, False), (True, False), (False, True)])
def test_concurrent_runs_never_replace_or_break_each_others_output(
    speech_wav_path, tmp_path, profile_path, monkeypatch, overwrite, second_run_fails
):
    output_path, write_file, second_results = tmp_path / "out" / "a.wav", OutputFormat.write_file, []
    renderer = create_renderer(profile=profile_path)

    def run_protect():
        (result,) = protect_files({speech_wav_path: output_path}, lambda: renderer, FileOptions(overwrite))
        return result.error, output_path.exists() and output_path.stat().st_ino

    def write_and_run_again(*arguments):
        write_file(*arguments)
        monkeypatch.setattr(OutputFormat, "write_file", Mock(side_effect=OSError) if second_run_fails else write_file)
        second_results.append(run_protect())
        monkeypatch.setattr(OutputFormat, "write_file", write_file)

    if overwrite:
        output_path.parent.mkdir()
        output_path.write_bytes(b"existing")
    monkeypatch.setattr(OutputFormat, "write_file", write_and_run_again)
    first_error, inode = run_protect()
    ((second_error, second_inode),) = second_results
    if second_run_fails:
        assert first_error is None and "cannot write" in str(second_error)
    else:
        assert (second_error, inode) == (None, second_inode) and "another run" in str(first_error)
    assert list(output_path.parent.iterdir()) == [output_path] and soundfile.info(output_path).frames == 48_000


def test_colliding_output_paths_are_rejected(run_cli, speech_wav_path, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.copy(speech_wav_path, tmp_path / "other" / "TALK.wav")
    exit_code, _, stderr = run_cli("protect", speech_wav_path, tmp_path / "other" / "TALK.wav", "-o", tmp_path / "out")
    assert (exit_code, "would both be written" in stderr) == (2, True)


def test_replacement_requires_overwrite_and_never_applies_to_inputs(
    run_cli, speech_wav_path, input_directory, tmp_path, profile_args
):
    input_bytes, existing_path = speech_wav_path.read_bytes(), tmp_path / "other.wav"
    existing_path.write_bytes(b"existing")
    (tmp_path / "soft.wav").symlink_to(speech_wav_path)
    (tmp_path / "hard.wav").hardlink_to(speech_wav_path)
    (tmp_path / "alias").symlink_to(input_directory)
    assert run_cli("protect", speech_wav_path, "-o", existing_path, *profile_args)[0] == 2
    for input_path, output_name in [
        (speech_wav_path, "soft.wav"),
        (speech_wav_path, "hard.wav"),
        (tmp_path / "soft.wav", speech_wav_path),
        (input_directory, "alias"),
    ]:
        _, _, stderr = run_cli("protect", input_path, "-o", tmp_path / output_name, "--overwrite", *profile_args)
        assert "never replaced" in stderr
    assert run_cli("check", existing_path, "--voice", speech_wav_path, "--html", speech_wav_path, "--overwrite")[0] == 2
    assert (speech_wav_path.read_bytes(), existing_path.read_bytes()) == (input_bytes, b"existing")
    run_cli("protect", speech_wav_path, "-o", existing_path, "--overwrite", *profile_args)
    assert soundfile.info(existing_path).frames == 48_000
    assert not list(tmp_path.glob(".*"))


def test_cpu_limit_bounds_concurrent_tasks(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(parallel, "_cpu_limit", None)
    parallel.set_cpu_limit(3)
    barrier, running = threading.Barrier(3, timeout=30), []

    def count_running_tasks(_):
        running.append(None)
        barrier.wait()
        running_count = len(running)
        barrier.wait()
        running.pop()
        return running_count

    assert set(parallel.map_ordered(parallel.limit_concurrency(count_running_tasks), range(12), 6)) == {3}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_long_file_saves_no_audio_and_resumes(
    run_cli, long_wav_path, tmp_path, one_step_preset_args, batch_sizes, signal_number
):
    output_directory = tmp_path / "out"
    arguments = [long_wav_path, "-o", output_directory / "long.wav", "--jobs", "1", *one_step_preset_args]
    with subprocess.Popen([*PROTECT_COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        wait_until(lambda: find_files(output_directory, ".npz"), 120)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()
    result_paths = find_files(output_directory, ".npz")
    assert not list_output_files(output_directory)
    for path in result_paths:
        with np.load(path) as arrays:
            assert {name: array.shape[1:] for name, array in arrays.items()} == {"gains_db": (40,)}
    assert result_paths[0].parent.stat().st_mode & 0o077 == 0

    summary = run_cli("protect", *arguments)[1]
    assert len(batch_sizes) == 4 - len(result_paths)
    assert [path.name for path in output_directory.iterdir()] == ["long.wav"]
    assert "worst 3 s" in summary and "whole" in summary
    perturbation = (read_mono(output_directory / "long.wav") - read_mono(long_wav_path)).reshape(22, -1)
    assert perturbation.any(axis=1).all()


def test_full_disk_preserves_previous_outputs_and_leaves_no_temporary_files(
    speech_wav_path, tmp_path, profile_args, run_cli
):
    suffixes, output_directory = (".wav", ".flac", ".mp3", ".ogg", ".m4a"), tmp_path / "out"
    input_paths = [shutil.copy(speech_wav_path, tmp_path / f"a{suffix}") for suffix in suffixes]
    arguments = [*input_paths, "-o", output_directory, *profile_args]
    run_cli("protect", *arguments)
    shutil.rmtree(output_directory / STATE_DIRECTORY_NAME)
    previous_outputs = {path: path.read_bytes() for path in output_directory.iterdir()}
    max_size = min(map(len, previous_outputs.values())) // 2
    result = subprocess.run(
        [*PROTECT_COMMAND, *arguments, "--overwrite"],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, max_size)),
    )
    *error_lines, totals = result.stderr.splitlines()
    assert (result.returncode, totals) == (1, b"5 failed"), result.stderr
    assert [b"cannot write" in line for line in error_lines] == [True] * len(suffixes)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == previous_outputs


def test_cluster_completes_job_after_worker_is_killed(tmp_path, speech_wav_path, profile_args, ge2e_encoder):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "in").mkdir()
    for index in range(24):
        shutil.copy(speech_wav_path, tmp_path / "in" / f"{index}.wav")
    (tmp_path / "in" / "bad.wav").write_text("no")
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "memory_limit": 0}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        scheduler_args = ("--scheduler", cluster.scheduler_address)
        command = [*PROTECT_COMMAND, "in", "-o", "out", "--json", *scheduler_args, *profile_args]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
            wait_until(lambda: list_output_files(tmp_path / "out"), 120)
            busy_address = next(
                worker.address for worker in list(cluster.scheduler.workers.values()) if worker.processing
            )
            busy_pid = next(nanny.pid for nanny in cluster.workers.values() if nanny.worker_address == busy_address)
            os.kill(busy_pid, signal.SIGKILL)
            records = parse_json_lines(process.communicate(timeout=180)[0])
        assert busy_address not in cluster.scheduler.workers
    protected_count = sum(record.get("fully_protected", 0) for record in records)
    assert (process.returncode, len(records), protected_count) == (1, 25, 24)
    assert list_output_files(tmp_path / "out") == {f"{index}.wav" for index in range(24)}
    assert not list((tmp_path / "out").rglob("*.part"))
    similarity = ge2e_encoder.embed(read_mono(tmp_path / "out" / "23.wav")) @ ge2e_encoder.embed(
        read_mono(speech_wav_path)
    )
    assert similarity < ge2e_encoder.calibration.threshold
