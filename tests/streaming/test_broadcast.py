"""`BroadcastProcessor`, which runs the optimizer on a stream."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from streamguard.config.preset import load_preset
from streamguard.engine.processor import compensate_latency
from streamguard.errors import StreamGuardError
from streamguard.streaming.broadcast import BroadcastProcessor

# Any computer meets this deadline.
LONG_DEADLINE_PRESET_YAML = "extends: broadcast\noptimiser: {steps: 8}\nstreaming: {chunk_s: 5, work_s: 5}\n"


def run_pipe_command(tmp_path, preset_yaml, waveform):
    preset_path = tmp_path / "preset.yaml"
    preset_path.write_text(preset_yaml)
    options = ["--rate", "16000", "--format", "f32le", "--preset", preset_path, "--encoder", "ge2e"]
    result = subprocess.run(
        [sys.executable, "-m", "streamguard", "pipe", *options], input=waveform.tobytes(), capture_output=True
    )
    return result.returncode, np.frombuffer(result.stdout, np.float32), result.stderr.decode()


def test_builtin_preset_latency_is_under_four_seconds():
    config = load_preset("broadcast").streaming
    assert config.chunk_s + config.deadline_s <= 3.75


def test_pipe_outputs_aligned_protected_speech_and_prints_latency(tmp_path, speech, ge2e_encoder):
    exit_code, output, stderr = run_pipe_command(tmp_path, LONG_DEADLINE_PRESET_YAML, speech)
    assert (exit_code, len(output), "10050 ms" in stderr) == (0, len(speech), True)
    assert np.corrcoef(output, speech)[0, 1] > 0.9
    assert ge2e_encoder.embed(output) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold


def test_pipe_fails_if_benchmark_chunk_misses_deadline(tmp_path, speech):
    exit_code, output, stderr = run_pipe_command(tmp_path, "extends: broadcast\nstreaming: {work_s: 0.1}\n", speech)
    assert (exit_code, len(output), "cannot keep up" in stderr) == (1, 0, True)


def test_late_chunk_is_silent_and_killed_worker_raises(tmp_path, speech):
    preset_path = tmp_path / "long-deadline.yaml"
    preset_path.write_text(LONG_DEADLINE_PRESET_YAML)
    with closing(BroadcastProcessor(load_preset(preset_path), ("ge2e",), "cpu", blocking=False)) as processor:
        processor.prepare(16_000, 4001)
        worker = psutil.Process(processor._worker.pid)
        worker.suspend()
        output = np.concatenate(list(compensate_latency(processor, [speech[:, None]])))
        assert (len(output), output.any()) == (len(speech), False)
        assert processor.is_late and processor.late_chunk_count > 0
        worker.kill()
        processor._blocking = True
        processor.reset()
        with pytest.raises(StreamGuardError, match="optimiser has stopped"):
            list(compensate_latency(processor, [speech[:, None]]))
