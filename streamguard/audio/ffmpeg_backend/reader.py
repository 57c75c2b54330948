"""Decodes files with FFmpeg. PyAV is optional, so it is imported on demand."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.channel_layouts import format_layout
from streamguard.audio.ffmpeg_backend.container import (
    ELEMENTARY_FORMATS,
    get_format_name,
    list_video_streams,
    open_container,
)
from streamguard.audio.ffmpeg_backend.packets import PacketScan, scan_packets
from streamguard.audio.ffmpeg_backend.timeline import Timeline
from streamguard.audio.track import BLOCK_LENGTH, BlockConsumer, Encoding, ResultT, TrackScan, describe_format_change
from streamguard.audio.unread_bytes import describe_unread_size
from streamguard.engine.processor import validate_format
from streamguard.errors import AudioError

_PCM_SUBTYPES = {"pcm_u8": "PCM_U8", "pcm_s24": "PCM_24", "pcm_s32": "PCM_32", "pcm_f32": "FLOAT", "pcm_f64": "DOUBLE"}
_EXACT_TIMESTAMP_FORMATS = ("mov", "matroska", "flv", "mpegts", "mpeg", "avi")
_EXACT_TOLERANCE_S, _INEXACT_TOLERANCE_S, _MAX_GAP_S, _MAX_OVERLAP_S = 0.02, 0.2, 3600, 1


@dataclass(frozen=True)
class FileScan(Generic[ResultT]):
    """The output of one decoding pass over a file. The other fields are as in `AudioFile`."""

    track_scans: list[TrackScan[ResultT]]
    timeline: Timeline = field(default_factory=Timeline)
    undecodable_tracks: tuple[str, ...] = ()


@dataclass
class _Repairs:
    """What one decoding pass changed."""

    skipped_size: int = 0  # in bytes
    gap_s: float = 0
    overlap_s: float = 0

    def list_dropped_items(self) -> list[str]:
        items = describe_unread_size(self.skipped_size)
        if self.gap_s:
            items.append(f"the timestamp gaps ({self.gap_s:.2f} s became silence)")
        if self.overlap_s:
            items.append(f"{self.overlap_s:.2f} s of audio with overlapping timestamps")
        return items


def scan_with_ffmpeg(path: Path, consume_blocks: BlockConsumer[ResultT]) -> FileScan[ResultT]:
    """Validate the file's packets, then decode each audio stream once and pass its blocks to `consume_blocks`.

    Raises:
        AudioError: if the file is truncated or corrupt, or has no audio stream with a decoder.
    """
    with open_container(path) as container:
        if not container.streams.audio:
            raise AudioError("the file has no audio stream")
        stream_indices = [stream.index for stream in container.streams.audio if stream.codec_context]
        undecodable_indices = [stream.index for stream in container.streams.audio if not stream.codec_context]
        if not stream_indices:
            raise AudioError(f"FFmpeg has no decoder for stream {undecodable_indices[0]}")
        packet_scan = scan_packets(path, container)
    # An MPEG-TS file may declare streams that it does not contain.
    stream_indices = [index for index in stream_indices if packet_scan.stream_sizes[index]] or stream_indices
    return FileScan(
        [_scan_stream(path, index, packet_scan, consume_blocks) for index in stream_indices],
        packet_scan.timeline,
        tuple(f"audio stream {index}, which has no decoder" for index in undecodable_indices),
    )


def read_channel_layout(path: Path) -> str:
    """Return the layout that the header declares for the first track, which is empty if FFmpeg cannot read it."""
    with suppress(AudioError), open_container(path, headers_only=True) as container:
        return _get_layout(container.streams.audio[0].codec_context)
    return ""


def _get_layout(frame_or_context: Any) -> str:
    return format_layout(channel.name for channel in frame_or_context.layout.channels)


def _scan_stream(
    path: Path, stream_index: int, packet_scan: PacketScan, consume_blocks: BlockConsumer[ResultT]
) -> TrackScan[ResultT]:
    repairs = _Repairs()
    with open_container(path) as container:
        codec = container.streams[stream_index].codec_context.codec
        frames = _decode_frames(container, stream_index, packet_scan.timeline, repairs)
        first_frame = next(frames, None)
        if first_frame is None:
            raise AudioError(f"stream {stream_index} contains no samples")
        sample_rate, channel_count = first_frame.sample_rate, first_frame.layout.nb_channels
        bit_depth, start_s, layout = first_frame.format.bits, first_frame.time or 0, _get_layout(first_frame)
        validate_format(sample_rate, channel_count)
        blocks = _merge_into_blocks(_align_to_timestamps(container, chain([first_frame], frames), repairs))
        result = consume_blocks(blocks, sample_rate, channel_count)

    codec_name = codec.canonical_name
    is_pcm = codec_name.startswith("pcm_")
    if is_pcm or codec.lossless:
        subtype = _PCM_SUBTYPES.get(codec_name[:7], "PCM_16" if bit_depth <= 16 else "PCM_24")
        encoding = Encoding("pcm" if is_pcm else codec_name, sample_rate, channel_count, subtype, None, layout)
    else:
        duration_s = result.sample_count / sample_rate - repairs.gap_s
        bit_rate = round(8 * packet_scan.stream_sizes[stream_index] / duration_s)
        encoding = Encoding(codec_name, sample_rate, channel_count, bit_rate=bit_rate, channel_layout=layout)
    decode = partial(_decode_stream, path, stream_index, packet_scan.timeline)
    dropped_items = [*packet_scan.dropped_items, *repairs.list_dropped_items()]
    return TrackScan(encoding, result, decode, stream_index, start_s, dropped_items)


def _decode_stream(path: Path, stream_index: int, timeline: Timeline) -> Iterator[Floats]:
    with open_container(path) as container:
        frames = _decode_frames(container, stream_index, timeline, _Repairs())
        yield from _merge_into_blocks(_align_to_timestamps(container, frames, _Repairs()))


def _decode_frames(container: Any, stream_index: int, timeline: Timeline, repairs: _Repairs) -> Iterator[Any]:
    """Yield the frames of a stream. Undecodable bytes may precede or follow the audio, but not interrupt it."""
    import av

    sync_word, invalid_packet = None, None  # of the last valid packet; the first invalid one since
    max_packet_size = 0
    for packet in timeline.demux(container, [container.streams[stream_index]]):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            repairs.skipped_size += packet.size
            if sync_word and invalid_packet is None:
                invalid_packet = bytes(packet)
            continue
        if frames and packet.size:
            # Concatenated files have tags between their frames.
            if invalid_packet is not None and not re.search(b"ID3|TAG", invalid_packet):
                raise AudioError(
                    f"the file is corrupt: stream {stream_index} is invalid before {frames[0].time or 0:.1f} s"
                )
            sync_word, invalid_packet = bytes(memoryview(packet)[:2]), None
            max_packet_size = max(max_packet_size, packet.size)
        yield from frames
    if invalid_packet is None:
        return
    is_partial_frame = invalid_packet[:2] == sync_word and len(invalid_packet) < max_packet_size
    if is_partial_frame or get_format_name(container) not in ELEMENTARY_FORMATS:
        raise AudioError(f"the file is corrupt or truncated: the last packet of stream {stream_index} is invalid")


def _align_to_timestamps(container: Any, frames: Iterable[Any], repairs: _Repairs) -> Iterator[Floats]:
    """Yield the samples (samples, channels) of `frames`, with gaps zero-filled.

    Recorders leave gaps and overlaps between timestamps. Overlaps are dropped only to stay in sync with a video.
    """
    import av

    float_converter = av.AudioResampler("flt")
    tolerance_s = _EXACT_TOLERANCE_S if get_format_name(container) in _EXACT_TIMESTAMP_FORMATS else _INEXACT_TOLERANCE_S
    drops_overlaps = bool(list_video_streams(container))
    first_format, expected_time_s, overlap_run_s = None, None, 0.0
    for frame in frames:
        sample_rate = frame.sample_rate
        frame_format = f"{sample_rate} Hz {frame.layout.name}"
        first_format = first_format or frame_format
        if frame_format != first_format:
            raise AudioError(describe_format_change(first_format, frame_format))
        (float_frame,) = float_converter.resample(frame)
        samples = np.array(float_frame.to_ndarray(), np.float32).reshape(float_frame.samples, -1)

        expected_time_s = frame.time if expected_time_s is None else expected_time_s
        gap_s = 0 if frame.time is None else frame.time - expected_time_s  # negative for an overlap
        if gap_s > _MAX_GAP_S:
            raise AudioError(f"the timestamps are corrupt: a gap of {gap_s:.0f} s")
        if gap_s > tolerance_s:
            gap_length = round(gap_s * sample_rate)
            for start in range(0, gap_length, BLOCK_LENGTH):
                yield np.zeros((min(gap_length - start, BLOCK_LENGTH), samples.shape[1]), np.float32)
            repairs.gap_s += gap_length / sample_rate
            expected_time_s += gap_length / sample_rate
        elif gap_s < -tolerance_s and drops_overlaps:
            overlap_length = min(round(-gap_s * sample_rate), len(samples))
            samples = samples[overlap_length:]
            repairs.overlap_s += overlap_length / sample_rate
            overlap_run_s += overlap_length / sample_rate
            if overlap_run_s > _MAX_OVERLAP_S:
                raise AudioError(f"the timestamps are corrupt: they stop rising at {expected_time_s:.1f} s")
        if len(samples):
            overlap_run_s = 0
        yield samples
        if expected_time_s is not None:
            expected_time_s += len(samples) / sample_rate


def _merge_into_blocks(arrays: Iterable[Floats]) -> Iterator[Floats]:
    """Concatenate consecutive `arrays` into blocks of at least `BLOCK_LENGTH` samples, except for the last."""
    buffered_arrays, buffered_length = [], 0
    for array in arrays:
        buffered_arrays.append(array)
        buffered_length += len(array)
        if buffered_length >= BLOCK_LENGTH:
            yield np.concatenate(buffered_arrays)
            buffered_arrays, buffered_length = [], 0
    if buffered_length:
        yield np.concatenate(buffered_arrays)
