"""Codec tags, timestamps, track names and channel layouts survive when the audio is replaced."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from streamguard.audio.reader import AudioFile, read_mono
from streamguard.audio.writer import OutputFormat
from streamguard.errors import AudioError
from streamguard.protection.enrollment_audio import read_audio_inputs
from streamguard.protection.output_paths import resolve_output_paths
from streamguard.scoring.report import EncoderScores, Report, SegmentScore, SpeakerResult
from tests.support.ffmpeg import run_ffmpeg, run_ffprobe
from tests.support.paths import SAMPLE_PATH

av = pytest.importorskip("av")

VIDEO_OPTIONS = {
    "b-frames.avi": "-c:v libx264 -c:a pcm_s16le",
    "a.flv": "-c:v libx264 -c:a aac",
    "a.mts": "-c:v libx264 -c:a ac3 -ar 48000",
    "a.wmv": "-c:v wmv2",
    "raw.avi": "-c:v rawvideo -pix_fmt bgr24 -c:a pcm_s16le",
    "utvideo.avi": "-c:v utvideo -c:a pcm_s16le",
    "a.mxf": "-c:v mpeg2video -ar 48000",
    "h264.webm": "-c:v libx264 -c:a flac -f matroska",
    "hevc.mov": "-c:v libx265 -x265-params pools=none:frame-threads=1 -preset ultrafast -tag:v hvc1",
    "names.mp4": "-map 0 -c:v mpeg4 -metadata:s:a:0 handler_name=Mic -metadata:s:a:1 handler_name=Guest",
}


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    """A directory with 1 s of video and speech for each name in `VIDEO_OPTIONS`."""
    directory = tmp_path_factory.mktemp("videos")
    arguments = ["-t", 1, "-i", SAMPLE_PATH, "-f", "lavfi", "-i", "testsrc=size=64x48:duration=1,format=yuv420p"]
    for name, options in VIDEO_OPTIONS.items():
        arguments += ["-map", 1, "-map", 0, *options.split(), directory / name]
    run_ffmpeg(*arguments)
    return directory


def copy_file(input_path, output):
    """Write the unmodified audio to the file or directory `output`. Return the output path and its `not_kept`."""
    output_path = resolve_output_paths([input_path], output)[input_path]
    output_format = OutputFormat.from_source(AudioFile.open(input_path), output_path, None)
    output_format.write_file(output_path, [track.read_blocks() for track in output_format.tracks])
    return output_path, output_format.list_dropped_metadata(output_path, AudioFile.open(output_path).tracks)


def read_frame_times_s(path):
    """Return the times of the video frames in the order of presentation, relative to the first audio sample."""
    with av.open(path) as container:
        frames = list(container.decode(video=0, audio=0))
    start_s = next(frame.time for frame in frames if isinstance(frame, av.AudioFrame))
    return np.array([frame.time - start_s for frame in frames if isinstance(frame, av.VideoFrame)])


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [("a.flv", "a.flv.mkv"), ("a.mts", "a.mts.mkv"), ("a.wmv", "a.wmv"), ("h264.webm", "h264.mkv")],
)
def test_video_gets_container_that_supports_it_and_stays_in_sync(video_directory, tmp_path, name, expected_name):
    output_path, dropped_items = copy_file(video_directory / name, tmp_path)
    assert (output_path.name, dropped_items) == (expected_name, [])
    np.testing.assert_allclose(read_frame_times_s(output_path), read_frame_times_s(video_directory / name), atol=0.003)
    original, copy = (
        next(AudioFile.open(path).tracks[0].read_blocks()) for path in (video_directory / name, output_path)
    )
    assert np.corrcoef(original[:, 0], copy[: len(original), 0])[0, 1] > 0.9


def test_b_frames_of_avi_get_rising_timestamps(video_directory, tmp_path):
    times_s = read_frame_times_s(copy_file(video_directory / "b-frames.avi", tmp_path)[0])
    np.testing.assert_allclose(times_s, (2 + np.arange(25)) / 25, atol=0.002)  # The decoder delays by two frames.


def test_joined_transport_streams_play_consecutively(video_directory, tmp_path):
    (tmp_path / "a.ts").write_bytes((video_directory / "a.mts").read_bytes() * 2)
    output_path, _ = copy_file(tmp_path / "a.ts", tmp_path / "b.mp4")
    times_s = read_frame_times_s(output_path)
    assert len(times_s) == 50 and (np.diff(times_s) > 0).all()
    assert times_s[25] - times_s[0] == pytest.approx(AudioFile.open(output_path).tracks[0].duration_s / 2, abs=0.02)


def test_joined_recordings_whose_timestamps_stop_rising_are_rejected(video_directory, tmp_path):
    (tmp_path / "a.mxf").write_bytes((video_directory / "a.mxf").read_bytes() * 3)
    with pytest.raises(AudioError, match="stop rising"):
        AudioFile.open(tmp_path / "a.mxf")


@pytest.mark.parametrize("name", ["raw.avi", "utvideo.avi"])
def test_lossless_video_keeps_its_pixels(video_directory, tmp_path, name):
    images = []
    for path in (video_directory / name, copy_file(video_directory / name, tmp_path)[0]):
        with av.open(path) as container:
            images.append(next(container.decode(video=0)).to_ndarray(format="rgb24"))
    np.testing.assert_array_equal(*images)


def test_aspect_ratio_of_container_is_preserved(video_directory, tmp_path):
    run_ffmpeg("-i", video_directory / "a.flv", "-c", "copy", "-aspect", "16:9", tmp_path / "a.mkv")
    output_path, _ = copy_file(tmp_path / "a.mkv", tmp_path / "b.mkv")
    assert run_ffprobe(output_path)["streams"][0]["display_aspect_ratio"] == "16:9"


def test_codec_tag_is_preserved(video_directory, tmp_path):
    assert run_ffprobe(copy_file(video_directory / "hevc.mov", tmp_path)[0])["streams"][0]["codec_tag_string"] == "hvc1"


@pytest.mark.parametrize(("suffix", "key"), [(".mp4", "handler_name"), (".mkv", "title")])
def test_track_names_are_preserved(video_directory, tmp_path, suffix, key):
    output_path, dropped_items = copy_file(video_directory / "names.mp4", tmp_path / f"a{suffix}")
    assert [stream["tags"][key] for stream in run_ffprobe(output_path)["streams"][1:]] == ["Mic", "Guest"]
    assert dropped_items == []


@pytest.fixture
def undecodable_track_path(video_directory, tmp_path):
    """An MP4 whose second audio track has no decoder."""
    head, _, tail = (video_directory / "names.mp4").read_bytes().rpartition(b"mp4a")
    (tmp_path / "a.mp4").write_bytes(head + b"apac" + tail.replace(b"esds", b"dapa"))
    return tmp_path / "a.mp4"


def test_track_without_decoder_is_dropped_by_protect(undecodable_track_path, tmp_path, run_cli, profile_args):
    record = json.loads(run_cli("protect", undecodable_track_path, "--json", *profile_args)[1])
    assert record["not_kept"] == ["audio stream 2, which has no decoder", "the track names Guest"]
    assert len(AudioFile.open(tmp_path / "a.protected.mp4").tracks) == 1


def test_track_without_decoder_makes_check_inconclusive(undecodable_track_path, run_cli, profile_path):
    exit_code, stdout, _ = run_cli("check", undecodable_track_path, "--voice", profile_path, "--json")
    assert exit_code == 3 and "audio stream 2, which has no decoder, was not scored" in json.loads(stdout)["verdict"]
    scores = EncoderScores("ge2e", 0.7, "", "", None, 0.1, 0.1, [SegmentScore(0, 3, 0.1)])
    report = Report(3, 3, [SpeakerResult(1, [], 3, "", [scores])], {})
    assert report.fully_protected and replace(report, unscored_tracks=("audio stream 2",)).status == "inconclusive"


def test_track_without_decoder_is_named_by_enroll_and_rejected_in_corpus(undecodable_track_path, monkeypatch):
    monkeypatch.setattr("streamguard.audio.reader.logger", logger := Mock())
    assert len(list(read_audio_inputs([undecodable_track_path]))) == 1
    assert "audio stream 2, which has no decoder" in logger.warning.call_args.args
    with pytest.raises(AudioError, match="stream 2, which has no decoder"):
        read_mono(undecodable_track_path)


@pytest.mark.parametrize("layout", ["2.1", "5.1(side)"])
def test_channel_layout_is_preserved_or_reported(tmp_path, layout):
    run_ffmpeg("-t", 0.2, "-i", SAMPLE_PATH, "-af", f"pan={layout}|c0=c0", tmp_path / "a.wav")
    for name in ("b.wav", "b.flac", "b.mov"):
        output_path, dropped_items = copy_file(tmp_path / "a.wav", tmp_path / name)
        with av.open(output_path) as container:
            assert (container.streams.audio[0].codec_context.layout.name, dropped_items) == (layout, [])
    assert "the channel layout (FL+FR+" in copy_file(tmp_path / "b.flac", tmp_path / "c.ogg")[1][0]


def test_latin_1_tag_is_preserved_as_utf_8(tmp_path):
    run_ffmpeg("-t", 0.2, "-i", SAMPLE_PATH, "-metadata", "title=CafX", tmp_path / "a.wav")
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes().replace(b"CafX", b"Caf\xe9"))
    output_path, dropped_items = copy_file(tmp_path / "a.wav", tmp_path / "b.flac")
    assert (run_ffprobe(output_path)["format"]["tags"]["title"], dropped_items) == ("Café", [])
