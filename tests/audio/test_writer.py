"""The output preserves the source's codec, sample rate, channels, length, bit depth and bit rate."""

from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamguard.audio import writer
from streamguard.audio.arrays import resample
from streamguard.audio.reader import AudioFile, find_audio_files, read_mono
from streamguard.protection.files import FileOptions, protect_files
from streamguard.protection.renderers.factory import create_renderer
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import decode_with_ffmpeg, run_ffmpeg, run_ffprobe
from tests.support.paths import SAMPLE_PATH
from tests.support.signals import make_noise

WAV_SUBTYPES = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")


def read_track_formats(path):
    return [(track.sample_rate, track.channel_count, track.sample_count) for track in AudioFile.open(path).tracks]


@pytest.mark.parametrize(
    ("input_name", "input_format", "input_subtype", "output_name", "expected_subtype"),
    [
        *(("a.wav", "WAV", subtype, "b.wav", subtype) for subtype in WAV_SUBTYPES),
        ("a.WAV", "RF64", "PCM_24", "b.wav", "PCM_24"),
        ("a.wav", "WAV", "FLOAT", "b.flac", "PCM_24"),
        ("a.wav", "WAV", "PCM_U8", "b.flac", "PCM_S8"),
        ("a.wav", "WAV", "IMA_ADPCM", "b.wav", "PCM_16"),
        ("a.flac", "FLAC", "PCM_16", "b.AIFF", "PCM_16"),
        ("a.aiff", "AIFF", "PCM_24", "b.aif", "PCM_24"),
        ("a.mp3", "MP3", "MPEG_LAYER_III", "b.mp3", "MPEG_LAYER_III"),
        ("mislabeled mp3.wav", "MP3", "MPEG_LAYER_III", "b.wav", "PCM_16"),
        ("a.ogg", "OGG", "VORBIS", "b.ogg", "VORBIS"),
        ("a.ogg", "OGG", "OPUS", "b.ogg", "OPUS"),
        ("a.opus", "OGG", "OPUS", "b.opus", "OPUS"),
    ],
)
@pytest.mark.usefixtures("missing_pyav")
def test_sndfile_backend_preserves_track_format_and_subtype(
    run_cli, profile_args, tmp_path, speech, input_name, input_format, input_subtype, output_name, expected_subtype
):
    input_path, output_path = tmp_path / input_name, tmp_path / output_name
    audio = np.tile(resample(speech[:40_001], 16_000, 24_000)[:, None], 2)
    soundfile.write(input_path, audio, 24_000, input_subtype, format=input_format)
    exit_code, stdout, stderr = run_cli("protect", input_path, "-o", output_path, *profile_args)
    assert exit_code in (0, 3), stderr
    assert read_track_formats(output_path) == read_track_formats(input_path)
    assert soundfile.info(output_path).subtype == expected_subtype
    assert ("the sample format" in stdout) == (expected_subtype != input_subtype and input_format != "MP3")
    assert 0.8 < np.corrcoef(read_mono(output_path), read_mono(input_path))[0, 1] < 0.999


@pytest.mark.parametrize(
    ("input_name", "ffmpeg_options"),
    [
        ("a.mp3", "-ar 44100 -b:a 128k -ac 2"),
        ("variable.mp3", "-ar 44100 -q:a 4"),
        ("no header.MP3", "-q:a 4 -write_xing 0 -ac 2"),
        ("a.ogg", "-ar 44100 -b:a 64k"),
        ("a.opus", "-b:a 32k"),
        ("a.m4a", "-ar 44100 -b:a 64k"),
        ("lossless.m4a", "-c:a alac -sample_fmt s32p"),
        ("a.webm", "-ar 48000 -b:a 40k"),
        ("a.mka", "-c:a flac"),
        ("a.mov", "-c:a pcm_s24le"),
    ],
)
def test_protect_preserves_codec_bit_rate_and_length(run_cli, profile_args, tmp_path, input_name, ffmpeg_options):
    input_path, output_path = tmp_path / input_name, tmp_path / f"out {input_name}"
    run_ffmpeg("-i", SAMPLE_PATH, "-t", 8, "-metadata", "title=A talk", *ffmpeg_options.split(), input_path)
    assert run_cli("protect", input_path, "-o", output_path, *profile_args)[0] == 0

    input_stream, output_stream = (run_ffprobe(path)["streams"][0] for path in (input_path, output_path))
    keys = ("codec_name", "sample_rate", "channels", "bits_per_raw_sample")
    assert [output_stream.get(key) for key in keys] == [input_stream.get(key) for key in keys]
    assert read_track_formats(output_path) == read_track_formats(input_path)
    input_audio, output_audio = decode_with_ffmpeg(input_path), decode_with_ffmpeg(output_path)
    assert output_audio.shape == input_audio.shape
    assert np.corrcoef(output_audio[:, 0], input_audio[:, 0])[0, 1] > 0.8  # A time offset would lower this.
    assert output_path.stat().st_size == pytest.approx(input_path.stat().st_size, rel=0.15)


@pytest.mark.parametrize("suffix", [".mp3", ".ogg", ".opus", ".m4a", ".webm"])
def test_bitrate_flag_is_applied_and_sample_rate_change_is_reported(run_cli, profile_args, tmp_path, suffix):
    output_path = tmp_path / f"a{suffix}"
    stdout = run_cli("protect", SAMPLE_PATH, "-o", output_path, "--bitrate", "48k", *profile_args)[1]
    assert int(run_ffprobe(output_path)["format"]["bit_rate"]) == pytest.approx(48_000, rel=0.25)
    assert ("the sample rate (22050 Hz became" in stdout) == (suffix in (".opus", ".webm"))


def test_repeated_writes_search_compression_level_once(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", make_noise(8000), 16_000)
    find_level_spy = Mock(wraps=writer.find_compression_level)
    monkeypatch.setattr(writer, "find_compression_level", find_level_spy)
    output_format = writer.OutputFormat.from_source(AudioFile.open(tmp_path / "a.wav"), tmp_path / "b.ogg", 40_000)
    for name in ("b.ogg", "c.ogg"):
        output_format.write_file(tmp_path / name, [output_format.tracks[0].read_blocks()])
    find_level_spy.assert_called_once()
    np.testing.assert_array_equal(read_mono(tmp_path / "c.ogg"), read_mono(tmp_path / "b.ogg"))


@pytest.mark.parametrize("suffix", [".ogg", ".opus", ".m4a", ".flac"])
@pytest.mark.parametrize("channel_count", [3, 6, 8])
def test_protect_preserves_channel_order(run_cli, profile_args, tmp_path, suffix, channel_count):
    input_path, output_path = tmp_path / "a.flac", tmp_path / f"b{suffix}"
    frequencies_hz = 40 + 10 * np.arange(channel_count)  # within the passband of the LFE channel
    times_s = np.arange(48_000)[:, None] / 48_000
    soundfile.write(input_path, 0.2 * np.sin(times_s * 2 * np.pi * frequencies_hz), 48_000)
    assert run_cli("protect", input_path, "-o", output_path, *profile_args)[0] in (0, 3)
    first_block = next(AudioFile.open(output_path).tracks[0].read_blocks())
    for audio in (decode_with_ffmpeg(output_path), first_block):
        peak_frequencies_hz = np.abs(np.fft.rfft(audio[:48_000], axis=0)).argmax(axis=0)
        assert list(peak_frequencies_hz) == list(frequencies_hz)


def test_protect_preserves_track_formats_of_public_samples(run_cli, corpus_directory, one_step_preset_args, tmp_path):
    input_directory, output_directory = corpus_directory.parent / "formats", tmp_path / "out"
    if not input_directory.is_dir():
        pytest.skip(f"{input_directory} does not exist")
    input_paths = find_audio_files(input_directory)
    exit_code, stdout, stderr = run_cli(
        "protect", input_directory, "-o", output_directory, "--json", *one_step_preset_args
    )
    assert (exit_code in (0, 3), len(parse_json_lines(stdout))) == (True, len(input_paths)), stderr
    for input_path in input_paths:
        output_path = output_directory / input_path.relative_to(input_directory)
        assert read_track_formats(output_path) == read_track_formats(input_path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    sample_count=st.integers(1, 30_000),
    sample_rate=st.sampled_from([8000, 11_025, 44_100, 48_000, 192_000]) | st.integers(8000, 192_000),
    channel_count=st.integers(1, 8),
    suffix=st.sampled_from([".wav", ".aiff", ".ogg"]),
)
def test_protect_preserves_any_length_sample_rate_and_channel_count(
    tmp_path, profile_path, speech, sample_count, sample_rate, channel_count, suffix
):
    waveform = np.resize(resample(speech[8000:40_000], 16_000, sample_rate), sample_count)
    soundfile.write(tmp_path / "a.wav", waveform[:, None] * np.linspace(1, 0.5, channel_count), sample_rate)
    output_paths = {tmp_path / "a.wav": tmp_path / f"b{suffix}"}
    (result,) = protect_files(output_paths, lambda: create_renderer(profile=profile_path), FileOptions(overwrite=True))
    assert result.error is None
    info = soundfile.info(result.output_path)
    assert (info.frames, info.samplerate, info.channels) == (sample_count, sample_rate, channel_count)


def test_full_scale_mu_law_does_not_wrap_around(run_cli, profile_args, tmp_path, speech):
    soundfile.write(tmp_path / "a.wav", np.clip(speech[:48_000] * 9, -1, 1), 16_000, "ULAW")
    run_cli("protect", tmp_path / "a.wav", *profile_args)
    assert np.abs(read_mono(tmp_path / "a.protected.wav") - read_mono(tmp_path / "a.wav")).max() < 1.2


def test_unsupported_output_format_is_rejected_before_processing(run_cli, tmp_path):
    input_path = tmp_path / "a.wav"
    soundfile.write(input_path, make_noise(99, 3), 16_000)
    exit_code, stdout, stderr = run_cli("protect", input_path, "-o", tmp_path / "b.mp3")
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert input_path.name in stderr and "at most 2 channels" in stderr, stderr
    assert not (tmp_path / "b.mp3").exists() and not list(tmp_path.glob("*protected*"))
    assert run_cli("protect", input_path, "-o", tmp_path / "b.xyz")[0] == 2
    assert run_cli("protect", input_path, "--bitrate", "fast")[0] == 2
