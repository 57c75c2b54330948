"""`protect` on recordings whose voice a restoration reveals, and its verdicts."""

import json

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.scoring.report import InconclusiveReason
from tests.support.cli import parse_json_lines
from tests.support.interference import CASE_NAMES, SAMPLE_RATE, make_cases, make_music, set_level

GE2E_ARGS = ("--encoder", "ge2e")


@pytest.mark.parametrize("name", CASE_NAMES)
def test_output_is_protected_after_restoration(run_cli, tmp_path, ge2e_encoder, speech, other_speech, name):
    case, centroid = (
        make_cases(speech[: 3 * SAMPLE_RATE], other_speech)[name],
        ge2e_encoder.embed(speech[3 * SAMPLE_RATE :]),
    )
    soundfile.write(tmp_path / "a.wav", case.audio, SAMPLE_RATE, case.subtype)
    exit_code, stdout, _ = run_cli("protect", tmp_path / "a.wav", *GE2E_ARGS, "--json")
    original_score, protected_score = (
        ge2e_encoder.embed(set_level(case.restore(soundfile.read(tmp_path / file, always_2d=True)[0]), -26)) @ centroid
        for file in ("a.wav", "a.protected.wav")
    )
    assert (exit_code, json.loads(stdout)["status"]) == (0, "protected")
    assert protected_score < ge2e_encoder.calibration.threshold < original_score


def test_speech_under_loud_music_is_shaped_throughout(ge2e_encoder, speech):
    audio = set_level(speech[: 3 * SAMPLE_RATE], -30) + set_level(make_music(3 * SAMPLE_RATE), -22)
    assert (streamguard.protect(audio, SAMPLE_RATE, encoders=[ge2e_encoder]) == audio).mean() < 0.05


def test_guard_protects_file_with_hum(run_cli, tmp_path, profile_args, ge2e_encoder, speech, other_speech):
    case = make_cases(speech[: 5 * SAMPLE_RATE], other_speech)["hum"]
    soundfile.write(tmp_path / "a.wav", case.audio, SAMPLE_RATE)
    assert run_cli("protect", tmp_path / "a.wav", *profile_args)[0] == 0
    restored = case.restore(soundfile.read(tmp_path / "a.protected.wav", always_2d=True)[0])
    assert (
        ge2e_encoder.embed(set_level(restored, -26)) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold
    )


def test_one_second_array_is_inconclusive(ge2e_encoder, speech):
    with pytest.raises(streamguard.InconclusiveError, match="too little speech") as raised:
        streamguard.protect(speech[SAMPLE_RATE : 2 * SAMPLE_RATE], SAMPLE_RATE, encoders=[ge2e_encoder])
    (scores,) = raised.value.report.scores
    assert (scores.inconclusive_reason, raised.value.report.fully_protected) == (
        InconclusiveReason.TOO_LITTLE_SPEECH,
        False,
    )


def test_each_speaker_gets_times_and_verdict(run_cli, tmp_path, profile_args, speech, other_speech):
    turns = [speech[: 5 * SAMPLE_RATE], other_speech[: 5 * SAMPLE_RATE], speech[5 * SAMPLE_RATE : 10 * SAMPLE_RATE]]
    soundfile.write(tmp_path / "a.wav", np.concatenate([set_level(turn, -24) for turn in turns]), SAMPLE_RATE)
    exit_code, stdout, _ = run_cli("protect", tmp_path / "a.wav", *profile_args, "--json")
    enrolled, other = json.loads(stdout)["speakers"]
    assert (enrolled["source"], enrolled["verdict"], other["source"]) == ("the profile", "protected", None)
    assert exit_code == (0 if other["verdict"] == "protected" else 3)
    np.testing.assert_allclose(enrolled["times"], [[0, 5], [10, 15]], atol=1.6)
    np.testing.assert_allclose(other["times"], [[5, 10]], atol=1.6)


def test_file_without_voice_is_not_counted_as_protected_and_is_skipped_later(
    run_cli, tmp_path, profile_args, speech_wav_path
):
    soundfile.write(tmp_path / "music.wav", make_music(3 * SAMPLE_RATE), SAMPLE_RATE)
    arguments = ("protect", speech_wav_path, tmp_path / "music.wav", *profile_args, "--json")
    exit_code, stdout, stderr = run_cli(*arguments)
    assert (exit_code, "1 protected, 1 without speech" in stderr) == (0, True)
    assert [(record["status"], record["fully_protected"]) for record in parse_json_lines(stdout)] == [
        ("protected", True),
        ("no_voice", False),
    ]
    assert "2 skipped" in run_cli(*arguments)[2]


def test_three_second_arrays_stay_protected_when_joined(ge2e_encoder, real_speaker_clips):
    clips = real_speaker_clips[0]
    arrays = np.concatenate(clips[5:])[: 9 * SAMPLE_RATE].reshape(3, -1)
    joined = np.concatenate(
        [streamguard.protect_and_report(array, SAMPLE_RATE, encoders=[ge2e_encoder])[0] for array in arrays]
    )
    assert ge2e_encoder.embed(joined) @ ge2e_encoder.compute_centroid(clips[:5]) < 0.68
