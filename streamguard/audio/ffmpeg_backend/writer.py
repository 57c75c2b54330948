"""Muxes new audio with the source's video, subtitles, artwork, chapters and tags, through FFmpeg."""

import base64
import heapq
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import quantize_samples
from streamguard.audio.artwork import sanitize_image
from streamguard.audio.ffmpeg_backend.container import list_video_streams, open_container
from streamguard.audio.ffmpeg_backend.stream_copy import add_video_stream, copy_packets
from streamguard.audio.ffmpeg_backend.timeline import Timeline
from streamguard.audio.formats import INTEGER_BIT_DEPTHS, Container
from streamguard.audio.metadata import ContentType, Metadata, get_content_type, get_stream_tags, sanitize_tags
from streamguard.audio.track import Encoding, Track

_ENCODER_NAMES = {"mp3": "libmp3lame", "opus": "libopus"}
_PCM_SAMPLE_FORMATS = {"PCM_16": "s16", "PCM_24": "s24", "PCM_32": "s32", "FLOAT": "f32", "DOUBLE": "f64"}
_CHANNEL_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
# In AAC, "quad" needs a program config element, which many players do not support.
_AAC_CHANNEL_LAYOUTS = _CHANNEL_LAYOUTS | {4: "4.0"}
_MUXER_OPTIONS = {"mp4": {"movflags": "+faststart"}, "mp3": {"id3v2_version": "3"}}  # for player compatibility
_IMAGE_FORMATS = {"mjpeg": "jpeg", "png": "png"}  # by codec name
_FRONT_COVER_PICTURE_TYPE = 3
_MAX_FRAME_LENGTH = 1 << 14


def write_with_ffmpeg(
    path: Path,
    container: Container,
    source_path: Path,
    metadata: Metadata,
    timeline: Timeline,
    track_outputs: Sequence[tuple[Track, Encoding, Iterable[Floats]]],
) -> None:
    """Encode new audio to `path`, and copy the other content of `source_path`.

    Args:
        track_outputs: for each source track, that track, its output encoding and the blocks (samples, channels)
            that replace it.

    Raises:
        OSError: if encoding or writing fails.
    """
    with _open_muxer(path, container, source_path, metadata, timeline) as (output, source, packet_iterators):
        for track, encoding, blocks in track_outputs:
            stream = _add_audio_stream(output, encoding)
            if source is not None and track.stream_index is not None:
                _copy_stream_metadata(stream, source.streams[track.stream_index], copy_tags=metadata.is_preserved)
            start_pts = round(track.start_s * encoding.sample_rate)
            packet_iterators.append(_encode_blocks(stream, encoding, blocks, start_pts))


def remux_with_metadata(
    path: Path, container: Container, audio_path: Path, source_path: Path, metadata: Metadata, channel_layout: str
) -> None:
    """Copy the audio of `audio_path` to `path` without re-encoding, and add the metadata of `source_path`."""
    with (
        open_container(audio_path) as audio_input,
        _open_muxer(path, container, source_path, metadata, Timeline()) as (output, _, packet_iterators),
    ):
        input_stream = audio_input.streams[0]
        output_stream = output.add_stream_from_template(input_stream, opaque=True)
        if channel_layout and container.muxer == "flac":
            output_stream.codec_context.layout = channel_layout  # The muxer writes it as a tag.
        packets = copy_packets(audio_input, Timeline(), {0: output_stream})
        if input_stream.codec_context.codec.canonical_name == "vorbis":
            packets = _clamp_packet_durations(packets, input_stream)
        packet_iterators.append(packets)


@contextmanager
def _open_muxer(
    path: Path, container: Container, source_path: Path, metadata: Metadata, timeline: Timeline
) -> Iterator[tuple[Any, Any, list[Iterator[Any]]]]:
    """Yield the output container, the source container (None if FFmpeg cannot open it) and an empty list.

    The caller adds the audio streams to the output, and an iterator of packets for each to the list. On exit, these
    are interleaved with the content that is copied from the source.
    """
    with ExitStack() as stack:
        source = stack.enter_context(open_container(source_path)) if metadata.is_complete else None
        copies_streams = source is not None and container.supports_video
        options = _get_muxer_options(container)
        try:
            with av.open(f"file:{path}", "w", container.muxer, container_options=options) as output:
                output.metadata.update(metadata.get_output_tags())
                packet_iterators: list[Iterator[Any]] = []
                copied_streams: dict[int, Any] = {}
                for stream in list_video_streams(source) if copies_streams else ():
                    copied_streams[stream.index] = add_video_stream(output, stream)
                    _copy_stream_metadata(copied_streams[stream.index], stream, copy_tags=metadata.is_preserved)

                yield output, source, packet_iterators

                if copies_streams:
                    if metadata.is_preserved:
                        copied_streams |= _add_subtitle_streams(output, source)
                    packet_iterators.append(copy_packets(source, timeline, copied_streams))
                if source is not None and metadata.is_preserved:
                    _add_chapters(output, container, source.chapters())
                    has_artwork = metadata.content_counts[ContentType.ARTWORK] > 0
                    output.mux(_add_artwork(output, container, source_path) if has_artwork else [])
                for packet in heapq.merge(*packet_iterators, key=_get_packet_time):
                    output.mux(packet)
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error


def _get_muxer_options(container: Container) -> dict[str, str]:
    is_m4a = container.muxer == "mp4" and not container.supports_video
    return _MUXER_OPTIONS.get(container.muxer, {}) | ({"brand": "M4A "} if is_m4a else {})


def _get_packet_time(packet: Any) -> Any:
    return (packet.dts or packet.pts or 0) * packet.time_base


def _add_subtitle_streams(output: Any, source: Any) -> dict[int, Any]:
    """Add the subtitle streams that `output` supports, and return them by source stream index.

    Data streams and attachments must never be copied: they may contain a location or unprotected speech.
    """
    output_streams = {}
    for stream in source.streams.subtitles:
        with suppress(ValueError):  # Dropped streams are reported after writing.
            if stream.codec_context:
                output_streams[stream.index] = output.add_stream_from_template(stream, opaque=True)
                _copy_stream_metadata(output_streams[stream.index], stream)
    return output_streams


def _copy_stream_metadata(output_stream: Any, source_stream: Any, *, copy_tags: bool = True) -> None:
    tags = sanitize_tags(get_stream_tags(source_stream)) if copy_tags else {}
    if "title" in tags and output_stream.container.format.name in ("mov", "mp4"):
        tags["handler_name"] = tags["title"]  # Players differ in which of the two they show.
    output_stream.metadata.clear()
    output_stream.metadata.update(tags)
    output_stream.disposition = source_stream.disposition


def _add_chapters(output: Any, container: Container, chapters: list[Any]) -> None:
    if container.sndfile_format not in ("FLAC", "OGG"):
        output.set_chapters([chapter | {"metadata": sanitize_tags(chapter["metadata"])} for chapter in chapters])
        return
    # FFmpeg reads chapters from these tags, but it writes none to FLAC and rounds their times incorrectly in Ogg.
    for index, chapter in enumerate(chapters):
        minutes, seconds = divmod(float(chapter["start"] * chapter["time_base"]), 60)
        output.metadata[f"CHAPTER{index:03}"] = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
        output.metadata[f"CHAPTER{index:03}NAME"] = sanitize_tags(chapter["metadata"]).get("title", "")


def _add_artwork(output: Any, container: Container, source_path: Path) -> list[Any]:
    """Add the source's sanitized artwork to `output`. Return the packets that must be muxed before all others."""
    output_packets = []
    with open_container(source_path) as source:
        for source_packet in _read_artwork_packets(source):
            source_stream = source_packet.stream
            image_format = _IMAGE_FORMATS.get(source_stream.codec_context and source_stream.codec_context.name)
            if image_format is None or container.muxer in ("webm", "mov", "asf"):
                continue
            image = sanitize_image(bytes(source_packet), image_format)
            if not image:
                continue
            mime_type = f"image/{image_format}"
            if container.sndfile_format == "OGG":
                output.metadata.setdefault("METADATA_BLOCK_PICTURE", _encode_picture_block(image, mime_type))
            elif container.muxer == "matroska":
                output.add_attachment(f"cover{source_stream.index}.{image_format}", mime_type, image)
            else:
                output_stream = output.add_stream_from_template(source_stream, opaque=True)
                _copy_stream_metadata(output_stream, source_stream)
                packet = av.Packet(image)
                packet.stream = output_stream
                packet.pts = packet.dts = 0
                packet.is_keyframe = True
                output_packets.append(packet)
    return output_packets


def _encode_picture_block(image: bytes, mime_type: str) -> str:
    """Return a FLAC picture block in Base64, with an empty description and zero dimensions."""
    mime_bytes = mime_type.encode()
    header_format = f">II{len(mime_bytes)}s20xI"
    header = struct.pack(header_format, _FRONT_COVER_PICTURE_TYPE, len(mime_bytes), mime_bytes, len(image))
    return base64.b64encode(header + image).decode()


def _read_artwork_packets(source: Any) -> list[Any]:
    """Return the one packet of each artwork stream."""
    streams = [stream for stream in source.streams if get_content_type(stream) is ContentType.ARTWORK]
    return [packet for _, packet in zip(streams, source.demux(streams), strict=False)]


def _clamp_packet_durations(packets: Iterable[Any], input_stream: Any) -> Iterator[Any]:
    """Make no packet end after `input_stream`. FFmpeg would extend the last Vorbis packet to its full length."""
    for packet in packets:
        packet.duration = min(packet.duration, input_stream.duration - packet.pts)
        yield packet


def _add_audio_stream(output: Any, encoding: Encoding) -> Any:
    if encoding.codec == "pcm":
        encoder_name = f"pcm_{_PCM_SAMPLE_FORMATS[encoding.subtype]}le"
    else:
        encoder_name = _ENCODER_NAMES.get(encoding.codec, encoding.codec)
    stream = output.add_stream(encoder_name, rate=encoding.sample_rate, layout=_select_layout(encoder_name, encoding))
    context = stream.codec_context
    format_names = [sample_format.name for sample_format in context.codec.audio_formats]
    if encoding.bit_rate:
        context.bit_rate = encoding.bit_rate
        context.format = next(name for name in format_names if name.startswith("flt"))
    elif encoding.codec != "pcm":
        is_16_bit = encoding.subtype == "PCM_16"
        context.format = next(name for name in format_names if name.startswith("s16") == is_16_bit)
    return stream


def _select_layout(encoder_name: str, encoding: Encoding) -> str:
    """Return the source's channel layout if the encoder supports it, or else the default for the channel count."""
    if encoding.channel_layout:
        context: Any = av.CodecContext.create(encoder_name, "w")
        context.sample_rate, context.layout = encoding.sample_rate, encoding.channel_layout
        context.format = context.codec.audio_formats[0]
        with suppress(av.FFmpegError):
            context.open()
            return encoding.channel_layout
    return (_AAC_CHANNEL_LAYOUTS if encoding.codec == "aac" else _CHANNEL_LAYOUTS)[encoding.channel_count]


def _encode_blocks(stream: Any, encoding: Encoding, blocks: Iterable[Floats], start_pts: int) -> Iterator[Any]:
    """Yield the packets of `blocks` (samples, channels). `start_pts` is in samples."""
    bit_depth = None if encoding.bit_rate else INTEGER_BIT_DEPTHS.get(encoding.subtype)
    sample_format = "s32" if bit_depth else "flt"
    pts = start_pts
    if encoding.codec == "wmav2":  # The decoder discards the first frame.
        stream.codec_context.open(strict=False)
        pts -= stream.codec_context.frame_size
        blocks = chain([np.zeros((start_pts - pts, encoding.channel_count), np.float32)], blocks)
    for block in blocks:
        for start in range(0, len(block), _MAX_FRAME_LENGTH):
            samples = block[start : start + _MAX_FRAME_LENGTH]
            converted = quantize_samples(samples, bit_depth) if bit_depth else samples
            interleaved = np.ascontiguousarray(converted).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, sample_format, stream.codec_context.layout.name)
            frame.sample_rate = encoding.sample_rate
            frame.time_base = Fraction(1, encoding.sample_rate)
            frame.pts = pts
            pts += len(samples)
            yield from stream.encode(frame)
    yield from stream.encode(None)
