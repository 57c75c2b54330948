"""Writes new audio with the format and metadata of its source file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamguard_kernels.jit import Floats

from streamguard.audio.ffmpeg_backend.container import has_ffmpeg
from streamguard.audio.formats import (
    VIDEO_SUFFIXES,
    Container,
    get_container,
    get_writable_path,
    list_encoding_changes,
    list_layout_changes,
    select_encoding,
)
from streamguard.audio.metadata import ContentType, Metadata
from streamguard.audio.reader import AudioFile
from streamguard.audio.sndfile_backend.writer import find_compression_level, write_with_sndfile
from streamguard.audio.track import Encoding, Track
from streamguard.errors import AudioError

_REMUXED_FORMATS = ("FLAC", "MP3", "OGG")  # libsndfile encodes the audio, then FFmpeg adds the metadata.


def get_default_output_path(path: Path) -> Path:
    """Return `path` with the suffix of the nearest writable format that supports its video and its tracks."""
    default_path = get_writable_path(path)
    if not (has_ffmpeg() and path.is_file()):
        return default_path
    from streamguard.audio.ffmpeg_backend.stream_copy import supports_streams

    # As in `get_writable_path`, an unknown suffix is kept, so that files with one stem do not share an output.
    paths = [default_path, *map(default_path.with_suffix, VIDEO_SUFFIXES)]
    fallback = paths[1]  # Its video is then rejected with the cause, not dropped.
    return next((candidate for candidate in paths if supports_streams(path, get_container(candidate))), fallback)


@dataclass(frozen=True)
class OutputFormat:
    """The container, encodings and metadata of the output for one source file.

    The FFmpeg writer is imported on demand, because PyAV is optional.
    """

    source: AudioFile
    metadata: Metadata
    container: Container
    encodings: tuple[Encoding, ...]  # of the output's tracks
    tracks: tuple[Track, ...]  # the source's tracks at the output's sample rates
    # By track index. In Python 3.11, `cached_property` would serialize all threads on one lock.
    _compression_levels: dict[int, float | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_source(cls, source: AudioFile, output_path: Path, bit_rate: int | None) -> "OutputFormat":
        """Select the format closest to that of `source` for the suffix of `output_path`. Nothing is written.

        Args:
            bit_rate: in bit/s, for a lossy codec. None selects the source's, or else the codec's default.

        Raises:
            UsageError: if the suffix is not that of a writable format.
            AudioError: if that format does not support the tracks, channels or video of `source`.
        """
        container = get_container(output_path)
        metadata = Metadata.from_file(source.path)
        try:
            if container.sndfile_format and len(source.tracks) > 1:
                raise AudioError(f"{output_path.suffix} supports one audio track, got {len(source.tracks)}")
            encodings = tuple(select_encoding(track.encoding, container, bit_rate) for track in source.tracks)
            if metadata.content_counts[ContentType.VIDEO] and container.supports_video:
                from streamguard.audio.ffmpeg_backend.stream_copy import validate_video_copy

                validate_video_copy(source.path, container.muxer)
                source = replace(source, timeline=source.timeline.with_presentation_order(source.path))
        except AudioError as error:
            raise AudioError(f"cannot convert {source.path} to {output_path}: {error}") from error
        tracks = tuple(
            track.with_sample_rate(encoding.sample_rate)
            for track, encoding in zip(source.tracks, encodings, strict=True)
        )
        return cls(source, metadata, container, encodings, tracks)

    def without_metadata(self) -> "OutputFormat":
        """Return a format that copies nothing from the source except its video."""
        return replace(self, metadata=replace(self.metadata, is_preserved=False))

    def write_file(self, path: Path, track_blocks: Sequence[Iterable[Floats]]) -> None:
        """Encode the output to `path`. It may be called repeatedly.

        Args:
            track_blocks: for each of `tracks`, the blocks (samples, channels) that replace it.

        Raises:
            OSError: if encoding or writing fails.
        """
        container, metadata = self.container, self.metadata
        layout = self.encodings[0].channel_layout
        has_metadata = (layout and container.muxer == "flac") or (
            metadata.is_preserved and (metadata.tags or metadata.content_counts)
        )
        if not container.sndfile_format:
            from streamguard.audio.ffmpeg_backend.writer import write_with_ffmpeg

            track_outputs = list(zip(self.tracks, self.encodings, track_blocks, strict=True))
            write_with_ffmpeg(path, container, self.source.path, metadata, self.source.timeline, track_outputs)
        elif has_metadata and metadata.is_complete and container.sndfile_format in _REMUXED_FORMATS:
            from streamguard.audio.ffmpeg_backend.writer import remux_with_metadata

            audio_path = path.with_stem(f"{path.stem}-untagged")
            try:
                self._write_single_track(audio_path, container.sndfile_format, track_blocks[0], {})
                remux_with_metadata(path, container, audio_path, self.source.path, metadata, layout)
            finally:
                audio_path.unlink(missing_ok=True)
        else:
            self._write_single_track(path, container.sndfile_format, track_blocks[0], metadata.get_output_tags())

    def list_dropped_metadata(self, path: Path, output_tracks: Sequence[Track]) -> list[str]:
        """Return what the output at `path` does not preserve of the source, as released `not_kept` texts."""
        encoding_changes = dict.fromkeys(  # Several tracks may have the same change.
            change
            for track, encoding, output in zip(self.source.tracks, self.encodings, output_tracks, strict=True)
            for change in (
                *list_encoding_changes(track.encoding, encoding),
                *list_layout_changes(track.encoding, output.encoding),
            )
        )
        dropped_metadata = self.metadata.list_dropped_items(Metadata.from_file(path))
        return [*self.source.dropped_items, *encoding_changes, *dropped_metadata]

    def _get_compression_level(self, track_index: int) -> float | None:
        """Compute the level once: for Ogg it takes several trial encodes, which depend only on the source."""
        if track_index not in self._compression_levels:
            level = find_compression_level(self.encodings[track_index], self.tracks[track_index])
            self._compression_levels[track_index] = level
        return self._compression_levels[track_index]

    def _write_single_track(
        self, path: Path, sndfile_format: str, blocks: Iterable[Floats], tags: dict[str, str]
    ) -> None:
        encoding, sample_count = self.encodings[0], self.tracks[0].sample_count
        write_with_sndfile(path, sndfile_format, encoding, self._get_compression_level(0), blocks, sample_count, tags)
