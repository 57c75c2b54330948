"""`run_pipe` and the `pipe` command."""

import io
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import streamguard
from streamguard.audio.reader import read_mono
from streamguard.engine.processor import render
from streamguard.errors import AudioError
from streamguard.streaming.pipe import run_pipe
from tests.support.cli import command_imports_torch
from tests.support.paths import REPOSITORY_ROOT, SAMPLE_PATH

PIPE_ARGS = ["pipe", "--rate", "16000"]
PIPE_COMMAND = [sys.executable, "-m", "streamguard", *PIPE_ARGS]


class ShortReadStream(io.BytesIO):
    """Returns reads that end in the middle of a frame."""

    def read1(self, size):
        return super().read1(min(size, 333))


def read_documented_pipeline(program):
    guide = (REPOSITORY_ROOT / "docs/guide/guard.md").read_text()
    (pipeline,) = re.findall(rf"```sh\n({program} .*?)```", guide, re.S)
    return pipeline


@pytest.mark.parametrize(("sample_format", "dtype", "scale"), [("s16le", "<i2", 32768), ("f32le", "<f4", 1)])
@pytest.mark.parametrize("sample_count", [0, 7, 70_001])
def test_output_has_input_length_and_alignment(profile_path, speech, sample_format, dtype, scale, sample_count):
    waveform = speech[:sample_count]
    samples = (np.stack([waveform, waveform / 2], axis=1) * scale).astype(dtype)
    sink = io.BytesIO()
    run_pipe(streamguard.Guard(profile_path), ShortReadStream(samples.tobytes()), sink, 16_000, 2, sample_format)
    expected = render(streamguard.Guard(profile_path), np.float32(samples / scale), 16_000)
    np.testing.assert_allclose(np.frombuffer(sink.getvalue(), dtype).reshape(-1, 2) / scale, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [(SAMPLE_PATH.read_bytes(), "not raw samples"), (bytes(7), "middle of a frame")],
    ids=["file-header", "incomplete-frame"],
)
def test_invalid_raw_input_raises_audio_error(profile_path, data, expected_message):
    with pytest.raises(AudioError, match=expected_message):
        run_pipe(streamguard.Guard(profile_path), io.BytesIO(data), io.BytesIO(), 16_000, 1, "s16le")


def test_missing_profile_produces_no_output():
    result = subprocess.run(PIPE_COMMAND, input=bytes(3200), capture_output=True)
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"streamguard enroll" in result.stderr


def test_pipe_flushes_each_block_and_does_not_import_torch(profile_path):
    assert not command_imports_torch(*PIPE_ARGS, "--profile", profile_path, input=bytes(3200))
    command = [*PIPE_COMMAND, "--profile", profile_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(bytes(2 * 355))
        process.stdin.flush()
        assert process.stdout.read(2 * 100) == bytes(200)  # Standard input is still open.
        assert process.communicate()[0] == bytes(2 * 255)


@pytest.mark.parametrize("program", ["ffmpeg", "sox"])
def test_documented_pipeline_protects_speech(
    program, profile_path, default_profile_path, tmp_path, ge2e_encoder, speech
):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    shutil.copy(profile_path, default_profile_path)
    shutil.copy(SAMPLE_PATH, tmp_path / "talk.flac")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-o", "pipefail", "-c", read_documented_pipeline(program)]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    protected = read_mono(tmp_path / "protected.flac")
    assert len(protected) == pytest.approx(len(speech), abs=2)
    assert ge2e_encoder.embed(protected) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold


def test_source_ahead_of_real_time_waits_until_everything_is_scored(profile_path, speech, ge2e_encoder):
    monitor = streamguard.Monitor(profile_path, sample_rate=16_000, latency_samples=0, max_backlog_s=3)
    source = io.BytesIO(speech[: 9 * 16_000].tobytes())
    # With this clock the source stays ahead of real time, however slow the machine is.
    with mock.patch("streamguard.streaming.pipe.time", monotonic=itertools.chain([1000], itertools.repeat(0)).__next__):
        run_pipe(streamguard.Guard(profile_path), source, io.BytesIO(), 16_000, 1, "f32le", monitor=monitor)
    report = monitor.finish()
    assert (report.fully_protected, report.scored_until_s) == (True, 9)
