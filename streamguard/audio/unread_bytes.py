"""Accounts for the bytes of a file that are not decoded, so that no audio is dropped without a message."""

import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from streamguard.audio.sndfile_backend.mpeg import find_frames
from streamguard.errors import AudioError

# The start of an audio or video file. HEIF and AVIF images share the first box of MP4.
MEDIA_SIGNATURE_PATTERN = re.compile(
    rb"(?:RIF[FX]|RF64|FORM)....(?:WAVE|AVI |AIF[FC])|fLaC[\0\x80]\0\0\x22|OggS\0\x02|FLV\x01[\x01\x04\x05]\0\0\0"
    rb"|\0\0\0.ftyp(?!hei|avi[fs]|m[is]f1|crx)|\x1a\x45\xdf\xa3.{1,8}\x42\x86|\x30\x26\xb2\x75\x8e\x66\xcf\x11"
    rb"|caff\0\x01\0\0desc|\.snd\0\0.{6}\0\0\0[\x01-\x1b]|riff\x2e\x91\xcf\x11|TTA1\x01\0|#!AMR(?:-WB)?\n"
    rb"|wvpk.{5}\x04.{6}\0{4}.{5}[\x08-\x0f\x18-\x1f]",  # only the initial block at sample 0
    re.S,
)
# Streams without a file header: repeated ADTS or AC-3 frame headers, or a PAT or SDT packet of MPEG-TS.
_FRAME_RUN_PATTERN = re.compile(
    rb"(\xff[\xf1\xf9][\x40-\x73])(?>.{4,2048}?\1){7}|\x0b\x77...([\x30-\x47\x80-\x87])(?>.{58,4096}?\x0b\x77...\2){7}"
    rb"|G\x40[\0\x11][\x10-\x1f]\0[\0\x42].{182}(?:.{4})?G",
    re.S,
)
_PADDING_PATTERN = re.compile(rb"\0*+(?:TAG.{125})?\0*+", re.S)  # Both backends read an ID3v1 tag.


@contextmanager
def map_file(path: Path) -> Iterator[mmap.mmap]:
    """Yield the bytes of a non-empty file, without reading them into memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def reject_appended_file(content: mmap.mmap, start: int, end: int, *, detect_frames: bool = True) -> None:
    """Raise `AudioError` if another audio or video file begins between the offsets `start` and `end`.

    Args:
        detect_frames: whether to search for streams without a signature. False if the range may contain frames of
            the file's own stream.
    """
    if match := MEDIA_SIGNATURE_PATTERN.search(content, start, end):
        raise AudioError(f"a second file is appended at byte {match.start()}: split the files there")
    if detect_frames:
        match = _FRAME_RUN_PATTERN.search(content, start, end)
        if (offset := match.start() if match else find_frames(content, start, end)) is not None:
            raise AudioError(f"a second file is appended at byte {offset}, or the file is corrupt before that byte")


def describe_unread_ranges(content: mmap.mmap, ranges: Iterable[tuple[int, int]]) -> list[str]:
    """Return the `not_kept` text for the (start, end) offsets in `ranges`, or none if they hold only padding.

    Raises:
        AudioError: if a range contains another audio or video file.
    """
    size = 0
    for start, end in ranges:
        if start < end and not _PADDING_PATTERN.fullmatch(content, start, end):
            reject_appended_file(content, start, end)
            size += end - start
    return describe_unread_size(size)


def describe_unread_size(size: int) -> list[str]:
    """Return the `not_kept` text for `size` bytes, or none for 0."""
    return [f"{size} bytes that could not be decoded as audio"] if size else []
