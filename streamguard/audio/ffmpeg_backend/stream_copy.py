"""Copies video and subtitle streams without re-encoding."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import av

from streamguard.audio.ffmpeg_backend.container import get_format_name, list_video_streams, open_container
from streamguard.audio.ffmpeg_backend.timeline import Timeline
from streamguard.audio.formats import Container
from streamguard.errors import AudioError

_QUICKTIME_FORMATS, _FOURCC_FORMATS = ("mov", "mp4"), ("avi", "asf")
_DEFAULT_CODEC_TAGS = {"hevc": "hvc1"}  # Apple's players are reported to reject FFmpeg's default, hev1.


def supports_streams(source_path: Path, container: Container) -> bool:
    """Return whether `container` can hold the video and all audio tracks. True if FFmpeg cannot open the file."""
    with suppress(AudioError, OSError), open_container(source_path, headers_only=True) as source:
        if not list_video_streams(source):
            return len(source.streams.audio) < 2 or not container.sndfile_format
        try:
            validate_video_copy(source_path, container.muxer)
        except AudioError:
            return False
        return container.supports_video
    return True


def validate_video_copy(source_path: Path, muxer: str) -> None:
    """Raise `AudioError` if a video stream of `source_path` cannot be copied into the format `muxer`."""
    with open_container(source_path) as source:
        for stream in list_video_streams(source):
            if not _can_write_header(muxer, partial(add_video_stream, source_stream=stream)):
                raise AudioError(f"the {muxer} format does not support this {stream.codec_context.name} video")


def add_video_stream(output: Any, source_stream: Any) -> Any:
    """Add and return a copy of `source_stream`. Raise `AudioError` if it is not supported."""
    if source_stream.codec_context is None:
        raise AudioError(f"video stream {source_stream.index} has an unknown codec")
    codec_name, muxer = source_stream.codec_context.codec.canonical_name, output.format.name
    if codec_name == "dvvideo":
        raise AudioError(f"video stream {source_stream.index} is DV, whose frames also contain the unprotected audio")
    if not source_stream.codec_context.width:
        raise AudioError(f"video stream {source_stream.index} has no keyframe near its start")
    try:
        stream = output.add_stream_from_template(source_stream, opaque=True)
    except ValueError as error:
        raise AudioError(f"the {muxer} format does not support {codec_name} video") from error
    if source_stream.sample_aspect_ratio:  # The container's value overrides the codec's.
        stream.codec_context.sample_aspect_ratio = source_stream.sample_aspect_ratio
    # PyAV resets the tag, which selects the variant of a codec. Tags are valid only within a family of formats.
    source_format = get_format_name(source_stream.container)
    if any(muxer in family and source_format in family for family in (_QUICKTIME_FORMATS, _FOURCC_FORMATS)):
        tag = source_stream.codec_context.codec_tag
    else:
        tag = _DEFAULT_CODEC_TAGS.get(codec_name) if muxer in _QUICKTIME_FORMATS else None
    if tag and _supports_codec_tag(muxer, source_stream, tag):
        stream.codec_context.codec_tag = tag
    return stream


def copy_packets(source: Any, timeline: Timeline, output_streams: dict[int, Any]) -> Iterator[Any]:
    """Yield the packets of the source streams whose indices are in `output_streams`, reassigned to those streams."""
    if not output_streams:
        return
    min_dts: dict[int, int] = {}  # by stream index
    for packet in timeline.demux(source, [source.streams[index] for index in output_streams]):
        if packet.size:
            if packet.dts is not None and packet.stream.type == "video" and not packet.is_discard:
                # Muxers reject a dts that does not rise, and a pts that is missing or precedes the dts.
                packet.dts = max(packet.dts, min_dts.get(packet.stream.index, packet.dts))
                packet.pts = max(packet.dts, packet.dts if packet.pts is None else packet.pts)
                min_dts[packet.stream.index] = packet.dts + 1
            packet.stream = output_streams[packet.stream.index]
            yield packet


def _supports_codec_tag(muxer: str, source_stream: Any, tag: str) -> bool:
    def add_tagged_stream(output: Any) -> None:
        output.add_stream_from_template(source_stream, opaque=True).codec_context.codec_tag = tag

    return _can_write_header(muxer, add_tagged_stream)


def _can_write_header(muxer: str, add_stream: Callable[[Any], object]) -> bool:
    """A muxer rejects some streams only when it writes the header. An `AudioError` of `add_stream` is raised."""
    try:
        with av.open(io.BytesIO(), "w", muxer) as output:
            add_stream(output)
            output.start_encoding()
    except AudioError:
        raise
    except (av.FFmpegError, ValueError):
        return False
    return True
