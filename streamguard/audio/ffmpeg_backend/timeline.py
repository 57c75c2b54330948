"""Demuxes packets with timestamps that rise, and that keep the streams of a file in sync."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from streamguard.audio.ffmpeg_backend.container import (
    demux_packets,
    get_format_name,
    list_video_streams,
    open_container,
)
from streamguard.errors import AudioError

_CLOCK_FORMATS = ("mpegts", "mpeg")  # Their timestamps are clock readings, with an arbitrary origin.
_MAX_BACKWARD_STEP_S, _MAX_CLOCK_STEP_S = 0.5, 10
_DECODE_TIME_FORMATS = ("avi", "asf")  # They store no presentation timestamps.
_FREELY_REORDERED_CODECS = ("h264", "hevc")  # For other codecs, FFmpeg derives the order from the frame types.


class EpochCounter:
    """An epoch is a range of packets without a timestamp discontinuity. Joined recordings have one each."""

    def __init__(self, container: Any) -> None:
        self._max_step_s = _MAX_CLOCK_STEP_S if get_format_name(container) in _CLOCK_FORMATS else math.inf
        self._previous_times_s: dict[int, float] = {}
        self.continuous_indices = {
            stream.index for stream in (*container.streams.audio, *list_video_streams(container))
        }
        self.indices = Counter[int]()  # of the current epoch, by stream index

    def add_packet(self, packet: Any) -> int:
        """Return the index of the epoch of `packet`, the next of its stream."""
        stream_index = packet.stream.index
        if stream_index not in self.continuous_indices:  # Sparse streams have long steps within an epoch.
            return max(self.indices.values(), default=0)
        if packet.dts is not None and not packet.is_discard:  # An edit list steps back to a keyframe.
            time_s = float(min(packet.dts, packet.dts if packet.pts is None else packet.pts) * packet.time_base)
            step_s = time_s - self._previous_times_s.get(stream_index, time_s)
            self._previous_times_s[stream_index] = time_s
            self.indices[stream_index] += not -_MAX_BACKWARD_STEP_S <= step_s <= self._max_step_s
        return self.indices[stream_index]


@dataclass(frozen=True)
class Timeline:
    """The corrections to the timestamps of one file."""

    epoch_offsets_s: Sequence[float] = (0,)
    video_pts: dict[int, dict[int, int]] = field(default_factory=dict)  # by stream index, then by dts

    @classmethod
    def from_epochs(cls, container: Any, counter: EpochCounter, ranges_s: Sequence[tuple[float, float]]) -> "Timeline":
        """Place the epochs, whose (start, end) times are `ranges_s`, one after another.

        Raises:
            AudioError: if the streams do not share their discontinuities, so that they cannot be kept in sync.
        """
        if len(set(counter.indices.values())) > 1:
            stream_index = counter.indices.most_common(1)[0][0]
            raise AudioError(f"the timestamps of stream {stream_index} are discontinuous, unlike those of the others")
        offsets_s = []
        end_s = ranges_s[0][0] if ranges_s and get_format_name(container) not in _CLOCK_FORMATS else 0
        for epoch_start_s, epoch_end_s in ranges_s:
            offsets_s.append(end_s - epoch_start_s)
            end_s += epoch_end_s - epoch_start_s
        return cls(offsets_s or (0,))

    def with_presentation_order(self, path: Path) -> "Timeline":
        """Return a timeline that also has the presentation timestamps of video that is stored without them."""
        with open_container(path) as container:
            stream_indices = [
                stream.index
                for stream in list_video_streams(container)
                if get_format_name(container) in _DECODE_TIME_FORMATS
                and stream.codec_context.name in _FREELY_REORDERED_CODECS
                and stream.codec_context.has_b_frames
            ]
        return replace(self, video_pts={index: _compute_video_pts(path, index) for index in stream_indices})

    def demux(self, container: Any, streams: Sequence[Any]) -> Iterator[Any]:
        """Yield the packets of `streams` with corrected timestamps, and then an empty packet for each."""
        counter = EpochCounter(container)
        # Matroska stores no dts, and FFmpeg derives wrong ones after a discontinuity. A muxer derives them again.
        has_valid_dts = len(self.epoch_offsets_s) == 1 or get_format_name(container) != "matroska"
        for packet in demux_packets(container, streams):
            epoch_index = min(counter.add_packet(packet), len(self.epoch_offsets_s) - 1)
            if packet.size:
                pts = self.video_pts.get(packet.stream.index, {}).get(packet.dts, packet.pts)
                offset = round(self.epoch_offsets_s[epoch_index] / float(packet.time_base))
                dts = packet.dts if has_valid_dts else None
                packet.pts, packet.dts = (None if value is None else value + offset for value in (pts, dts))
            yield packet


def _compute_video_pts(path: Path, stream_index: int) -> dict[int, int]:
    """Return the pts for each dts, from the order in which the decoder outputs the frames.

    FFmpeg's dts2pts filter needs no decoding, but gives the last frames of a stream wrong timestamps.
    """
    with open_container(path) as container:
        stream = container.streams[stream_index]
        stream.codec_context.options = {"skip_loop_filter": "all", "skip_idct": "all"}  # The pixels are not used.
        presented_dts = []
        for packet in container.demux(stream):
            packet.pts = packet.dts
            presented_dts += [frame.pts for frame in packet.decode() if frame.pts is not None]
    times = dict(zip(presented_dts, sorted(presented_dts), strict=True))
    delay = max((dts - time for dts, time in times.items()), default=0)  # No frame is presented before it is decoded.
    return {dts: time + delay for dts, time in times.items()}
