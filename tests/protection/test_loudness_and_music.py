"""Mastered recordings: loudness, true peak, stereo balance, music and multiple speakers."""

import re

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.arrays import resample
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import decode_with_ffmpeg, run_ffmpeg
from tests.support.interference import make_music

SAMPLE_RATE = 44_100


def measure_loudness_and_true_peak(path):
    summary = run_ffmpeg("-i", path, "-af", "ebur128=peak=true", "-f", "null", "-")[1].rpartition("Summary")[2]
    return [float(re.search(rf"{name}: +(\S+)", summary)[1]) for name in ("I", "Peak")]


@pytest.mark.parametrize(
    ("suffix", "method"), [(".wav", "optimizer"), (".wav", "guard"), (".mp3", "guard"), (".m4a", "guard")]
)
def test_mastered_recording_keeps_loudness_true_peak_and_stereo_balance(
    run_cli, profile_args, tmp_path, speech, suffix, method
):
    voice = resample(speech[:96_000], 16_000, SAMPLE_RATE)[:, None] * [1, 0.5]
    music = make_music(4 * SAMPLE_RATE, SAMPLE_RATE)[:, None] * [0.4, 1]
    soundfile.write(
        tmp_path / "mix.wav", np.concatenate([music, np.zeros((SAMPLE_RATE, 2)), voice]), SAMPLE_RATE, "FLOAT"
    )
    input_path, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    run_ffmpeg("-i", tmp_path / "mix.wav", "-af", "volume=12dB,alimiter=limit=0.85:level=0", "-b:a", "128k", input_path)
    method_args = profile_args if method == "guard" else ("--encoder", "ge2e")
    exit_code, stdout, _ = run_cli("protect", input_path, "-o", output_path, "--json", *method_args)
    assert (exit_code, parse_json_lines(stdout)[0]["not_kept"]) == (0, [])

    (loudness, peak), (output_loudness, output_peak) = map(measure_loudness_and_true_peak, (input_path, output_path))
    assert abs(output_loudness - loudness) <= 0.5
    assert output_peak <= max(peak, -1) + 0.1  # ebur128 rounds to 0.1 dB
    original, processed = decode_with_ffmpeg(input_path), decode_with_ffmpeg(output_path)
    left, right = processed[5 * SAMPLE_RATE :].T
    assert (right - left / 2).std() < (0.001 if suffix == ".wav" else 0.1) * left.std()
    if suffix == ".wav":
        np.testing.assert_array_equal(processed[: 5 * SAMPLE_RATE], original[: 5 * SAMPLE_RATE])


def compute_similarity(encoder, original, processed):
    return encoder.embed(original, repeat_short=True) @ encoder.embed(processed, repeat_short=True)


def test_half_second_clip_is_shaped_but_inconclusive(ge2e_encoder, real_speaker_clips):
    for clip in (speaker[0][24_000:32_000] for speaker in real_speaker_clips):
        output, report = streamguard.protect_and_report(clip, 16_000, encoders=[ge2e_encoder])
        assert compute_similarity(ge2e_encoder, clip, output) < ge2e_encoder.calibration.threshold
        assert report.status == "inconclusive"


def test_each_speaker_of_a_conversation_over_music_is_protected(ge2e_encoder, real_speaker_clips):
    turns = np.array([real_speaker_clips[turn % 2][turn // 2][8000:40_000] for turn in range(6)])
    mix = (turns / turns.std(axis=1, keepdims=True) * 0.05).ravel() + make_music(12 * 16_000) / 6
    protected = streamguard.protect(mix, 16_000, encoders=[ge2e_encoder])
    for speaker in (0, 1):
        original, processed = (audio.reshape(6, -1)[speaker::2].ravel() for audio in (mix, protected))
        assert compute_similarity(ge2e_encoder, original, processed) < ge2e_encoder.calibration.threshold


def test_file_without_speech_is_copied_without_error(run_cli, tmp_path):
    audio = np.concatenate([make_music(2 * SAMPLE_RATE, SAMPLE_RATE), np.zeros(SAMPLE_RATE)])
    soundfile.write(tmp_path / "a.flac", audio, SAMPLE_RATE, "PCM_24")
    exit_code, summary, _ = run_cli("protect", tmp_path / "a.flac", "--encoder", "ge2e")
    assert (exit_code, "No speech was found" in summary) == (0, True)
    np.testing.assert_array_equal(*(soundfile.read(tmp_path / name)[0] for name in ("a.flac", "a.protected.flac")))
