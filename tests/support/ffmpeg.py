"""The FFmpeg programs, as an encoder and decoder that is independent of the code under test."""

import json
import shutil
import subprocess

import numpy as np
import pytest


def run_ffmpeg(*arguments):
    """Return ffmpeg's (stdout bytes, log text). Skip the test if ffmpeg is not installed."""
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")
    result = subprocess.run(["ffmpeg", "-nostdin", "-hide_banner", *map(str, arguments)], capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr.decode(errors="replace")


def run_ffprobe(path):
    """Return ffprobe's description of the streams, format and chapters of `path`."""
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_format", "-show_chapters", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def decode_with_ffmpeg(path, track=0):
    """Return the audio track with index `track` as (samples, channels), at FFmpeg's decoding sample rate."""
    audio_streams = [stream for stream in run_ffprobe(path)["streams"] if stream["codec_type"] == "audio"]
    pcm, _ = run_ffmpeg("-i", path, "-map", f"0:a:{track}", "-f", "f32le", "-")
    return np.frombuffer(pcm, "<f4").reshape(-1, audio_streams[track]["channels"])
