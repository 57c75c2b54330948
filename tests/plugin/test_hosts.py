"""The recipes of docs/guide/plugin.md, in real hosts, against `pipe`."""

import io
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.signal
import soundfile

from streamguard.audio.arrays import resample
from streamguard.engine.guard import Guard
from streamguard.streaming.pipe import run_pipe
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.signals import make_noise
from tests.support.sound_server import SAMPLE_RATE, SoundServer, is_installed

RECIPES = re.findall(r"```\w+\n(.*?)```", (REPOSITORY_ROOT / "docs/guide/plugin.md").read_text(), re.S)
LATENCY = 767
MAX_ERROR = 1e-3
QUANTUM = 4096  # Long, so that a busy machine seldom drops a cycle.
MAX_LEADING_QUANTUM_COUNT = 30


@pytest.fixture(scope="module")
def waveform(speech):
    """Speech at `SAMPLE_RATE`, without digital silence."""
    waveform = resample(speech, 16_000, SAMPLE_RATE)
    return 0.8 * waveform + make_noise(len(waveform))[:, 0] / 100


@pytest.fixture
def run_recipe(bundle_path, tmp_path):
    """Function that runs the recipe of a program in `tmp_path`, and returns the audio of protected.wav."""

    def run_program(program):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        (recipe,) = (recipe for recipe in RECIPES if recipe.startswith(program))
        subprocess.run(recipe, shell=True, check=True, cwd=tmp_path, env=os.environ | {"LV2_PATH": bundle_path.parent})
        return soundfile.read(tmp_path / "protected.wav", dtype="float32", always_2d=True)[0]

    return run_program


def compute_pipe_output(profile_path, audio):
    sink = io.BytesIO()
    run_pipe(Guard(profile_path), io.BytesIO(audio.tobytes()), sink, SAMPLE_RATE, audio.shape[1], "f32le")
    return np.frombuffer(sink.getvalue(), np.float32).reshape(audio.shape)


def test_ffmpeg_recipe_matches_pipe(run_recipe, profile_path, waveform, tmp_path):
    audio = waveform[: 3 * SAMPLE_RATE, None]
    soundfile.write(tmp_path / "talk.flac", audio, SAMPLE_RATE, "PCM_24")
    output = run_recipe("ffmpeg")
    np.testing.assert_allclose(output, compute_pipe_output(profile_path, audio), atol=MAX_ERROR)
    assert np.abs(output - audio).max() > 30 * MAX_ERROR


def test_lv2apply_recipe_matches_pipe(run_recipe, profile_path, waveform, tmp_path):
    audio = waveform[: 4 * SAMPLE_RATE].reshape(2, -1).T.copy()
    soundfile.write(tmp_path / "talk.wav", audio, SAMPLE_RATE, "FLOAT")
    expected = compute_pipe_output(profile_path, audio)
    np.testing.assert_allclose(run_recipe("lv2apply")[LATENCY:], expected[:-LATENCY], atol=MAX_ERROR)


@pytest.mark.skipif(not shutil.which("lv2info"), reason="lilv-utils is not installed")
def test_lilv_finds_both_plugins_with_latency_and_strength(bundle_path):
    options = {"env": os.environ | {"LV2_PATH": bundle_path.parent}, "text": True, "stderr": subprocess.STDOUT}
    uris = subprocess.check_output(["lv2ls"], **options).split()
    assert uris == ["urn:streamguard:mono", "urn:streamguard:stereo"]
    for channel_count, uri in enumerate(uris, 1):
        description = subprocess.check_output(["lv2info", uri], **options)
        assert re.search(r"Has latency: +yes", description)
        assert re.search(r"Strength\s+Minimum: +1.0+\s+Maximum: +1.40+\s+Default: +1.0", description)
        assert description.count("#AudioPort") == 2 * channel_count


def record_filter_chain(bundle_path, waveform):
    """Play `waveform` to the microphone of a new PipeWire server with the recipe, and return 1 s of its source."""
    server = SoundServer("pipewire")
    config_directory = server.directory / "pipewire" / "pipewire.conf.d"
    config_directory.mkdir(parents=True)
    (recipe,) = (recipe for recipe in RECIPES if "filter-chain" in recipe)
    (config_directory / "streamguard.conf").write_text(recipe.replace("MICROPHONE", "fake_mic"))
    quantum_settings = (f"default.clock.{key} = {QUANTUM}" for key in ("quantum", "min-quantum", "max-quantum"))
    (config_directory / "quantum.conf").write_text(f"context.properties = {{ {' '.join(quantum_settings)} }}")
    (server.directory / ".lv2").symlink_to(bundle_path.parent)
    server.env.pop("LV2_PATH", None)
    with server:
        server.play_audio(waveform)
        wait_until(lambda: "pacat" in server.run_pactl("list", "sink-inputs"))
        read_recording = server.start_recording("streamguard_plugin")
        wait_until(lambda: len(read_recording()) >= 2 * SAMPLE_RATE)
        return read_recording()[SAMPLE_RATE : 2 * SAMPLE_RATE]


def matches_pipe(recording, waveform, profile_path):
    """Return whether `recording` is a part of `pipe`'s output for `waveform` after some cycles of silence."""
    end = scipy.signal.correlate(waveform, recording).argmax() + 1
    if not len(recording) <= end <= len(waveform) or np.abs(recording).max() < 100 * MAX_ERROR:
        return False
    for quantum_count in range(MAX_LEADING_QUANTUM_COUNT):
        audio = np.pad(waveform[: end + LATENCY], (quantum_count * QUANTUM, 0))[:, None]
        expected = compute_pipe_output(profile_path, audio)[quantum_count * QUANTUM :, 0][end - len(recording) : end]
        if np.abs(recording - expected).max() <= MAX_ERROR:
            return True
    return False


@pytest.mark.sound_server
@pytest.mark.skipif(not is_installed("pipewire"), reason="PipeWire is not installed")
def test_pipewire_recipe_matches_pipe(bundle_path, profile_path, waveform):
    recordings = (record_filter_chain(bundle_path, waveform) for _ in range(5))  # A dropped cycle spoils a recording.
    assert any(matches_pipe(recording, waveform, profile_path) for recording in recordings)
