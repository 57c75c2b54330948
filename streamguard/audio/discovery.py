"""Lists the entries of a directory, and detects which are audio or video."""

import os
import re
from contextlib import suppress
from pathlib import Path

from streamguard.audio.ffmpeg_backend.container import has_ffmpeg, open_container
from streamguard.audio.formats import CONTAINERS, READ_ONLY_SUFFIXES
from streamguard.audio.unread_bytes import MEDIA_SIGNATURE_PATTERN
from streamguard.errors import AudioError

# Signatures that are too short to be searched for inside a file: ID3, MPEG audio, ADTS, AC-3, MPEG-PS
# and MPEG-TS with 188 or 192 bytes in a packet.
_SHORT_SIGNATURE_PATTERN = re.compile(
    rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]|\x0b\x77|\0\0\x01\xba"
    rb"|(?:G[\0-\x1f\x40-\x5f].{186}){4}|(?:....G[\0-\x1f\x40-\x5f].{186}){4}",
    re.S,
)
_HEADER_BYTES = 1024
_MIN_PROBE_SCORE = 26  # FFmpeg considers a lower score a possible misdetection.


def list_directory_entries(directory: Path) -> list[Path]:
    """Return the sorted files under `directory`, and the directories that are hidden, unreadable or links."""
    entries = []
    for path in directory.iterdir():
        is_searched = path.is_dir() and not (path.name.startswith(".") or path.is_symlink())
        entries += list_directory_entries(path) if is_searched and os.access(path, os.R_OK | os.X_OK) else [path]
    return sorted(entries)


def is_audio_file(path: Path) -> bool:
    """Return whether `path` is not hidden, and has audio according to its content or its suffix.

    The suffix counts so that a corrupt file is reported as an error.
    """
    if path.name.startswith(".") or path.is_dir():
        return False
    if path.suffix.lower() in CONTAINERS or path.suffix.lower() in READ_ONLY_SUFFIXES:
        return True
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if MEDIA_SIGNATURE_PATTERN.match(header):
        return True
    if not has_ffmpeg():
        return bool(_SHORT_SIGNATURE_PATTERN.match(header))
    with suppress(AudioError, OSError), open_container(path, headers_only=True) as container:
        is_detected = container.probe_score >= _MIN_PROBE_SCORE or _SHORT_SIGNATURE_PATTERN.match(header)
        return bool(is_detected)
    return False
