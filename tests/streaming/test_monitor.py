import subprocess
import sys

import numpy as np
import pytest

import streamguard
from streamguard.audio.arrays import resample
from streamguard.config.profile import load_profile
from streamguard.engine.processor import render
from streamguard.scoring.speakers import find_enrolled_speakers
from streamguard.streaming.live.monitor_process import RingReader
from streamguard.streaming.live.shared_state import SharedState
from streamguard.streaming.monitor import StreamMonitor
from streamguard.streaming.summary import StreamSummary
from tests.support.interference import SAMPLE_RATE, make_tones, set_level
from tests.support.paths import STORED_PROFILE_PATH


@pytest.fixture
def stream_summarizer(ge2e_encoder):
    def summarize_stream(input_audio, output_audio):
        monitor = StreamMonitor(
            [ge2e_encoder], *find_enrolled_speakers(load_profile(STORED_PROFILE_PATH), [ge2e_encoder])
        )
        monitor.start_stream(SAMPLE_RATE, 1)
        summary = StreamSummary()
        for start in range(0, len(input_audio), SAMPLE_RATE // 2):
            blocks = (audio[start : start + SAMPLE_RATE // 2, None] for audio in (input_audio, output_audio))
            summary.add_reading(monitor.score_audio(*blocks), start / SAMPLE_RATE)
        return summary

    return summarize_stream


def apply_guard(waveform):
    return render(streamguard.Guard(STORED_PROFILE_PATH), waveform[:, None], SAMPLE_RATE)[:, 0]


def run_pipe_command(audio, *options):
    command = [
        sys.executable,
        "-m",
        "streamguard",
        "pipe",
        "--format",
        "f32le",
        "--profile",
        STORED_PROFILE_PATH,
        *options,
    ]
    result = subprocess.run(command, input=audio.tobytes(), capture_output=True)
    assert len(result.stdout) == audio.nbytes
    return result.returncode, result.stderr.decode()


@pytest.mark.parametrize("level_db", [-12, -26, -50, -61, -71])
def test_format_1_guard_protects_at_any_level(ge2e_encoder, speech, stream_summarizer, level_db):
    audio = np.clip(set_level(speech[: 6 * SAMPLE_RATE], level_db), -1, 1)
    output = apply_guard(audio)
    assert ge2e_encoder.embed(set_level(output, -26)) @ ge2e_encoder.embed(speech) < 0.7
    assert stream_summarizer(audio, output).status == "protected"


def test_other_speaker_is_reported_and_scored_against_own_input(other_speech, stream_summarizer):
    summary = stream_summarizer(other_speech[: 6 * SAMPLE_RATE], other_speech[: 6 * SAMPLE_RATE])
    assert summary.other_speaker_at and summary.verdicts == {"ge2e": "recognized"}
    assert "is not the enrolled one" in summary.format_lines()[1]


def test_unprotected_speech_under_hum_is_recognized(speech, stream_summarizer):
    audio = set_level(speech[: 6 * SAMPLE_RATE], -34) + set_level(make_tones(6 * SAMPLE_RATE, [50]), -16)
    summary = stream_summarizer(audio, audio)
    assert (summary.verdicts, summary.other_speaker_at) == ({"ge2e": "recognized"}, [])


def test_brief_input_that_never_matches_profile_is_inconclusive(speech, other_speech, stream_summarizer):
    summary = stream_summarizer(other_speech[: 3 * SAMPLE_RATE], speech[: 3 * SAMPLE_RATE])
    assert (summary.verdicts, summary.other_speaker_at, summary.status) == ({"ge2e": "protected"}, [], "inconclusive")


def test_one_word_is_inconclusive_and_silence_has_no_voice(speech, stream_summarizer):
    audio = np.pad(speech[SAMPLE_RATE : 3 * SAMPLE_RATE // 2], SAMPLE_RATE)
    assert stream_summarizer(audio, apply_guard(audio)).status == "inconclusive"
    assert stream_summarizer(audio * 0, audio * 0).status == "no_voice"


def test_ring_reader_aligns_input_with_delayed_output(speech):
    class RecordingMonitor:
        def start_stream(self, *_):
            self.pairs = []

        def score_audio(self, *pair):
            self.pairs.append(np.hstack(pair))

    shared_state, monitor = SharedState(), RecordingMonitor()
    control, delay = shared_state.control, 5 * SAMPLE_RATE  # longer than the ring buffers
    control.sample_rate, control.delay_samples, control.stream_index = SAMPLE_RATE, delay, 1
    reader, rings = RingReader(monitor, shared_state), shared_state.get_ring_buffers()
    for start in range(0, 8 * SAMPLE_RATE, SAMPLE_RATE):
        for ring, audio in zip(rings, (speech, np.pad(speech, (delay, 0))), strict=True):
            ring.write_samples(audio[start : start + SAMPLE_RATE])
        reader.score_new_audio()
    np.testing.assert_array_equal(*np.concatenate(monitor.pairs).T)


@pytest.mark.parametrize(
    ("options", "expected_exit_code"),
    [
        (["--rate", "48000"], 0),
        (["--rate", "44100"], 3),
        (["--rate", "16000"], 3),
        (["--rate", "48000", "--channels", "2"], 3),
    ],
)
def test_pipe_reports_wrong_format(speech, options, expected_exit_code):
    exit_code, stderr = run_pipe_command(resample(speech[: 8 * SAMPLE_RATE], SAMPLE_RATE, 48_000), *options)
    assert exit_code == expected_exit_code, stderr
    assert ("Check that --rate" if exit_code else "Not recognised by ge2e") in stderr


def test_pipe_without_installed_models_is_inconclusive_and_downloads_nothing(speech, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMGUARD_MODELS", str(tmp_path / "models"))
    exit_code, stderr = run_pipe_command(speech[: 3 * SAMPLE_RATE], "--rate", "16000")
    assert (exit_code, "models fetch" in stderr, (tmp_path / "models").exists()) == (3, True, False)
