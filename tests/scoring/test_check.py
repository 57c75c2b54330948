import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.reader import AudioFile
from streamguard.config.preset import load_preset
from streamguard.config.profile import load_profile
from streamguard.scoring.check import Checker
from tests.support.cli import parse_json_lines
from tests.support.interference import SAMPLE_RATE, make_music, make_tones, set_level
from tests.support.signals import make_noise


@pytest.fixture(scope="module")
def conversation(speech, other_speech, ge2e_encoder):
    """The original and the protected version of 8 s of one speaker and 4 s of another."""
    original = np.concatenate(
        [set_level(speech[: 8 * SAMPLE_RATE], -24), set_level(other_speech[: 4 * SAMPLE_RATE], -24)]
    )
    return original, streamguard.protect(original, SAMPLE_RATE, encoders=[ge2e_encoder])


@pytest.fixture
def run_check(run_cli, tmp_path):
    def check_audio(recording, reference, *options):
        for name, audio in {"recording.wav": recording, "reference.wav": reference}.items():
            soundfile.write(tmp_path / name, audio, SAMPLE_RATE, "FLOAT")
        arguments = tmp_path / "recording.wav", "--voice", tmp_path / "reference.wav", "--encoder", "ge2e", "--json"
        exit_code, stdout, _ = run_cli("check", *arguments, *options)
        return exit_code, json.loads(stdout)

    return check_audio


def get_verdicts(record):
    return [speaker["verdict"] for speaker in record["speakers"]]


def test_protected_conversation_passes_for_both_speakers(run_check, conversation):
    exit_code, record = run_check(conversation[1], conversation[0])
    assert (exit_code, get_verdicts(record), record["quality"]["pesq"] > 3.5) == (0, ["protected"] * 2, True)


def test_spliced_minor_speaker_is_recognized(run_check, conversation, tmp_path):
    original, protected = conversation
    spliced = np.concatenate([protected[: 8 * SAMPLE_RATE], original[8 * SAMPLE_RATE :]])
    exit_code, record = run_check(spliced, original, "--html", tmp_path / "report.html")
    assert (exit_code, get_verdicts(record)[1]) == (3, "recognized")
    assert '<td class="recognized">' in (tmp_path / "report.html").read_text()


def test_short_unchanged_splice_does_not_pass(run_check, conversation):
    original, protected = conversation
    spliced = np.concatenate(
        [
            protected[: 2 * SAMPLE_RATE],
            original[2 * SAMPLE_RATE : 7 * SAMPLE_RATE // 2],
            protected[7 * SAMPLE_RATE // 2 :],
        ]
    )
    assert run_check(spliced, original)[0] == 3


def test_other_speech_of_minor_speaker_is_recognized(run_check, conversation, other_speech):
    exit_code, record = run_check(other_speech[5 * SAMPLE_RATE : 10 * SAMPLE_RATE], conversation[0])
    assert (exit_code, get_verdicts(record)) == (3, ["protected", "recognized"])


@pytest.mark.parametrize("length_s", [0.4, 1])
@pytest.mark.parametrize("padding", [0, SAMPLE_RATE])
def test_short_raw_speech_does_not_pass(run_check, speech, length_s, padding):
    exit_code, record = run_check(
        np.pad(speech[SAMPLE_RATE:][: int(length_s * SAMPLE_RATE)], padding), speech[4 * SAMPLE_RATE :]
    )
    assert (exit_code, record["fully_protected"]) == (3, False)


def test_raw_speech_under_hum_is_recognized(run_check, speech):
    recording = set_level(speech[: 4 * SAMPLE_RATE], -36) + set_level(make_tones(4 * SAMPLE_RATE, [60]), -16)
    assert run_check(recording, speech[4 * SAMPLE_RATE :])[1]["status"] == "recognized"


def test_raw_speech_under_noise_is_inconclusive(run_check, speech):
    recording = set_level(speech[: 4 * SAMPLE_RATE], -26) + set_level(make_noise(4 * SAMPLE_RATE)[:, 0], -24)
    exit_code, record = run_check(recording, speech[4 * SAMPLE_RATE :])
    assert (exit_code, record["status"], record["encoders"][0]["reason"]) == (3, "inconclusive", "reference_mismatch")


def test_too_short_reference_is_inconclusive(run_check, conversation, speech):
    assert (
        run_check(conversation[1][: 4 * SAMPLE_RATE], speech[9 * SAMPLE_RATE : 10 * SAMPLE_RATE])[1]["status"]
        == "inconclusive"
    )


def test_recording_without_voice_does_not_pass(run_check, speech):
    exit_code, record = run_check(make_music(3 * SAMPLE_RATE), speech)
    assert (exit_code, record["status"], record["fully_protected"]) == (3, "no_voice", False)


def test_several_recordings_are_checked_past_an_unreadable_one(run_cli, conversation, tmp_path):
    paths = [tmp_path / name for name in ("original.wav", "protected.wav", "missing.wav")]
    for path, audio in zip(paths, conversation, strict=False):
        soundfile.write(path, audio, SAMPLE_RATE)
    exit_code, stdout, _ = run_cli("check", *paths[::-1], "--voice", paths[0], "--encoder", "ge2e", "--json")
    assert (exit_code, [record.get("status") for record in parse_json_lines(stdout)]) == (
        1,
        [None, "protected", "recognized"],
    )


@pytest.mark.parametrize("embedding", [(0.0,) * 256, (1.0,)], ids=["zeros", "wrong size"])
def test_profile_with_invalid_embedding_is_rejected(run_cli, profile_path, speech_wav_path, tmp_path, embedding):
    loaded = load_profile(profile_path)
    replace(loaded, encoders=(loaded.encoders[0].model_copy(update={"embedding": embedding}),)).save(tmp_path / "a.sgp")
    exit_code, _, stderr = run_cli("check", speech_wav_path, "--voice", tmp_path / "a.sgp")
    assert (exit_code, "must be a unit vector" in stderr, stderr.count("\n")) == (1, True, 1)


def test_peak_memory_does_not_grow_with_length(tmp_path, speech, ge2e_encoder, monkeypatch):
    monkeypatch.setattr("streamguard.audio.chunks._MAX_CHUNK_S", 4)
    monkeypatch.setattr("streamguard.scoring.check.get_cpu_count", lambda: 1)
    monkeypatch.setattr("streamguard.scoring.check._QUALITY_EXCERPT_COUNT", 1)
    peaks = []
    for repeat_count in (1, 2, 6):  # The first run imports and compiles.
        path = tmp_path / f"{repeat_count}.wav"
        soundfile.write(path, np.tile(speech[: 8 * SAMPLE_RATE], repeat_count), SAMPLE_RATE)
        tracemalloc.start()
        report = Checker([path], load_preset(), [ge2e_encoder]).check_recording(AudioFile.open(path))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert report.status == "recognized"
    assert peaks[2] - peaks[1] < speech[: 8 * SAMPLE_RATE].nbytes * 2  # half of the added audio
