"""Decodes files with libsndfile, part by part, because it reads many files incompletely without reporting an error."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from io import FileIO, RawIOBase
from pathlib import Path

import numpy as np
import soundfile
from streamguard_kernels.jit import Floats

from streamguard.audio.channel_layouts import convert_mask_to_layout
from streamguard.audio.sndfile_backend.iff import is_placeholder_size, parse_iff
from streamguard.audio.sndfile_backend.mpeg import parse_mpeg
from streamguard.audio.sndfile_backend.ogg import parse_ogg
from streamguard.audio.sndfile_backend.parts import FileStructure, Part, PartView, UnsupportedBySndfileError
from streamguard.audio.track import BLOCK_LENGTH, BlockConsumer, Encoding, ResultT, TrackScan, describe_format_change
from streamguard.audio.unread_bytes import describe_unread_ranges, map_file, reject_appended_file
from streamguard.engine.processor import validate_format
from streamguard.errors import AudioError

LOSSY_SUBTYPE_CODECS = {"MPEG_LAYER_II": "mp2", "MPEG_LAYER_III": "mp3", "VORBIS": "vorbis", "OPUS": "opus"}
# By channel count: the index in Ogg of each channel in the order of WAV, FLAC and FFmpeg. libsndfile does not reorder.
OGG_CHANNEL_INDICES = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}
_UNKNOWN_SAMPLE_COUNT = 2**63 - 1
_MAX_READ_AHEAD_BYTES = 16_384  # libsndfile may read this far past the header when it opens a file.
_ID3V1_TAG_BYTES = 128
_MAX_EMPTY_FILE_BYTES = 256  # A recorder that did not finalize its file declares no more.
_DATA_SIZE_MISMATCH_PATTERN = re.compile(r"^ *(?:data|riff)[ \w]*: (\d+) \(should be (\d+)\)", re.I | re.M)
_PARSERS = (parse_iff, parse_ogg, parse_mpeg)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        return False  # Otherwise soundfile seeks after every block, which corrupts MP3 decoding.


def scan_with_sndfile(path: Path, consume_blocks: BlockConsumer[ResultT]) -> TrackScan[ResultT]:
    """Decode the file once, pass its blocks to `consume_blocks`, and verify that all of it was decoded.

    Raises:
        UnsupportedBySndfileError: if the file needs FFmpeg.
        AudioError: if it is truncated or corrupt, or its sample rate or channel count changes or is not supported.
    """
    with map_file(path) as content:
        structure = next(filter(None, (parse(content) for parse in _PARSERS)), None)
        dropped_items = describe_unread_ranges(content, structure.unread_ranges) if structure else []
        _reject_file_after_declared_end(content)
        parts = structure.parts if structure else [Part(0, len(content))]
    with _open_part(path, parts[0]) as (file, raw_file):
        validate_format(file.samplerate, file.channels)
        header_size = raw_file.tell() if file.format == "OGG" else 0
        if structure is None:
            _validate_logged_size(file)
        encoding = _get_encoding(file, structure)
    decode = partial(_decode_parts, path, parts, is_parsed=structure is not None)
    result = consume_blocks(decode(), encoding.sample_rate, encoding.channel_count)
    if encoding.codec in LOSSY_SUBTYPE_CODECS.values():
        audio_size = sum(part.end - part.start for part in parts)
        if header_size > _MAX_READ_AHEAD_BYTES:  # Artwork must not count toward the bit rate.
            audio_size -= header_size
        bit_rate = round(8 * audio_size * encoding.sample_rate / max(result.sample_count, 1))
        encoding = replace(encoding, bit_rate=bit_rate)
    return TrackScan(encoding, result, decode, dropped_items=dropped_items)


def read_basic_tags(path: Path) -> dict[str, str]:
    """Return the file's tags among the ten that libsndfile supports."""
    with _open_part(path, Part(0, path.stat().st_size)) as (file, _):
        return dict(file.copy_metadata())


@contextmanager
def _open_part(path: Path, part: Part) -> Iterator[tuple[soundfile.SoundFile, RawIOBase]]:
    """Never open by name, so that the content determines the format and the read offset is accessible."""
    with PartView(path, part) if part.view_size else FileIO(path) as raw_file:
        raw_file.seek(0 if part.view_size else part.start)
        try:
            file = _SequentialSoundFile(raw_file if part.view_size else raw_file.fileno(), closefd=False)
        except soundfile.LibsndfileError as error:
            raise UnsupportedBySndfileError(error.error_string.rstrip(".").lower()) from error
        with file:
            yield file, raw_file


def _reject_file_after_declared_end(content: mmap.mmap) -> None:
    """AU and Wave64 are decoded to the end of the file, so an appended file would pass into the output as samples."""
    if content[:4] == b".snd":
        declared_end = int.from_bytes(content[4:8]) + int.from_bytes(content[8:12])
    elif content[:4] == b"riff":
        declared_end = int.from_bytes(content[16:24], "little")
    else:
        return
    if _MAX_EMPTY_FILE_BYTES < declared_end < len(content):
        reject_appended_file(content, declared_end, len(content))


def _validate_logged_size(file: soundfile.SoundFile) -> None:
    """For AU and Wave64, libsndfile only logs that the file is shorter than declared."""
    match = _DATA_SIZE_MISMATCH_PATTERN.search(file.extra_info)
    if match and int(match[2]) < int(match[1]) and not is_placeholder_size(int(match[1])):
        raise AudioError(f"the file is truncated to {match[2]} of {match[1]} bytes")


def _get_encoding(file: soundfile.SoundFile, structure: FileStructure | None) -> Encoding:
    layout = convert_mask_to_layout(structure.channel_mask if structure else 0, file.channels)
    if codec := LOSSY_SUBTYPE_CODECS.get(file.subtype):
        return Encoding(codec, file.samplerate, file.channels)
    codec = "flac" if file.format == "FLAC" else "pcm"
    return Encoding(codec, file.samplerate, file.channels, file.subtype, channel_layout=layout)


def _decode_parts(path: Path, parts: list[Part], *, is_parsed: bool) -> Iterator[Floats]:
    """Yield the blocks of `parts`. Unless `is_parsed`, only the read offset shows whether audio remains."""
    first_format, is_opus = None, True
    for part in parts:
        with _open_part(path, part) as (file, raw_file):
            part_format = f"{file.samplerate} Hz {file.channels}-channel"
            first_format = first_format or part_format
            is_opus &= file.subtype == "OPUS"
            if part_format != first_format:
                # FFmpeg decodes every Opus stream at 48 kHz.
                error_type = UnsupportedBySndfileError if is_opus else AudioError
                raise error_type(describe_format_change(first_format, part_format))
            yield from _decode_blocks(file, part.sample_count or file.frames)
            if not is_parsed and part.end - raw_file.tell() > _ID3V1_TAG_BYTES:
                raise UnsupportedBySndfileError(f"data follows the {file.frames} samples that the header declares")


def _decode_blocks(file: soundfile.SoundFile, sample_count: int) -> Iterator[Floats]:
    """Yield `sample_count` samples. A read beyond them would fail on trailing data."""
    channel_indices = OGG_CHANNEL_INDICES.get(file.channels) if file.format == "OGG" else None
    decoded_count = 0
    try:
        while len(block := file.read(min(BLOCK_LENGTH, sample_count - decoded_count), "float32", always_2d=True)):
            decoded_count += len(block)
            yield np.ascontiguousarray(block[:, channel_indices]) if channel_indices else block
    except soundfile.LibsndfileError as error:
        raise _make_short_read_error(file, error.error_string.rstrip(".")) from error
    if decoded_count < sample_count < _UNKNOWN_SAMPLE_COUNT:
        raise _make_short_read_error(file, f"{decoded_count} of {sample_count} samples were decoded")


def _make_short_read_error(file: soundfile.SoundFile, reason: str) -> AudioError:
    """An Ogg's length follows from timestamps, which may have gaps, and an MP3's may be an estimate, also in WAV."""
    may_be_valid = file.subtype in LOSSY_SUBTYPE_CODECS or file.frames == _UNKNOWN_SAMPLE_COUNT
    error_type = UnsupportedBySndfileError if may_be_valid else AudioError
    return error_type(f"the file is corrupt or truncated ({reason})")
