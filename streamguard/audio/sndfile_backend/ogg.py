"""Locates the pages of an Ogg file. libsndfile reads only its first stream, and ignores truncation."""

import mmap
import zlib

from streamguard.audio.sndfile_backend.parts import FileStructure, Part, UnsupportedBySndfileError
from streamguard.errors import AudioError

_CAPTURE_PATTERN = b"OggS\0"
_HEADER_BYTES, _FLAGS_OFFSET, _BEGIN_OF_STREAM_FLAG = 27, 5, 2
_CHECKSUM_FIELD = slice(22, 26)
_BIT_REVERSAL_TABLE = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def parse_ogg(content: mmap.mmap) -> FileStructure | None:
    """Return the structure of an Ogg file, with a part for each chained stream, or None for another format.

    The end-of-stream flag is not required, because many recorders never write it.

    Raises:
        UnsupportedBySndfileError: if the file has simultaneous streams.
    """
    if content[: len(_CAPTURE_PATTERN)] != _CAPTURE_PATTERN:
        return None
    stream_ranges: list[list[int]] = []
    unread_ranges, start, follows_first_page, is_multiplexed = [], 0, False, False
    while start < len(content):
        end = _find_page_end(content, start)
        is_first_page = bool(content[start + _FLAGS_OFFSET] & _BEGIN_OF_STREAM_FLAG)
        is_multiplexed |= is_first_page and follows_first_page
        follows_first_page = is_first_page
        if is_first_page or not stream_ranges:
            stream_ranges.append([start, end])
        elif stream_ranges[-1][1] < start:
            raise AudioError(f"the file is corrupt: there is no Ogg page at byte {stream_ranges[-1][1]}")
        stream_ranges[-1][1] = end
        start = content.find(_CAPTURE_PATTERN, end)
        start = len(content) if start < 0 else start
        if end < start:
            unread_ranges.append((end, start))
    if is_multiplexed:
        raise UnsupportedBySndfileError("the file contains several simultaneous Ogg streams")
    parts = [
        Part(start, end, view_size=None if end - start == len(content) else end - start) for start, end in stream_ranges
    ]
    return FileStructure(parts, unread_ranges)


def _find_page_end(content: mmap.mmap, start: int) -> int:
    table_start = start + _HEADER_BYTES
    table_end = table_start + sum(content[table_start - 1 : table_start])
    end = table_end + sum(content[table_start:table_end])
    if end > len(content):
        raise AudioError(f"the file is truncated: the last Ogg page has {len(content) - start} of {end - start} bytes")
    if not _has_valid_checksum(content[start:end]):  # Decoders skip such a page without an error.
        raise AudioError(f"the file is corrupt: the Ogg page at byte {start} has a wrong checksum")
    return end


def _has_valid_checksum(page: bytes) -> bool:
    """Ogg's CRC-32 is zlib's with the bits reversed and without the inversions."""
    data = bytearray(page.translate(_BIT_REVERSAL_TABLE))
    expected, data[_CHECKSUM_FIELD] = int.from_bytes(data[_CHECKSUM_FIELD]), bytes(4)
    return zlib.crc32(data, 0xFFFFFFFF) ^ 0xFFFFFFFF == expected
