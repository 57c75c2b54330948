"""Validates the packets of a file without decoding them. FFmpeg reports no error at the end of a truncated file."""

import mmap
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamguard.audio.ffmpeg_backend.container import ELEMENTARY_FORMATS, demux_packets, get_format_name
from streamguard.audio.ffmpeg_backend.timeline import EpochCounter, Timeline
from streamguard.audio.sndfile_backend.iff import is_placeholder_size
from streamguard.audio.unread_bytes import describe_unread_ranges, map_file, reject_appended_file
from streamguard.errors import AudioError

_DURATION_TOLERANCE_S = 0.5
# The group is the declared size: of the file if little-endian, and of what follows the match if big-endian.
_DECLARED_SIZE_PATTERNS = {
    "avi": re.compile(rb"RIFF(....)", re.S),
    "asf": re.compile(rb".{30,65536}?\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.S),  # File Properties Object
    "matroska": re.compile(rb".{5,128}?\x18\x53\x80\x67\x01(\0.{6})", re.S),  # Segment
    "caf": re.compile(rb"caff.{0,65536}?data(\0.{7})", re.S),
}
# 188 bytes from the sync byte, alone, after a timecode or before a checksum.
_TRANSPORT_PACKET_PATTERNS = [
    re.compile(b"(?:%s)*+" % packet, re.S) for packet in (b"G.{187}", b"....G.{187}", b"G.{191}", b"G.{203}")
]
_CAF_CHUNK_PATTERN = re.compile(rb"[ -~]{4}(.{8})", re.S)
_CAF_HEADER_BYTES, _MAX_CAF_TRAILER_BYTES = 8, 4096
_FRAMED_CODECS = ("mp2", "mp3", "ac3", "eac3")  # Their frames keep a sync word in every container.
_BIG_ENDIAN_FORMATS = ("matroska", "caf")
_UNSIZED_PACKET_FORMATS = (*ELEMENTARY_FORMATS, "wav", "w64", "aiff", "caf", "au")  # A short last packet is normal.


@dataclass(frozen=True)
class PacketScan:
    stream_sizes: Counter[int]  # in bytes, by stream index
    timeline: Timeline
    dropped_items: list[str]  # as `not_kept` texts


def scan_packets(path: Path, container: Any) -> PacketScan:
    """Demux `container`, which was opened from `path`.

    Raises:
        AudioError: if the file ends inside a packet or before its declared end, or another file is appended to it.
    """
    stream_sizes, counter, end_offset = Counter[int](), EpochCounter(container), 0
    last_offset = 0  # The last packet of an elementary format includes the data after it.
    ranges_s: dict[int, tuple[float, float]] = {}  # by epoch index
    last_packets, max_end_s, reached_end = {}, 0.0, False
    for packet in demux_packets(container, container.streams):
        epoch_index = counter.add_packet(packet)
        if not packet.size:
            reached_end = True  # PyAV's flush packets are absent if the demuxer stopped at other data.
            continue
        stream_sizes[packet.stream.index] += packet.size
        last_packets[packet.stream.index] = packet
        end_offset = max(end_offset, (packet.pos or 0) + packet.size)
        last_offset = max(last_offset, packet.pos or 0)
        if packet.pts is not None:
            start_s, end_s = (
                float(pts * packet.time_base) for pts in (packet.pts, packet.pts + (packet.duration or 0))
            )
            max_end_s = max(max_end_s, end_s)
            if packet.stream.index in counter.continuous_indices:
                epoch_start_s, epoch_end_s = ranges_s.get(epoch_index, (start_s, end_s))
                ranges_s[epoch_index] = min(epoch_start_s, start_s), max(epoch_end_s, end_s)

    format_name = get_format_name(container)
    with map_file(path) as content:
        _validate_declared_size(content, format_name)
        if end_offset and not container.streams.attachments:  # An attachment may be a media file.
            start = last_offset + 1 if format_name in ELEMENTARY_FORMATS else end_offset
            if format_name == "mpegts":
                start = _find_transport_stream_end(content, last_offset)
            reject_appended_file(content, start, len(content), detect_frames=not _may_end_with_frames(container))
        dropped_items = [] if reached_end else describe_unread_ranges(content, [(end_offset, len(content))])
        if format_name == "caf":
            dropped_items += _describe_caf_trailer(content, end_offset)
    _validate_declared_duration(container, max_end_s)
    for stream_index, packet in last_packets.items():
        if packet.is_corrupt and format_name not in _UNSIZED_PACKET_FORMATS:
            raise AudioError(f"the file is truncated: the last packet of stream {stream_index} is incomplete")
    return PacketScan(stream_sizes, Timeline.from_epochs(container, counter, list(ranges_s.values())), dropped_items)


def _find_transport_stream_end(content: mmap.mmap, packet_offset: int) -> int:
    """Return the end of the transport packets from `packet_offset`. FFmpeg reports only the size of their payload."""
    matches = (pattern.match(content, packet_offset) for pattern in _TRANSPORT_PACKET_PATTERNS)
    return max(match.end() for match in matches if match)


def _may_end_with_frames(container: Any) -> bool:
    """Return whether the file's own frames may follow the reported end of its packets, as with lacing or PES."""
    format_name = get_format_name(container)
    if format_name in (*ELEMENTARY_FORMATS, "mpegts"):
        return format_name == "mp3"
    codec_names = [stream.codec_context.name for stream in container.streams.audio if stream.codec_context]
    return format_name == "mpeg" or any(name.startswith(_FRAMED_CODECS) for name in codec_names)


def _describe_caf_trailer(content: mmap.mmap, packets_end: int) -> list[str]:
    """Return the `not_kept` text for the bytes after the last chunk. Raise `AudioError` if they may be audio."""
    offset = _CAF_HEADER_BYTES
    while (match := _CAF_CHUNK_PATTERN.match(content, offset)) and match.end() + int.from_bytes(match[1]) <= len(
        content
    ):
        offset = match.end() + int.from_bytes(match[1])
    offset = max(offset, packets_end)  # FFmpeg reads a data chunk of unknown size to the end of the file.
    dropped_items = describe_unread_ranges(content, [(offset, len(content))])
    if dropped_items and len(content) - offset > _MAX_CAF_TRAILER_BYTES:
        raise AudioError(f"the header declares only {offset} of {len(content)} bytes")
    return dropped_items


def _validate_declared_size(content: mmap.mmap, format_name: str) -> None:
    pattern = _DECLARED_SIZE_PATTERNS.get(format_name)
    if not (pattern and (match := pattern.match(content))):
        return
    is_big_endian = format_name in _BIG_ENDIAN_FORMATS
    size = match.end() + int.from_bytes(match[1]) if is_big_endian else int.from_bytes(match[1], "little")
    if len(content) < size and not is_placeholder_size(size):
        raise AudioError(f"the file is truncated to {len(content)} of {size} bytes")


def _validate_declared_duration(container: Any, end_s: float) -> None:
    """For AVI, FFmpeg scales the declared duration by the file size, and reports a placeholder as a duration."""
    if container.duration_estimation_method == "stream" and get_format_name(container) != "avi":
        declared_s = (container.duration or 0) / 1e6
        if end_s < declared_s - _DURATION_TOLERANCE_S:
            raise AudioError(f"the file is corrupt or truncated: it has {end_s:.1f} of {declared_s:.1f} s")
