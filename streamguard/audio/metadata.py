"""The content of a file other than its audio: tags, chapters, artwork, video and other streams."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from streamguard.audio.ffmpeg_backend.container import (
    FFMPEG_REQUIREMENT,
    has_ffmpeg,
    is_artwork,
    open_container,
)
from streamguard.audio.location_tags import is_location_tag
from streamguard.audio.sndfile_backend.reader import read_basic_tags
from streamguard.errors import AudioError

# These tags hold a file, which would bypass the sanitization of artwork.
_EMBEDDED_FILE_KEY_PATTERN = re.compile(r"metadata_block_picture|coverart(mime)?", re.I)
# MP4 and MOV store a track's name as that of its handler, for which muxers write these defaults.
_DEFAULT_HANDLER_PATTERN = re.compile(r"handler|^core media|^iso media|^(sound|video)handle$", re.I)
_SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")
# These tags describe the source's encoding, and would be wrong for the output.
_ENCODING_KEY_PATTERN = re.compile(
    r"encoder|software|major_brand|minor_version|compatible_brands|handler_name|vendor_id|duration|tlen|itunsmpb"
    r"|(bps|number_of_\w+|_statistics_\w+)(-\w+)?",
    re.I,
)


class ContentType(Enum):
    """The type of a stream or a chapter."""

    AUDIO = auto()
    VIDEO = auto()
    ARTWORK = auto()
    SUBTITLE = auto()
    ATTACHMENT = auto()
    DATA = auto()
    CHAPTER = auto()


_STREAM_CONTENT_TYPES = {  # by FFmpeg's stream type
    "audio": ContentType.AUDIO,
    "video": ContentType.VIDEO,
    "subtitle": ContentType.SUBTITLE,
    "attachment": ContentType.ATTACHMENT,
}
_TRACK_CONTENT_TYPES = (ContentType.AUDIO, ContentType.VIDEO, ContentType.SUBTITLE)
_DISPLAY_NAMES = {  # These are released values of the JSON key `not_kept`.
    ContentType.VIDEO: "the picture",
    ContentType.ARTWORK: "artwork",
    ContentType.SUBTITLE: "subtitles",
    ContentType.ATTACHMENT: "attachments",
    ContentType.DATA: "data tracks",
    ContentType.CHAPTER: "chapters",
}


def get_content_type(stream: Any) -> ContentType:
    """Return the type of a PyAV stream."""
    if is_artwork(stream):
        return ContentType.ARTWORK
    return _STREAM_CONTENT_TYPES.get(stream.type, ContentType.DATA)


def sanitize_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return `tags` without those that contain a location or a file, or describe the source's encoding."""
    return {
        key: value
        for key, value in _select_descriptive_tags(tags).items()
        if not (is_location_tag(key, value) or _EMBEDDED_FILE_KEY_PATTERN.fullmatch(key))
    }


def get_stream_tags(stream: Any) -> dict[str, str]:
    """Return the tags of a PyAV stream, with its name as "title" in every format."""
    tags = dict(stream.metadata)
    handler_name = next((value for key, value in tags.items() if key.lower() == "handler_name"), "")
    name = tags.pop("name", "") or ("" if _DEFAULT_HANDLER_PATTERN.search(handler_name) else handler_name.strip())
    return {"title": name} | tags if name else tags


@dataclass(frozen=True)
class Metadata:
    """The tags of a file, and an inventory of its other non-audio content."""

    tags: dict[str, str]  # without those that describe the encoding
    content_counts: Counter[ContentType] = field(default_factory=Counter)
    stream_tags: tuple[tuple[str, str], ...] = ()  # (key, value) of the audio, video and subtitle streams
    is_complete: bool = True  # False if only libsndfile could read the file
    is_preserved: bool = True  # False if only the video is to be copied to the output

    @classmethod
    def from_file(cls, path: Path) -> "Metadata":
        """Read the metadata with FFmpeg if possible, or else the basic tags with libsndfile."""
        if has_ffmpeg():
            # Some WAV files open only in libsndfile.
            with suppress(AudioError), open_container(path, headers_only=True) as container:
                return cls._from_container(container)
        return cls(_select_descriptive_tags(read_basic_tags(path)), is_complete=False)

    @classmethod
    def _from_container(cls, container: Any) -> "Metadata":
        streams = [stream for stream in container.streams if get_content_type(stream) in _TRACK_CONTENT_TYPES]
        stream_tags = [_select_descriptive_tags(get_stream_tags(stream)) for stream in streams]
        # In Ogg, the tags of the first audio stream are those of the file.
        is_ogg = container.format.name == "ogg" and container.streams.audio
        file_tags = stream_tags.pop(streams.index(container.streams.audio[0])) if is_ogg else {}
        return cls(
            file_tags | _select_descriptive_tags(container.metadata),
            _count_content(container),
            tuple(item for tags in stream_tags for item in tags.items()),
        )

    def get_output_tags(self) -> dict[str, str]:
        """Return the file-level tags to write to the output."""
        return sanitize_tags(self.tags) if self.is_preserved else {}

    def list_dropped_items(self, output: "Metadata") -> list[str]:
        """Return the items that `output` lacks, as released `not_kept` texts.

        Tags are compared by value, because their keys differ between formats.
        """
        dropped_items = [_DISPLAY_NAMES[content_type] for content_type in self.content_counts - output.content_counts]
        output_values = {*output.tags.values(), *(value for _, value in output.stream_tags)}
        dropped_tags = {key: value for key, value in self.tags.items() if value not in output_values}
        dropped_stream_tags = [(key, value) for key, value in self.stream_tags if value not in output_values]
        if names := [value for key, value in dropped_stream_tags if key == "title" and not is_location_tag(key, value)]:
            dropped_items.append(f"the track names {', '.join(dict.fromkeys(names))}")
        if keys := [key for key, value in dropped_tags.items() if not is_location_tag(key, value)]:
            dropped_items.append(f"the tags {', '.join(keys)}")
        if any(is_location_tag(*tag) for tag in (*dropped_tags.items(), *dropped_stream_tags)):
            dropped_items.append("the location (on purpose)")
        if self.is_preserved and not (self.is_complete or has_ffmpeg()):
            dropped_items.append(f"any artwork, chapters and less common tags, which need {FFMPEG_REQUIREMENT}")
        return dropped_items


def _count_content(container: Any) -> Counter[ContentType]:
    counts = Counter(map(get_content_type, container.streams))
    del counts[ContentType.AUDIO]
    if chapter_count := len(container.chapters()):
        counts[ContentType.CHAPTER] = chapter_count
        if container.format.name.startswith("mov"):  # This format stores its chapters in a data stream.
            counts -= Counter([ContentType.DATA])
    return counts


def _select_descriptive_tags(tags: dict[str, str]) -> dict[str, str]:
    return {
        _repair_text(key): _repair_text(value)
        for key, value in tags.items()
        if value and not _ENCODING_KEY_PATTERN.fullmatch(key)
    }


def _repair_text(text: str) -> str:
    """PyAV escapes the bytes of a tag that is not UTF-8. Such tags are mostly Latin-1, or its Windows superset."""
    if not _SURROGATE_PATTERN.search(text):
        return text
    return text.encode(errors="surrogateescape").decode("cp1252", "replace")
