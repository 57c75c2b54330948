"""Runs the programs in examples/."""

import asyncio
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.arrays import resample
from tests.support.paths import REPOSITORY_ROOT
from tests.support.pipecat import install_pipecat

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
pytestmark = pytest.mark.usefixtures("ge2e_encoder")


def apply_guard(profile_path, samples, sample_rate, *, flush):
    guard = streamguard.Guard(profile_path)
    guard.prepare(sample_rate, 2 * len(samples))
    return guard.process(np.pad(samples, (0, guard.latency_samples if flush else 0)))


def test_pipecat_pipeline_protects_frames(profile_path, speech_wav_path, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(install_pipecat()), *sys.path])}
    command = [sys.executable, EXAMPLES_DIRECTORY / "pipecat_guard.py", profile_path, speech_wav_path, "output.wav"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, "Not recognised by ge2e" in result.stdout) == (0, True), result.stderr
    expected = apply_guard(profile_path, soundfile.read(speech_wav_path, dtype="int16")[0], 16_000, flush=False)
    np.testing.assert_allclose(soundfile.read(tmp_path / "output.wav", dtype="int16")[0], expected, atol=2)


def test_asyncio_server_protects_concurrent_clients(profile_path, speech, capsys):
    run_server = runpy.run_path(str(EXAMPLES_DIRECTORY / "asyncio_server.py"))["run_server"]
    samples, stream_count = (resample(speech[:47_001], 16_000, 48_000) * 32_767).astype(np.int16), 8
    replies = asyncio.run(run_server(profile_path.read_bytes(), 0, samples.tobytes(), stream_count))
    expected = apply_guard(profile_path, samples, 48_000, flush=True)
    np.testing.assert_allclose([np.frombuffer(reply, np.int16) for reply in replies], [expected] * stream_count, atol=2)
    _, *reports = map(json.loads, capsys.readouterr().out.splitlines())
    assert [report["fully_protected"] for report in reports] == [True] * stream_count
