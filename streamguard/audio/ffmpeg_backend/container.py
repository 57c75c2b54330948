"""Opens files with FFmpeg. PyAV is optional, so it is imported on demand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from streamguard.errors import AudioError

FFMPEG_REQUIREMENT = "the media extra (pip install av)"
# Formats whose frames follow each other without an index, so that any bytes may follow the last.
ELEMENTARY_FORMATS = ("mp3", "flac", "aac", "loas", "ac3", "eac3", "dts", "truehd", "amr", "wv", "tta", "ape")
# No playlist format is listed, so an input cannot make FFmpeg open another file or a URL.
_ALLOWED_FORMATS = (
    *ELEMENTARY_FORMATS,
    *("wav", "w64", "aiff", "caf", "au", "voc", "nistsphere", "ircam", "mpc", "mpc8", "tak", "dss"),
    *("mov", "matroska", "ogg", "asf", "avi", "flv", "mpegts", "mpeg", "mxf", "nut", "rm", "dv"),
)


def has_ffmpeg() -> bool:
    """Return whether PyAV is installed, without importing it."""
    return find_spec("av") is not None


@contextmanager
def open_container(path: Path, *, headers_only: bool = False) -> Iterator[Any]:
    """Open `path` as a PyAV input container.

    Args:
        headers_only: probe only one packet. Otherwise FFmpeg searches the samples of a WAV for an embedded codec,
            which takes longer than protecting a short clip.

    Raises:
        AudioError: in place of any FFmpeg error other than an `OSError`, also inside the `with` block.
    """
    import av

    options = {"format_whitelist": ",".join(_ALLOWED_FORMATS)}
    if headers_only:
        options["max_probe_packets"] = "1"
    try:
        with av.open(f"file:{path}", container_options=options) as container:
            yield container
    except av.error.PatchWelcomeError as error:
        raise AudioError("FFmpeg does not support a feature of the file, such as a change of format") from error
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise AudioError(f"the file is corrupt, truncated or not audio ({error.strerror})") from error


def demux_packets(container: Any, streams: Sequence[Any]) -> Iterator[Any]:
    """Yield the packets of `streams`. In an elementary format, they end where other data begins."""
    import av

    format_name = get_format_name(container)
    while True:
        try:
            yield from container.demux(list(streams))
        except av.error.BlockingIOError:
            if format_name == "mpegts":  # This demuxer returns EAGAIN after skipping bytes that contain no packet.
                continue
            raise
        except av.InvalidDataError:
            if format_name not in ELEMENTARY_FORMATS:
                raise
        return


def get_format_name(container: Any) -> str:
    """Return the first of the names of the container's format: "mov" for MP4, and "matroska" for WebM."""
    return str(container.format.name).partition(",")[0]


def list_video_streams(container: Any) -> list[Any]:
    """Return the video streams without the artwork."""
    return [stream for stream in container.streams.video if not is_artwork(stream)]


def is_artwork(stream: Any) -> bool:
    """FFmpeg represents artwork as a video stream with a disposition flag."""
    return stream.type == "video" and bool(stream.disposition & type(stream.disposition).attached_pic)
