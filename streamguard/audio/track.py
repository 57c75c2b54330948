"""An audio track of a file, independent of the backend that decodes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import numpy as np
import soxr
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import pad_or_trim, validate_samples
from streamguard.engine.limiter import compute_true_peak
from streamguard.errors import AudioError

BLOCK_LENGTH = 1 << 16
_TRUE_PEAK_OVERLAP = 64  # samples of the previous block, as context for the interpolation filter


@dataclass(frozen=True)
class SignalStats:
    """The length and levels of a track, over all its channels. Peaks are linear, with full scale 1."""

    sample_count: int
    peak: float
    true_peak: float  # including the peaks between samples
    energy: float  # the sum of the squared samples

    @classmethod
    def from_blocks(cls, blocks: Iterable[Floats]) -> "SignalStats":
        """Measure consecutive `blocks` (samples, channels). Raise `AudioError` if a sample is invalid."""
        sample_count, peak, intersample_peak, energy = 0, 0.0, 0.0, 0.0
        overlap: Floats | None = None
        for block in blocks:
            validate_samples(block)
            sample_count += len(block)
            peak = max(peak, float(np.abs(block).max(initial=0)))
            energy += float(np.square(block).sum(dtype=np.float64))
            if overlap is None:
                overlap = np.zeros((_TRUE_PEAK_OVERLAP, block.shape[1]), np.float32)
            extended_block = np.concatenate([overlap, block])
            intersample_peak = compute_true_peak(extended_block, intersample_peak)
            overlap = extended_block[-_TRUE_PEAK_OVERLAP:]
        if overlap is not None:
            padded_tail = np.pad(overlap, ((0, _TRUE_PEAK_OVERLAP), (0, 0)))
            intersample_peak = compute_true_peak(padded_tail, intersample_peak)
        return cls(sample_count, peak, max(peak, intersample_peak), energy)


@dataclass(frozen=True)
class Encoding:
    """The codec and format of a track."""

    codec: str  # FFmpeg's codec name, or "pcm"
    sample_rate: int
    channel_count: int
    subtype: str = "PCM_16"  # libsndfile's name for the sample format
    bit_rate: int | None = None  # in bit/s; None for a lossless codec
    channel_layout: str = ""  # as in `channel_layouts`


@dataclass(frozen=True, eq=False)
class Track:
    """A validated track. Its samples are decoded on demand, so memory does not grow with its length."""

    encoding: Encoding
    stats: SignalStats
    decode: Callable[[], Iterator[Floats]] = field(repr=False)
    stream_index: int | None = None  # None unless FFmpeg decodes the track
    start_s: float = 0  # the timestamp of the first sample, which keeps the audio in sync with the video

    @property
    def sample_rate(self) -> int:
        return self.encoding.sample_rate

    @property
    def channel_count(self) -> int:
        return self.encoding.channel_count

    @property
    def sample_count(self) -> int:
        return self.stats.sample_count

    @property
    def duration_s(self) -> float:
        return self.sample_count / self.sample_rate

    def read_blocks(self) -> Iterator[Floats]:
        """Decode the track from its start, and yield blocks (samples, channels).

        Raises:
            AudioError: if a sample is invalid, or the length has changed since the file was opened.
        """
        decoded_count = 0
        for block in self.decode():
            validate_samples(block)
            decoded_count += len(block)
            if decoded_count > self.sample_count:
                break
            yield block
        if decoded_count != self.sample_count:
            raise AudioError(
                "the file changed while it was being read: "
                f"expected {self.sample_count} samples, decoded {decoded_count}"
            )

    def with_sample_rate(self, sample_rate: int) -> "Track":
        """Return a track that resamples this one as it is read. Its peaks are not measured again."""
        if sample_rate == self.sample_rate:
            return self
        sample_count = count_resampled_samples(self.sample_count, self.sample_rate, sample_rate)

        def generate_resampled_blocks() -> Iterator[Floats]:
            resampler = soxr.ResampleStream(self.sample_rate, sample_rate, self.channel_count)
            remaining_count = sample_count
            for block in self.read_blocks():
                resampled_block = resampler.resample_chunk(block)[:remaining_count]
                if len(resampled_block):
                    remaining_count -= len(resampled_block)
                    yield resampled_block
            tail = resampler.resample_chunk(np.zeros((0, self.channel_count), np.float32), last=True)
            yield pad_or_trim(tail, remaining_count)

        energy = self.stats.energy * sample_rate / self.sample_rate
        return replace(
            self,
            encoding=replace(self.encoding, sample_rate=sample_rate),
            stats=replace(self.stats, sample_count=sample_count, energy=energy),
            decode=generate_resampled_blocks,
        )


def count_resampled_samples(sample_count: int, sample_rate: int, target_sample_rate: int) -> int:
    """Return the length of a track after resampling, which is at least 1."""
    return max(round(sample_count * target_sample_rate / sample_rate), 1)


def describe_format_change(first_format: str, later_format: str) -> str:
    """Return the error message for a track whose sample rate or channels change."""
    return f"the sample rate or channels change mid-stream from {first_format} to {later_format}: split the file there"


class ScanResult(Protocol):
    """What a `BlockConsumer` returns. The backend compares `sample_count` with the file's header."""

    @property
    def sample_count(self) -> int: ...


ResultT = TypeVar("ResultT", bound=ScanResult)
# Called with (blocks, sample_rate, channel_count). It must exhaust the blocks and validate their samples.
BlockConsumer = Callable[[Iterator[Floats], int, int], ResultT]


@dataclass(frozen=True)
class TrackScan(Generic[ResultT]):
    """The output of a backend's one decoding pass over a track. Fields with the same name are as in `Track`."""

    encoding: Encoding
    result: ResultT  # of the `BlockConsumer`
    decode: Callable[[], Iterator[Floats]]
    stream_index: int | None = None
    start_s: float = 0
    dropped_items: Sequence[str] = ()  # what was not decoded, as `not_kept` texts
