"""A part is a byte range of a file that libsndfile decodes completely as a file of its own."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamguard.errors import AudioError


class UnsupportedBySndfileError(AudioError):
    """The file may be valid, but only FFmpeg can read all of it."""


@dataclass(frozen=True)
class Part:
    start: int
    end: int
    sample_count: int | None = None  # None if the part's header declares it
    header: bytes = b""  # replaces the first bytes
    view_size: int | None = None  # the size that libsndfile sees, or None if it can read the file itself from `start`


@dataclass(frozen=True)
class FileStructure:
    """Where the audio of a file is. A parser raises `AudioError` instead if the file is truncated."""

    parts: list[Part]
    unread_ranges: list[tuple[int, int]] = field(default_factory=list)  # (start, end) offsets
    channel_mask: int = 0


class PartView(io.RawIOBase):
    """A part as a read-only file of `view_size` bytes, zero-padded. Slower than a file descriptor."""

    def __init__(self, path: Path, part: Part) -> None:
        self._part, self._offset, self._size = part, 0, part.view_size or 0
        self._file = path.open("rb")

    def close(self) -> None:
        self._file.close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = max(offset + (0, self._offset, self._size)[whence], 0)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        part = self._part
        size = max(min(len(buffer), self._size - self._offset), 0)
        data = part.header[self._offset : self._offset + size]
        file_offset = self._file.seek(part.start + self._offset + len(data))
        data += self._file.read(max(min(size - len(data), part.end - file_offset), 0))
        buffer[:size] = data.ljust(size, b"\0")
        self._offset += size
        return size
