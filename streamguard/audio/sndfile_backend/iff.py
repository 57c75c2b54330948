"""Locates the samples of a WAV or AIFF file, whose declared sizes are wrong if a recorder did not finalize it."""

import io
import math
import mmap
import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import soundfile

from streamguard.audio.sndfile_backend.parts import FileStructure, Part
from streamguard.audio.unread_bytes import MEDIA_SIGNATURE_PATTERN
from streamguard.errors import AudioError

_HEADER_PATTERN = re.compile(rb"(?:RIF[FX]|RF64|FORM)....(?:WAVE|AIF[FC])", re.S)
_CHUNK_ID_PATTERN = re.compile(rb"(\w[ -~]{3})....", re.S)
_TRAILER_PATTERN = re.compile(rb"\0*+(?:\Z|TAG|ID3|APETAGEX|LYRICSBEGIN)")
_SAMPLE_CHUNK_IDS = (b"data", b"SSND")
_RF64_SIZES_OFFSET, _CHANNEL_MASK_OFFSET, _AIFF_SAMPLES_OFFSET = 20, 20, 8
_SIZE_TOLERANCE_BYTES, _MAX_SIZE, _PROBE_BYTES = 64, 2**32 - 1, 65_536
_MIN_PLACEHOLDER_SIZE, _PLACEHOLDER_UNITS, _PLACEHOLDER_TOLERANCE = 999_000_000, (2**24, 10**8), 65_536
_MIN_NON_AUDIO_RMS, _MIN_NON_AUDIO_DIFFERENCE_RATIO = 0.2, 0.7


class _Chunk(NamedTuple):
    id: bytes
    start: int  # of the payload
    end: int  # as declared


def parse_iff(content: mmap.mmap) -> FileStructure | None:
    """Return the structure of a WAV or AIFF file, or None for another format."""
    file_size = len(content)
    if not _HEADER_PATTERN.match(content):
        return None
    chunks = _generate_chunks(content)
    samples = next((chunk for chunk in chunks if chunk.id in _SAMPLE_CHUNK_IDS), None)
    if samples is None:
        return None
    if samples.end > file_size + _SIZE_TOLERANCE_BYTES and not is_placeholder_size(samples.end - samples.start):
        raise AudioError(f"the file is truncated to {file_size} of {samples.end} bytes")

    parsed_end = samples.end
    for chunk in chunks:
        if (
            chunk.end > file_size
            or chunk.id in _SAMPLE_CHUNK_IDS
            or MEDIA_SIGNATURE_PATTERN.match(content, chunk.start - 8)
        ):
            break
        parsed_end = chunk.end
    mask_offset = find_channel_mask_offset(content)
    channel_mask = int.from_bytes(content[mask_offset : mask_offset + 4], "little") if mask_offset else 0
    if parsed_end == samples.end < file_size and _has_undeclared_samples(content, samples):
        header = _build_header(content, samples, file_size)
        return FileStructure([Part(0, file_size, header=header, view_size=file_size)], [], channel_mask)
    return FileStructure([Part(0, file_size)], [(parsed_end, file_size)], channel_mask)


def find_channel_mask_offset(content: mmap.mmap) -> int | None:
    """Return the offset of a WAV's 32-bit channel mask, or None if it has none."""
    for chunk in _generate_chunks(content):
        if chunk.id == b"fmt " and content[chunk.start : chunk.start + 2] == b"\xfe\xff":  # WAVE_FORMAT_EXTENSIBLE
            return chunk.start + _CHANNEL_MASK_OFFSET
    return None


def _get_byte_order(content: mmap.mmap) -> Literal["little", "big"]:
    return "little" if content[:4] in (b"RIFF", b"RF64") else "big"


def _generate_chunks(content: mmap.mmap) -> Iterator[_Chunk]:
    offset = 12
    while match := _CHUNK_ID_PATTERN.match(content, offset):
        size_field = match[0][-4:]
        if match[1] == b"data" and content[:4] == b"RF64":
            size_field = content[_RF64_SIZES_OFFSET + 8 : _RF64_SIZES_OFFSET + 16]
        size = int.from_bytes(size_field, _get_byte_order(content))
        offset = match.end() + (max(size, _AIFF_SAMPLES_OFFSET) if match[1] == b"SSND" else size)
        yield _Chunk(match[1], match.end(), offset)
        if offset >= len(content):
            return
        if size % 2 and not content[offset : offset + 1].isalpha():  # Not every writer pads a chunk of odd size.
            offset += 1


def is_placeholder_size(size: int) -> bool:
    """Return whether `size` is large and round, as declared by a recorder that cannot seek."""
    distance = min(abs(math.remainder(size, unit)) for unit in _PLACEHOLDER_UNITS)
    return size >= _MIN_PLACEHOLDER_SIZE and distance <= _PLACEHOLDER_TOLERANCE


def _has_undeclared_samples(content: mmap.mmap, samples: _Chunk) -> bool:
    """Return whether the bytes after the declared end are samples. Other data decodes as loud white noise."""
    if samples.end - samples.start <= _AIFF_SAMPLES_OFFSET:
        return True
    if _TRAILER_PATTERN.match(content, samples.end) or MEDIA_SIGNATURE_PATTERN.search(
        content, samples.end, samples.end + _SIZE_TOLERANCE_BYTES
    ):
        return False
    prefix_end = samples.start + (_AIFF_SAMPLES_OFFSET if samples.id == b"SSND" else 0)
    payload = content[samples.start : prefix_end] + content[samples.end : samples.end + _PROBE_BYTES]
    try:
        header = _build_header(content, samples, samples.start + len(payload))
        audio = soundfile.read(io.BytesIO(header + payload), always_2d=True)[0]
    except soundfile.LibsndfileError:
        return False
    if len(audio) < 2 or not np.abs(audio).max() < 2**16:
        return False
    is_quiet = np.sqrt(np.square(audio).mean()) < _MIN_NON_AUDIO_RMS
    return bool(is_quiet or np.diff(audio, axis=0).std() < _MIN_NON_AUDIO_DIFFERENCE_RATIO * audio.std())


def _build_header(content: mmap.mmap, samples: _Chunk, file_size: int) -> bytes:
    """Return the bytes before the samples, with the sizes of a file whose samples end at `file_size`."""
    header, sizes = bytearray(content[: samples.start]), (file_size - 8, file_size - samples.start)
    if header.startswith(b"RF64"):
        struct.pack_into("<QQ", header, _RF64_SIZES_OFFSET, *sizes)
    elif file_size > _MAX_SIZE:
        raise AudioError(f"the header declares only {samples.end} of {file_size} bytes, and cannot declare over 4 GiB")
    else:
        header[4:8], header[-4:] = (size.to_bytes(4, _get_byte_order(content)) for size in sizes)
    return bytes(header)
