"""Decoding, and the rejection of invalid files."""

import struct
from collections import Counter

import numpy as np
import pytest
import soundfile

from streamguard.audio import track as track_module
from streamguard.audio.ffmpeg_backend import reader as ffmpeg_reader
from streamguard.audio.reader import AudioFile, read_mono, read_multichannel
from streamguard.audio.sndfile_backend import reader as sndfile_reader
from streamguard.errors import AudioError
from streamguard.scoring.alignment import align_original
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import decode_with_ffmpeg, run_ffmpeg
from tests.support.paths import SAMPLE_PATH
from tests.support.signals import make_noise


@pytest.fixture
def call_counts(monkeypatch):
    """Counts the decoding passes of both backends as "decode", and the true peak computations as "true_peak"."""
    counts = Counter()

    def count_calls(module, function_name, key):
        function = getattr(module, function_name)

        def call_and_count(*arguments):
            counts[key] += 1
            return function(*arguments)

        monkeypatch.setattr(module, function_name, call_and_count)

    count_calls(sndfile_reader, "_decode_blocks", "decode")
    count_calls(ffmpeg_reader, "_decode_frames", "decode")
    count_calls(track_module, "compute_true_peak", "true_peak")
    return counts


@pytest.fixture(params=[".flac", ".m4a"], ids=["sndfile", "ffmpeg"])
def stereo_path(request, tmp_path):
    """A 44.1 kHz file of more than one block, for each backend."""
    path = tmp_path / f"stereo{request.param}"
    run_ffmpeg("-i", SAMPLE_PATH, "-t", 2, "-ar", 44_100, "-ac", 2, path)
    return path


def test_read_mono_decodes_once_and_computes_no_true_peak(stereo_path, call_counts):
    read_mono(stereo_path)
    assert call_counts == {"decode": 1}


def test_open_decodes_once(stereo_path, call_counts):
    AudioFile.open(stereo_path)
    assert call_counts["decode"] == 1 and call_counts["true_peak"] > 0


def test_read_multichannel_equals_resampled_track(stereo_path):
    (track,) = AudioFile.open(stereo_path).tracks
    expected = np.concatenate(list(track.with_sample_rate(16_000).read_blocks()))
    np.testing.assert_array_equal(read_multichannel(stereo_path), expected)


@pytest.fixture(params=["joined.mp3", "joined.ogg", "loud start.mp3"])
def libsndfile_short_read_file(request, tmp_path, speech):
    """The path of a valid 8 s file that libsndfile alone decodes only in part."""
    path = tmp_path / request.param
    if path.stem == "joined":
        first_path = path.with_stem("first")
        run_ffmpeg("-i", SAMPLE_PATH, "-t", 4, first_path)
        run_ffmpeg("-ss", 4, "-i", SAMPLE_PATH, "-t", 4, path)
        path.write_bytes(first_path.read_bytes() + path.read_bytes())
    else:
        waveform = np.concatenate([make_noise(16_000)[:, 0], speech[:112_000] / 100])
        soundfile.write(tmp_path / "a.wav", waveform, 16_000)
        run_ffmpeg("-i", tmp_path / "a.wav", "-q:a", 2, "-write_xing", 0, path)
    return path


@pytest.mark.usefixtures("missing_pyav")
def test_joined_or_variable_rate_file_is_read_completely_without_pyav(libsndfile_short_read_file):
    assert len(read_mono(libsndfile_short_read_file)) / 16_000 == pytest.approx(8, abs=0.2)


@pytest.mark.usefixtures("missing_pyav")
def test_missing_pyav_error_contains_install_command(run_cli, profile_args, speech_wav_path):
    m4a_path = speech_wav_path.with_suffix(".m4a")
    run_ffmpeg("-i", speech_wav_path, m4a_path)
    for arguments in [[m4a_path], [speech_wav_path, "-o", m4a_path.with_stem("b")]]:
        exit_code, _, stderr = run_cli("protect", *arguments, *profile_args)
        assert (exit_code, "pip install av" in stderr) == (1, True)


@pytest.mark.usefixtures("missing_pyav")
def test_constant_bit_rate_mp3_without_header_is_read_without_pyav(tmp_path):
    path = tmp_path / "a.mp3"
    run_ffmpeg("-i", SAMPLE_PATH, "-t", 4, "-ar", 48_000, "-write_xing", 0, "-id3v2_version", 0, path)
    (track,) = AudioFile.open(path).tracks
    assert (track.sample_rate, track.channel_count, track.sample_count) == (48_000, 1, len(decode_with_ffmpeg(path)))


def test_variable_bit_rate_mp3_decodes_as_in_ffmpeg(tmp_path, speech):
    path = tmp_path / "a.mp3"
    run_ffmpeg("-i", SAMPLE_PATH, "-ar", 44_100, "-q:a", 2, path)
    (track,) = AudioFile.open(path).tracks
    np.testing.assert_allclose(np.concatenate(list(track.read_blocks())), decode_with_ffmpeg(path), atol=1e-4)
    assert align_original(read_mono(path)[:, None], speech[:, None]) is not None


def test_wav_with_placeholder_size_is_read_completely(tmp_path, speech):
    piped_wav = run_ffmpeg("-i", SAMPLE_PATH, "-f", "wav", "-")[0]
    (tmp_path / "a.wav").write_bytes(piped_wav)
    assert len(read_mono(tmp_path / "a.wav")) == len(speech)


def assert_input_rejected(run_cli, path, expected_message):
    """Assert that `protect` prints a single-line error and writes nothing, and that `read_mono` raises that error."""
    exit_code, stdout, stderr = run_cli("protect", path)
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert path.name in stderr and expected_message in stderr, stderr
    assert not list(path.parent.glob("*protected*"))
    with pytest.raises(AudioError) as error_info:
        read_mono(path)
    assert str(error_info.value) in stderr


@pytest.mark.parametrize(
    ("suffix", "ffmpeg_options"),
    [
        *((suffix, "") for suffix in (".wav", ".aiff", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".webm")),
        (".wav", "-rf64 always"),
        (".m4a", "-movflags faststart"),
    ],
)
def test_truncated_file_is_rejected(run_cli, tmp_path_factory, suffix, ffmpeg_options):
    path = tmp_path_factory.mktemp("input") / f"a{suffix}"  # `tmp_path` would contain the expected message.
    run_ffmpeg("-i", SAMPLE_PATH, *ffmpeg_options.split(), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_input_rejected(run_cli, path, "truncated")


def patch_header(path, offset, struct_format, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(struct_format, content, offset, *values)
    path.write_bytes(content)


WAV_CORRUPTIONS = {  # by expected error message
    "no such file": lambda path: path.unlink(),
    "the file is empty": lambda path: path.write_bytes(b""),
    "not audio": lambda path: path.write_text("ffconcat version 1.0\nfile other.wav\n"),
    "no samples": lambda path: soundfile.write(path, np.zeros(0), 16_000),
    "NaN": lambda path: soundfile.write(path, np.full(99, np.nan), 16_000, "FLOAT"),
    "the limits are 8000 and 192000": lambda path: patch_header(path, 24, "<I", 2_000_000_000),
    "the limits are 1 and 8": lambda path: patch_header(path, 22, "<H", 500),
    "a second file is appended": lambda path: path.write_bytes(path.read_bytes() * 2),
    "truncated to": lambda path: patch_header(path, 40, "<I", 1_234_567_890),
}


@pytest.mark.parametrize("expected_message", WAV_CORRUPTIONS)
def test_invalid_input_prints_single_line_error(run_cli, speech_wav_path, expected_message):
    WAV_CORRUPTIONS[expected_message](speech_wav_path)
    assert_input_rejected(run_cli, speech_wav_path, expected_message)


def test_corrupt_profile_prints_single_line_error(run_cli, speech_wav_path, tmp_path):
    (tmp_path / "me.sgp").write_bytes(b"PK")
    exit_code, _, stderr = run_cli("protect", speech_wav_path, "--profile", tmp_path / "me.sgp")
    assert (exit_code, len(stderr.splitlines()), "is damaged" in stderr) == (1, 1, True)


@pytest.mark.parametrize("file_name", ["-a b é.WAV", "http:50%d.m4a", "no extension", "\udcff.flac"])
def test_unusual_file_name_is_supported(run_cli, profile_args, speech_wav_path, tmp_path, monkeypatch, file_name):
    monkeypatch.chdir(tmp_path)
    source_path = speech_wav_path
    if file_name.endswith(".m4a"):
        source_path = tmp_path / "a.m4a"
        run_ffmpeg("-i", speech_wav_path, source_path)
    source_path.rename(file_name)
    exit_code, stdout, _ = run_cli("protect", *profile_args, "--json", "--", file_name)
    assert exit_code == 0
    output_path = tmp_path / parse_json_lines(stdout)[0]["output"]
    assert len(read_mono(output_path)) == len(read_mono(tmp_path / file_name))
