"""An array in the role of an audio file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import convert_to_float32
from streamguard.audio.reader import find_audio_files, read_reference_tracks
from streamguard.audio.track import BLOCK_LENGTH, Encoding, SignalStats, Track
from streamguard.errors import AudioError


@dataclass(frozen=True)
class ArrayRecording:
    """It has the attributes of an `AudioFile` that scoring needs. Its string is its name in messages."""

    name: str
    tracks: tuple[Track, ...]
    undecodable_tracks: tuple[str, ...] = ()

    @classmethod
    def from_array(cls, name: str, audio: np.ndarray, sample_rate: int) -> "ArrayRecording":
        """Wrap the result of `validate_array` without a copy. Raises `AudioError` if it is empty."""
        if not len(audio):
            raise AudioError(f"{name} contains no samples")

        def generate_blocks() -> Iterator[Floats]:
            for start in range(0, len(audio), BLOCK_LENGTH):
                yield np.ascontiguousarray(convert_to_float32(audio[start : start + BLOCK_LENGTH]))

        encoding = Encoding("pcm", sample_rate, audio.shape[1])
        return cls(name, (Track(encoding, SignalStats.from_blocks(generate_blocks()), generate_blocks),))

    def __str__(self) -> str:
        return self.name


def expand_directories(sources: Iterable[Path | ArrayRecording]) -> list[Path | ArrayRecording]:
    """Return `sources` with each directory replaced by its audio files."""
    return [item for source in sources for item in (find_audio_files(source) if isinstance(source, Path) else [source])]


def read_source_tracks(source: Path | ArrayRecording) -> tuple[Track, ...]:
    """Return the tracks of a file or an array of reference or enrollment audio."""
    return source.tracks if isinstance(source, ArrayRecording) else read_reference_tracks(source)
