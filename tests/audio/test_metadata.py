"""Video, tags, chapters and artwork in the output, verified with the ffmpeg and ffprobe programs."""

import io
import json

import numpy as np
import pytest
import scipy.signal
from PIL import ExifTags, Image

from streamguard.audio.arrays import resample
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import decode_with_ffmpeg, run_ffmpeg, run_ffprobe
from tests.support.paths import SAMPLE_PATH

TITLE, LOCATION = "Épisode 1 – 声", "+48.8577+002.2950/"
FFMETADATA = f""";FFMETADATA1
title={TITLE}
artist=A host
location={LOCATION}
[CHAPTER]
TIMEBASE=1/1000
START=0
END=1500
title=Opening
[CHAPTER]
TIMEBASE=1/1000
START=1500
END=4000
title=Café
"""
VIDEO_INPUT_ARGS = ["-f", "lavfi", "-i", "testsrc=size=64x48:rate=10:duration=5"]


@pytest.fixture
def tagged_file_factory(tmp_path):
    """A function from a suffix to the path of a new file with `FFMETADATA`, and art.png as its artwork."""
    (tmp_path / "tags.txt").write_text(FFMETADATA)
    pixels = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "art.png")

    def create_tagged_file(suffix):
        path = tmp_path / f"tagged{suffix}"
        input_args = ["-t", 4, "-i", SAMPLE_PATH, "-i", tmp_path / "tags.txt", "-i", tmp_path / "art.png"]
        output_args = ["-map", 0, "-map", 2, "-map_metadata", 1, "-c:v", "copy", "-disposition:v", "attached_pic"]
        run_ffmpeg(*input_args, *output_args, "-b:a", "64k", path)
        return path

    return create_tagged_file


def extract_artwork(path):
    return run_ffmpeg("-i", path, "-map", "0:v", "-c", "copy", "-f", "image2pipe", "-")[0]


def read_video_packets(path):
    """Return the timestamps in seconds and the checksums of the video packets."""
    framemd5 = run_ffmpeg("-copyts", "-i", path, "-map", "0:v", "-c", "copy", "-f", "framemd5", "-")[0]
    lines = framemd5.decode().splitlines()
    time_base = next(line for line in lines if line.startswith("#tb")).split()[-1]
    numerator, denominator = map(int, time_base.split("/"))
    rows = [line.split(",") for line in lines if not line.startswith("#")]
    return np.array([int(row[2]) * numerator / denominator for row in rows]), [row[5] for row in rows]


def decode_at_timestamps(path, track_index):
    """Return a track as mono at 16 kHz, zero-padded so that each sample's index matches its timestamp."""
    filter_args = ["-af", "aresample=16000:async=1:min_hard_comp=0.01:first_pts=0", "-ac", 1]
    pcm = run_ffmpeg("-copyts", "-i", path, "-map", f"0:a:{track_index}", *filter_args, "-f", "f32le", "-")[0]
    return np.frombuffer(pcm, "<f4")


def measure_lag_samples(input_waveform, output_waveform):
    return scipy.signal.correlate(output_waveform, input_waveform).argmax() - len(input_waveform) + 1


@pytest.mark.parametrize(
    ("input_suffix", "output_suffix"),
    [(".mp3", ".mp3"), (".m4a", ".m4a"), *((".mp3", suffix) for suffix in (".flac", ".ogg", ".opus", ".mkv"))],
)
def test_protect_preserves_tags_chapters_and_artwork_and_drops_location(
    run_cli, profile_args, tagged_file_factory, tmp_path, input_suffix, output_suffix
):
    output_path = tmp_path / f"out{output_suffix}"
    stdout = run_cli("protect", tagged_file_factory(input_suffix), "-o", output_path, "--json", *profile_args)[1]
    (record,) = parse_json_lines(stdout)
    assert [item for item in record["not_kept"] if "sample rate" not in item] == ["the location (on purpose)"]

    probe_result = run_ffprobe(output_path)
    assert all(text in json.dumps(probe_result, ensure_ascii=False) for text in (TITLE, "A host"))
    chapters = [(float(chapter["start_time"]), chapter["tags"]["title"]) for chapter in probe_result["chapters"]]
    assert chapters == [(0, "Opening"), (1.5, "Café")]
    assert extract_artwork(output_path) == (tmp_path / "art.png").read_bytes()
    assert "48.857" not in json.dumps(probe_result)
    if input_suffix == output_suffix:  # The artwork must not count toward the source's bit rate.
        assert int(probe_result["streams"][0]["bit_rate"]) == pytest.approx(64_000, rel=0.15)


def test_metadata_unsupported_by_output_format_is_reported(run_cli, profile_args, tagged_file_factory, tmp_path):
    stdout = run_cli("protect", tagged_file_factory(".mp3"), "-o", tmp_path / "out.wav", *profile_args)[1]
    assert "Not kept: artwork; chapters; the location (on purpose)." in stdout
    assert run_ffprobe(tmp_path / "out.wav")["format"]["tags"]["title"] == TITLE


@pytest.mark.usefixtures("missing_pyav")
def test_basic_tags_are_preserved_without_pyav(run_cli, profile_args, tagged_file_factory, tmp_path):
    stdout = run_cli("protect", tagged_file_factory(".flac"), "-o", tmp_path / "out.flac", *profile_args)[1]
    assert "any artwork, chapters and less common tags" in stdout
    assert run_ffprobe(tmp_path / "out.flac")["format"]["tags"]["title"] == TITLE


@pytest.mark.parametrize(
    ("suffix", "codec_options"),
    [
        (".mp4", "-c:v libx264 -c:a aac -c:s mov_text"),
        (".mov", "-c:v libx264 -c:a:0 pcm_s16le -c:a:1 aac -c:s mov_text"),
        (".mkv", "-c:v libx264 -c:a:0 libopus -c:a:1 ac3 -c:s srt"),
        (".webm", "-c:v libvpx -c:a libvorbis -c:s webvtt"),
    ],
)
def test_video_stays_in_sync_and_every_audio_track_is_protected(
    run_cli, profile_args, tmp_path, ge2e_encoder, suffix, codec_options
):
    input_path, output_path, subtitle_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}", tmp_path / "a.srt"
    subtitle_path.write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    audio_args = ["-t", 5, "-i", SAMPLE_PATH, "-itsoffset", 0.7, "-ss", 6, "-t", 4, "-i", SAMPLE_PATH]
    map_args = ["-map", 0, "-map", 1, "-map", 2, "-map", 3]
    codec_args = ["-pix_fmt", "yuv420p", "-ar", 48_000, *codec_options.split()]
    tag_args = ["-metadata:s:a:1", "language=fra", "-metadata", f"location={LOCATION}"]
    run_ffmpeg(*VIDEO_INPUT_ARGS, *audio_args, "-i", subtitle_path, *map_args, *codec_args, *tag_args, input_path)
    assert run_cli("protect", input_path, "-o", output_path, *profile_args)[0] == 0

    input_times_s, input_checksums = read_video_packets(input_path)
    output_times_s, output_checksums = read_video_packets(output_path)
    video_lags_s = output_times_s - input_times_s
    assert output_checksums == input_checksums and np.ptp(video_lags_s) < 0.002
    for track_index in (0, 1):
        original, protected = (decode_at_timestamps(path, track_index) for path in (input_path, output_path))
        assert measure_lag_samples(original, protected) / 16_000 == pytest.approx(video_lags_s[0], abs=0.008)
        assert ge2e_encoder.embed(protected) @ ge2e_encoder.embed(original) < ge2e_encoder.calibration.threshold

    probe_result = run_ffprobe(output_path)
    streams = probe_result["streams"]
    assert [stream["codec_type"] for stream in streams] == ["video", "audio", "audio", "subtitle"]
    assert streams[2]["tags"]["language"] == "fra" and "48.857" not in json.dumps(probe_result)
    assert "supports one audio track" in run_cli("protect", input_path, "-o", tmp_path / "out.wav", *profile_args)[2]


def test_protect_preserves_timestamp_gap(run_cli, profile_args, tmp_path):
    input_path, output_path = tmp_path / "in.mkv", tmp_path / "out.mkv"
    gap_args = ["-af", "asetpts='PTS+gte(T,2)*0.5/TB'"]
    codec_args = ["-c:v", "mpeg4", "-c:a", "pcm_s16le"]
    run_ffmpeg(*VIDEO_INPUT_ARGS, "-t", 4, "-i", SAMPLE_PATH, *gap_args, *codec_args, input_path)
    run_cli("protect", input_path, "-o", output_path, *profile_args)
    original, protected = (decode_at_timestamps(path, 0)[48_000:64_000] for path in (input_path, output_path))
    assert abs(measure_lag_samples(original, protected)) < 32


def test_video_rotation_is_preserved_and_dropped_streams_are_reported(run_cli, profile_args, tmp_path):
    unrotated_path, input_path, output_path = tmp_path / "unrotated.mov", tmp_path / "in.mov", tmp_path / "out.mov"
    run_ffmpeg(*VIDEO_INPUT_ARGS, "-t", 3, "-i", SAMPLE_PATH, "-c:v", "mpeg4", unrotated_path)
    remux_args = ["-c", "copy", "-metadata:s:v", "rotate=90", "-timecode", "01:00:00:00"]
    run_ffmpeg("-i", unrotated_path, *remux_args, input_path)
    run_cli("protect", input_path, "-o", output_path, *profile_args)
    input_stream, output_stream = (run_ffprobe(path)["streams"][0] for path in (input_path, output_path))
    assert output_stream.get("side_data_list") == input_stream.get("side_data_list")

    stdout = run_cli("protect", input_path, "-o", tmp_path / "out.flac", *profile_args)[1]
    assert "the picture" in stdout and "data tracks" in stdout
    duration_ms = len(resample(decode_with_ffmpeg(tmp_path / "out.flac"), 22_050, 1000))
    assert duration_ms == pytest.approx(3000, abs=50)


def test_dv_video_and_video_unsupported_by_container_are_rejected(run_cli, profile_args, tmp_path):
    input_args = [*VIDEO_INPUT_ARGS, "-i", SAMPLE_PATH, "-t", 1]
    run_ffmpeg(*input_args, "-s", "720x576", "-r", 25, "-pix_fmt", "yuv420p", "-c:v", "dvvideo", tmp_path / "dv.mov")
    assert "is DV" in run_cli("protect", tmp_path / "dv.mov", *profile_args)[2]
    run_ffmpeg(*input_args, "-c:v", "mpeg4", tmp_path / "in.mp4")
    stderr = run_cli("protect", tmp_path / "in.mp4", "-o", tmp_path / "out.webm", *profile_args)[2]
    assert "the webm format does not support mpeg4 video" in stderr


@pytest.mark.parametrize("suffix", [".mp3", ".m4a", ".ogg", ".mkv"])
def test_location_and_appended_audio_are_removed_from_artwork(run_cli, profile_args, speech_wav_path, tmp_path, suffix):
    cover_path, input_path, output_path = tmp_path / "cover.jpg", tmp_path / "in.mp3", tmp_path / f"out{suffix}"
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = b"secret location"
    Image.new("RGB", (64, 48), "teal").save(cover_path, exif=exif, comment="secret comment")
    cover_path.write_bytes(cover_path.read_bytes() + speech_wav_path.read_bytes())
    run_ffmpeg("-i", speech_wav_path, "-i", cover_path, "-map", 0, "-map", 1, "-c:v", "copy", input_path)
    assert b"secret location" in input_path.read_bytes()
    run_cli("protect", input_path, "-o", output_path, *profile_args)
    image = extract_artwork(output_path)
    assert (Image.open(io.BytesIO(image)).size, b"secret" in image, b"RIFF" in image) == ((64, 48), False, False)


def test_audio_attached_as_artwork_is_dropped_and_reported(run_cli, profile_args, speech_wav_path, tmp_path):
    attachment_args = ["-attach", speech_wav_path, "-metadata:s:t", "mimetype=image/jpeg"]
    run_ffmpeg("-i", speech_wav_path, *attachment_args, "-c:a", "flac", tmp_path / "in.mkv")
    stdout = run_cli("protect", tmp_path / "in.mkv", *profile_args)[1]
    assert "Not kept: artwork" in stdout
    assert speech_wav_path.read_bytes()[20_000:21_000] not in (tmp_path / "in.protected.mkv").read_bytes()
