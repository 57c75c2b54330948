"""Files with wrong sizes, trailing data or several streams are read completely, or rejected with the cause."""

import struct

import numpy as np
import pytest
import soundfile

from streamguard.audio.reader import AudioFile
from streamguard.errors import AudioError
from tests.support.ffmpeg import run_ffmpeg
from tests.support.paths import SAMPLE_PATH

RANDOM_BYTES = np.random.default_rng(0).bytes(6000)
ID3V1_TAG = b"TAG" + b"title".ljust(125, b"\0")
OUTPUT_OPTIONS = {
    **{
        f"a.{suffix}": ""
        for suffix in (
            "wav",
            "aiff",
            "flac",
            "mp3",
            "ogg",
            "aac",
            "wv",
            "caf",
            "au",
            "wma",
            "mka",
            "ts",
            "tta",
            "w64",
            "ac3",
        )
    },
    "a.avi": "-c:a pcm_s16le",
    "a.flv": "-c:a aac",
    "a.m4a": "",
    "mp3.wav": "-c:a mp3 -ar 8000",
    "a.opus": "-page_duration 200000",
    "no-xing.mp3": "-write_xing 0",
    "48k.mp3": "-write_xing 0 -id3v2_version 0 -ar 48000",
    "48k.ogg": "-ar 48000",
    **{f"gap.{suffix}": "-af asetpts=PTS+gte(T\\,1)*0.5/TB -ar 48000" for suffix in ("ts", "opus")},
}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The bytes of 2 s of speech for each name in `OUTPUT_OPTIONS`."""
    directory = tmp_path_factory.mktemp("formats")
    outputs = [
        argument for name, options in OUTPUT_OPTIONS.items() for argument in (*options.split(), directory / name)
    ]
    run_ffmpeg("-t", 2, "-i", SAMPLE_PATH, *outputs)
    return {name: (directory / name).read_bytes() for name in OUTPUT_OPTIONS}


@pytest.fixture
def open_bytes(tmp_path_factory):
    """A function that opens its argument as an `AudioFile`."""

    def write_and_open(content):
        path = tmp_path_factory.mktemp("input") / "a"  # `tmp_path` could contain an expected message.
        path.write_bytes(content)
        return AudioFile.open(path)

    return write_and_open


def read_samples(audio_file):
    return np.concatenate(list(audio_file.tracks[0].read_blocks()))


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.mp3", "no-xing.mp3", "a.ogg", "a.wv", "a.ts"])
@pytest.mark.parametrize("trailer", [bytes(6000), ID3V1_TAG, RANDOM_BYTES], ids=["zeros", "id3v1", "random"])
def test_trailing_data_changes_no_sample_and_prints_nothing(contents, open_bytes, capfd, name, trailer):
    audio_file = open_bytes(contents[name] + trailer)
    np.testing.assert_array_equal(read_samples(audio_file), read_samples(open_bytes(contents[name])))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.wav", "a.mp3", "a.ogg"])
def test_trailing_data_is_reported_unless_it_is_padding(contents, open_bytes, name):
    assert open_bytes(contents[name] + RANDOM_BYTES).dropped_items == ("6000 bytes that could not be decoded as audio",)
    assert open_bytes(contents[name] + bytes(99) + ID3V1_TAG).dropped_items == ()


@pytest.mark.usefixtures("missing_pyav")
@pytest.mark.parametrize(("name", "chunk_id", "size_format"), [("a.wav", b"data", "<I"), ("a.aiff", b"SSND", ">I")])
@pytest.mark.parametrize("declared_size", [0, 40_000, 86_000, 2_000_000_000])
def test_samples_are_read_completely_despite_declared_size(
    contents, open_bytes, name, chunk_id, size_format, declared_size
):
    content = bytearray(contents[name])
    chunk_offset = content.index(chunk_id)
    struct.pack_into(size_format, content, 4, chunk_offset + declared_size)
    struct.pack_into(size_format, content, chunk_offset + 4, declared_size)
    np.testing.assert_array_equal(read_samples(open_bytes(content)), read_samples(open_bytes(contents[name])))


def test_mp3_in_wav_is_read(contents, open_bytes):
    assert open_bytes(contents["mp3.wav"]).tracks[0].duration_s == pytest.approx(2.1, abs=0.1)


def test_caf_with_undeclared_samples_is_rejected(contents, open_bytes):
    content = bytearray(contents["a.caf"])
    assert open_bytes(content + b"free" + struct.pack(">Q", 6000) + RANDOM_BYTES).dropped_items == ()
    struct.pack_into(">Q", content, content.index(b"data") + 4, 40_004)
    with pytest.raises(AudioError, match="declares only"):
        open_bytes(content)


def test_chunk_after_samples_is_not_decoded(contents, open_bytes):
    audio_file = open_bytes(contents["a.wav"] + b"cue " + struct.pack("<I", 400) + b"\1\0" * 200)
    assert (audio_file.tracks[0].duration_s, audio_file.dropped_items) == (2, ())


def test_ogg_without_end_of_stream_flag_is_read(contents, open_bytes):
    content = contents["a.opus"]
    assert open_bytes(content[: content.rindex(b"OggS")]).tracks[0].duration_s > 1.75


def test_ogg_with_wrong_checksum_is_rejected(contents, open_bytes):
    with pytest.raises(AudioError, match="wrong checksum"):
        open_bytes(contents["a.opus"][:-20] + bytes(20))


@pytest.mark.parametrize("names", [("no-xing.mp3", "48k.mp3"), ("a.ogg", "48k.ogg")])
def test_sample_rate_change_is_rejected_with_both_rates(contents, open_bytes, names):
    with pytest.raises(AudioError, match=r"change mid-stream from 22050 Hz .* to 48000 Hz"):
        open_bytes(b"".join(contents[name] for name in names))


@pytest.mark.parametrize("names", [("a.mp3", "no-xing.mp3"), ("a.flac",) * 2, ("a.ts",) * 2, ("a.mka",) * 2])
def test_joined_recordings_are_read_completely(contents, open_bytes, names):
    assert open_bytes(b"".join(contents[name] for name in names)).tracks[0].duration_s == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(
    "names",
    [
        *[("a.m4a", "a.m4a"), ("a.mp3", "a.wav"), ("a.wma", "a.flac"), ("a.flac", "48k.mp3"), ("a.tta", "a.tta")],
        *[("a.wv", "a.wv"), ("a.m4a", "a.aac"), ("a.flac", "a.ac3"), ("a.mka", "a.ts"), ("a.au", "48k.mp3")],
        *[("a.w64", "a.w64"), ("a.aiff", "a.au"), ("a.ts", "48k.mp3")],
    ],
)
def test_appended_file_is_rejected(contents, open_bytes, names):
    with pytest.raises(AudioError, match=f"a second file is appended at byte {len(contents[names[0]])}"):
        open_bytes(b"".join(contents[name] for name in names))


@pytest.mark.parametrize("name", ["gap.ts", "gap.opus"])
def test_timestamp_gap_becomes_silence_and_is_reported(contents, open_bytes, name):
    audio_file = open_bytes(contents[name])
    assert audio_file.tracks[0].duration_s == pytest.approx(2.5, abs=0.1)
    assert audio_file.dropped_items == ("the timestamp gaps (0.50 s became silence)",)


@pytest.mark.parametrize("name", ["a.aac", "a.wv", "a.caf", "a.au", "a.wma", "a.mka", "a.avi", "a.flv"])
def test_other_format_is_read_unless_truncated(contents, open_bytes, name):
    assert open_bytes(contents[name]).tracks[0].duration_s == pytest.approx(2, abs=0.1)
    with pytest.raises(AudioError, match="truncated"):
        open_bytes(contents[name][: len(contents[name]) // 2 + 1])


def test_odd_sized_samples_before_tags_are_read_exactly(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", 8000, 1, "PCM_U8") as file:
        file.write(np.zeros(101))
        file.title = "A title"
    audio_file = AudioFile.open(tmp_path / "a.wav")
    assert (audio_file.tracks[0].sample_count, audio_file.dropped_items) == (101, ())
