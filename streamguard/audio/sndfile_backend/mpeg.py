"""Locates the frames of an MP3 or MP2 file.

libsndfile stops at the length in the first Xing header, or at an estimate without one, and at a change of format. It
also fails on bytes between frames, about which libmpg123 prints warnings.
"""

import mmap
import re
from functools import cache
from typing import NamedTuple

from streamguard.audio.sndfile_backend.parts import FileStructure, Part
from streamguard.errors import AudioError

_SYNC_PATTERN = re.compile(rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd]")  # layers II and III
_ZEROS_PATTERN = re.compile(rb"\0*")
_XING_PATTERN = re.compile(rb".{13,38}?(?:Xing|Info)\0\0\0([\0-\x0f])(.{4})", re.S)  # flags and frame count
_MPEG_1, _LAYER_III, _MONO = 3, 1, 3
_SAMPLE_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8000)}  # by version
_LAYER_II_BIT_RATES_KBPS = (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
MPEG_1_BIT_RATES_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
MPEG_2_BIT_RATES_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_ID3_HEADER_BYTES, _ID3V1_BYTES, _MAX_LEADING_BYTES = 10, 128, 4096
_MIN_SYNC_FRAME_COUNT = 4  # Fewer consecutive frame headers occur by chance.
_XING_SIZE_TOLERANCE = 0.009  # libmpg123 warns from 1%.


class _Frame(NamedTuple):
    size: int
    format: tuple[int, int, int]  # sample rate, channel count and samples per frame


def parse_mpeg(content: mmap.mmap) -> FileStructure | None:
    """Return the structure of an MP3 or MP2 file, with a part for each run of frames, or None for another format."""
    tag_end = _skip_id3v2(content)
    # Without a tag, frames further on may belong to a container.
    offset = find_frames(content, tag_end, tag_end + (_MAX_LEADING_BYTES if tag_end else 1))
    if offset is None or content[tag_end : tag_end + 4] == b"RIFF":
        return None
    parts, unread_ranges = [], [(tag_end, offset)]
    while offset < len(content):
        parts.append(part := _parse_run(content, offset))
        offset = find_frames(content, part.end, len(content)) or len(content)
        unread_ranges.append((part.end, offset))
    return FileStructure([part for part in parts if part.sample_count != 0] or parts, unread_ranges)


def find_frames(content: mmap.mmap, start: int, end: int) -> int | None:
    """Return the first offset from `start` to before `end` at which consecutive MPEG audio frames begin."""
    sync_offsets = (match.start() for match in _SYNC_PATTERN.finditer(content, start, end + 1))
    return next((offset for offset in sync_offsets if _is_synchronized(content, offset)), None)


def _skip_id3v2(content: mmap.mmap) -> int:
    offset = 0
    while (header := content[offset : offset + _ID3_HEADER_BYTES]).startswith(b"ID3"):
        offset += _ID3_HEADER_BYTES + sum(byte << 7 * (3 - index) for index, byte in enumerate(header[6:]))
    padding = _ZEROS_PATTERN.match(content, offset)
    return padding.end() if padding else offset


def _parse_run(content: mmap.mmap, start: int) -> Part:
    """Return the consecutive frames from `start` that have one format, up to the count that a Xing header declares."""
    first_frame = _get_frame(content, start)
    assert first_frame is not None
    xing_match = _XING_PATTERN.match(content, start)
    declared_count = int.from_bytes(xing_match[2]) if xing_match and xing_match[1][0] & 1 else 0
    end, frame_count = start + (first_frame.size if xing_match else 0), 0
    while (frame := _get_frame(content, end)) and frame.format == first_frame.format:
        if 0 < declared_count == frame_count or (frame_count and _XING_PATTERN.match(content, end)):
            break
        end += frame.size
        frame_count += 1
    if frame_count < declared_count - 1:  # Some encoders count the Xing frame.
        raise AudioError(f"the file is corrupt or truncated: it has {frame_count} of {declared_count} frames")

    size, trailing_size = end - start, len(content) - end
    if declared_count:
        is_whole_file = trailing_size <= _XING_SIZE_TOLERANCE * size
        return Part(start, end, view_size=None if is_whole_file else size)
    # The length is estimated as the size over that of the first frame, so padding makes the estimate large enough.
    min_size = frame_count * first_frame.size
    view_size = None if size >= min_size else min_size + _ID3V1_BYTES
    return Part(start, end, frame_count * first_frame.format[2], view_size=view_size)


def _is_synchronized(content: mmap.mmap, offset: int) -> bool:
    """Return whether several frames of one format start at `offset`, or a file of fewer frames does."""
    first_frame, starts_file = _get_frame(content, offset), offset == 0
    for _ in range(_MIN_SYNC_FRAME_COUNT):
        frame = _get_frame(content, offset)
        if not (frame and first_frame and frame.format == first_frame.format):
            return False
        offset += frame.size
        if starts_file and offset == len(content):
            break
    return True


def _get_frame(content: mmap.mmap, offset: int) -> _Frame | None:
    """Return the complete frame at `offset`, if there is one."""
    header = content[offset : offset + 4]
    frame = _parse_frame_header(header) if len(header) == 4 and _SYNC_PATTERN.match(header) else None
    return frame if frame and offset + frame.size <= len(content) else None


@cache
def _parse_frame_header(header: bytes) -> _Frame | None:
    """ISO/IEC 11172-3, 2.4.2.3. Return None for a reserved value or a free bit rate."""
    version, layer = header[1] >> 3 & 3, header[1] >> 1 & 3
    bit_rate_index, sample_rate_index, padding_size = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if bit_rate_index in (0, 15) or sample_rate_index == 3:
        return None
    if version == _MPEG_1:
        bit_rates_kbps, length = MPEG_1_BIT_RATES_KBPS if layer == _LAYER_III else _LAYER_II_BIT_RATES_KBPS, 1152
    else:
        bit_rates_kbps, length = MPEG_2_BIT_RATES_KBPS, 576 if layer == _LAYER_III else 1152
    sample_rate = _SAMPLE_RATES[version][sample_rate_index]
    size = 125 * bit_rates_kbps[bit_rate_index - 1] * length // sample_rate + padding_size
    return _Frame(size, (sample_rate, 1 if header[3] >> 6 == _MONO else 2, length))
