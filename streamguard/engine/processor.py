"""The contract of a block processor, and its hosts. tests/engine/test_conformance.py enforces the contract."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats
from streamguard_kernels.level import zero_samples_above

from streamguard.engine.arguments import describe_value, validate_integer
from streamguard.errors import AudioError, UsageError

MIN_SAMPLE_RATE = 8_000
MAX_SAMPLE_RATE = 192_000
MAX_CHANNEL_COUNT = 8
MAX_SAMPLE_MAGNITUDE = 1e4  # +80 dBFS: above any real signal, and its power still fits a float32.
_INT16_FULL_SCALE = np.float32(32768)


def validate_format(sample_rate: int, channel_count: int) -> None:
    """Raise AudioError if the sample rate or the channel count is unsupported."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise AudioError(f"the sample rate is {sample_rate} Hz; the limits are {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE}")
    if not 1 <= channel_count <= MAX_CHANNEL_COUNT:
        raise AudioError(f"the audio has {channel_count} channels; the limits are 1 and {MAX_CHANNEL_COUNT}")


def zero_invalid_samples(audio: Floats) -> Floats:
    """Return a contiguous float32 copy, with 0 for each sample that is NaN or exceeds `MAX_SAMPLE_MAGNITUDE`."""
    if audio.dtype == np.float32:
        output = np.array(audio, order="C")
    else:
        with np.errstate(over="ignore"):  # An overflow gives infinity, which is invalid too.
            output = np.array(audio, np.float32, order="C")
    zero_samples_above(output.ravel(), MAX_SAMPLE_MAGNITUDE)
    return output


class Processor(ABC):
    """Maps blocks of audio to blocks of the same shape, delayed by `latency_samples`.

    The output does not depend on the block sizes. A failure produces silence or an exception, never the
    unprocessed input.

    An instance holds the state of one stream, so call its methods from one thread at a time, which need not always be
    the same thread. Different instances may run concurrently.
    """

    latency_samples: int
    """The exact delay. Set by `prepare` and constant from then on."""

    _max_frames = 0
    _channels = 0

    def prepare(self, sample_rate: int, max_frames: int, channels: int = 1) -> None:
        """Allocate, compile and warm up. This is slow: call it before the stream starts, not on the audio thread.

        Args:
            sample_rate: In Hz, from 8,000 to 192,000.
            max_frames: The maximum block length, in samples per channel.
            channels: The channel count, from 1 to 8.

        Raises:
            AudioError: `sample_rate` or `channels` is out of range.
            UsageError: An argument is not an integer, or `max_frames` is less than 1.
        """
        sample_rate = validate_integer("sample_rate", sample_rate)
        max_frames, channels = validate_integer("max_frames", max_frames), validate_integer("channels", channels)
        validate_format(sample_rate, channels)
        if max_frames < 1:
            raise UsageError(f"max_frames must be at least 1, got {max_frames}")
        self._max_frames, self._channels = max_frames, channels
        self._prepare(sample_rate, max_frames, channels)
        self.reset()
        self._warm_up()

    @overload
    def process(self, block: NDArray[np.floating[Any]]) -> Floats: ...

    @overload
    def process(self, block: NDArray[np.int16]) -> NDArray[np.int16]: ...

    def process(self, block: np.ndarray) -> np.ndarray:
        """Process one block, and return a new array of the same shape: int16 for int16, and float32 for floats.

        Args:
            block: Floats with full scale 1, or int16, of shape (samples, channels), or (samples,) for mono, with at
                most `max_frames` samples. NaN, infinite and extremely large samples are treated as silence.

        Raises:
            UsageError: `prepare` has not been called.
            AudioError: `block` has the wrong shape or type.
        """
        self._require_prepared("process")
        if not isinstance(block, np.ndarray):
            advice = ". For PCM bytes, use numpy.frombuffer" if isinstance(block, bytes | bytearray) else ""
            raise AudioError(f"block must be a numpy array, got {type(block).__name__}{advice}")
        audio = block[:, None] if block.ndim == 1 else block
        is_float = block.dtype.kind == "f"
        has_valid_shape = audio.shape[1:] == (self._channels,) and len(audio) <= self._max_frames
        if not (has_valid_shape and (is_float or block.dtype == np.int16)):
            raise AudioError(
                f"expected floats or int16 of shape (at most {self._max_frames}, {self._channels}), "
                f"got {block.dtype} of shape {block.shape}"
            )
        if is_float:
            return self._process(zero_invalid_samples(audio)).reshape(block.shape)
        output = np.rint(self._process(np.ascontiguousarray(audio / _INT16_FULL_SCALE)) * _INT16_FULL_SCALE)
        return np.asarray(np.minimum(np.maximum(output, -32768), 32767), np.int16).reshape(block.shape)

    def _require_prepared(self, method_name: str) -> None:
        if not self._max_frames:
            raise UsageError(f"call prepare() before {method_name}()")

    def _warm_up(self) -> None:
        """Process silence until the output starts, so that every kernel is compiled, and reset."""
        for _ in range(self.latency_samples // self._max_frames + 1):
            self.process(np.zeros((self._max_frames, self._channels), np.float32))
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Clear the signal state and keep the configuration. Call it only after `prepare`."""

    @abstractmethod
    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        """Allocate buffers, and set `latency_samples`."""

    @abstractmethod
    def _process(self, audio: Floats) -> Floats:
        """Map finite, contiguous float32 of shape (samples, channels) to a new array with the same properties."""


class _FunctionProcessor(Processor):
    """Adapts a plain callable in a `Chain`, which validates its result."""

    latency_samples = 0

    def __init__(self, function: Callable[[Floats], Floats]) -> None:
        if isinstance(function, type) or not callable(function):
            raise UsageError(f"a stage must be a Processor instance or a function, got {describe_value(function)}")
        self._function = function

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        pass

    def _warm_up(self) -> None:
        """The function may have state that cannot be reset, so it receives only the stream's blocks."""

    def reset(self) -> None:
        pass

    def _process(self, audio: Floats) -> Floats:
        return self._function(audio)


class Chain(Processor):
    """Runs `stages` in series. Its latency is the sum of theirs.

    Args:
        stages: Processors, or callables that map float32 of shape (samples, channels) to floats of the same shape.
            A callable counts as having no latency, and may modify its argument.

    Raises:
        UsageError: A stage is neither.
    """

    def __init__(self, *stages: Processor | Callable[[Floats], Floats]) -> None:
        self._stages = [stage if isinstance(stage, Processor) else _FunctionProcessor(stage) for stage in stages]

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        for stage in self._stages:
            stage.prepare(sample_rate, max_frames, channels)
        self.latency_samples = sum(stage.latency_samples for stage in self._stages)

    def _warm_up(self) -> None:
        """Each stage's `prepare` has done this."""

    def _process(self, audio: Floats) -> Floats:
        for index, stage in enumerate(self._stages):
            output = stage._process(audio)
            # A user's stage may return anything, and the next stage's kernels do not check bounds.
            is_array = isinstance(output, np.ndarray)
            if not (is_array and output.shape == audio.shape and output.dtype.kind == "f"):
                actual = f"{output.dtype} of shape {output.shape}" if is_array else type(output).__name__
                raise AudioError(f"stage {index} of the chain must return floats of shape {audio.shape}, got {actual}")
            audio = zero_invalid_samples(output)
        return audio

    def reset(self) -> None:
        self._require_prepared("reset")
        for stage in self._stages:
            stage.reset()


def compensate_latency(processor: Processor, blocks: Iterable[Floats]) -> Iterator[Floats]:
    """Run `blocks` through a prepared processor, and yield output that is aligned with the input.

    The blocks have shape (samples, channels) and any length. The output has the same total length: the first
    `latency_samples` are dropped, and the processor is flushed with silence.
    """

    def append_silence() -> Iterator[Floats]:
        yield from blocks
        yield np.zeros((processor.latency_samples, processor._channels), np.float32)

    samples_to_drop = processor.latency_samples
    for block in append_silence():
        for start in range(0, len(block), processor._max_frames):
            output = processor.process(block[start : start + processor._max_frames])
            if len(output) > samples_to_drop:
                yield output[samples_to_drop:]
            samples_to_drop = max(samples_to_drop - len(output), 0)


def render(processor: Processor, audio: Floats, sample_rate: int) -> Floats:
    """Prepare `processor`, and return its output for all of `audio` (samples, channels), with latency compensated."""
    processor.prepare(sample_rate, sample_rate // 2, audio.shape[1])
    return np.concatenate([audio[:0], *compensate_latency(processor, [audio])])
