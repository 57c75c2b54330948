"""`Monitor`: the running verdict on a stream."""

import os
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np

from streamguard.api.arguments import PathSource, is_path, validate_arguments
from streamguard.config.preset import DEFAULT_LIVE_PRESET, PresetSource
from streamguard.config.profile import ProfileSource
from streamguard.encoders.loading import get_encoder_name
from streamguard.engine.processor import validate_format
from streamguard.errors import AudioError, StreamGuardError, UsageError
from streamguard.streaming.config import StreamConfig, build_stream_config
from streamguard.streaming.monitor_report import MonitorReport
from streamguard.streaming.monitored_stream import MonitoredStream

_DEFAULT_MAX_BACKLOG_S, _DEFAULT_FINISH_TIMEOUT_S = 30, 120


class Monitor:
    """Scores a processor's output against its input and the profile, with the scorer of `protect` and `check`.

    The scoring runs in low-priority worker processes that all monitors share. They use installed models only. Every
    method is thread-safe. As a context manager, it closes on exit.

    Args:
        profile: A path or bytes. The default is the profile that `enroll` saved. A disguise has none.
        sample_rate: In Hz.
        latency_samples: The processor's, by which the output lags the input.
        preset: The processor's.
        encoders: Names or paths that replace the profile's encoders.
        without: Names of encoders to exclude.
        max_backlog_s: The most audio that waits to be scored. Older audio is dropped, which is inconclusive.
    """

    @validate_arguments
    def __init__(
        self,
        profile: ProfileSource = None,
        *,
        sample_rate: int,
        latency_samples: int,
        channels: int = 1,
        preset: PresetSource = DEFAULT_LIVE_PRESET,
        encoders: Sequence[PathSource] = (),
        without: Sequence[str] = (),
        max_backlog_s: float = _DEFAULT_MAX_BACKLOG_S,
    ) -> None:
        if not all(map(is_path, encoders)):
            raise UsageError("encoders must be names or paths, because another process loads them")
        encoder_sources = [os.fspath(source) for source in encoders]
        for source in (*encoder_sources, *without):
            get_encoder_name(source)  # Raises for an unknown name.
        config = build_stream_config(preset, profile, preload_encoders=False, encoders=encoder_sources, exclude=without)
        self._open_stream(config, sample_rate, channels, int(latency_samples), max_backlog_s)

    @classmethod
    def from_config(cls, config: StreamConfig, sample_rate: int, channel_count: int) -> Self:
        """Return the monitor of `pipe`, which has resolved its options and aligns the output itself."""
        monitor = cls.__new__(cls)
        monitor._open_stream(config, sample_rate, channel_count, 0, _DEFAULT_MAX_BACKLOG_S)
        return monitor

    def add_input(self, block: np.ndarray) -> None:
        """Copy a block that goes into the processor. It never waits for the scoring, so the audio thread may call it.

        Args:
            block: (samples, channels), or (samples,) for mono, of any length; floats in ±1, int16 or int32.
        """
        self._add_block(block, is_output=False)

    def add_output(self, block: np.ndarray) -> None:
        """Like `add_input`, for a block that came out of the processor."""
        self._add_block(block, is_output=True)

    def get_report(self) -> MonitorReport:
        """Return the verdict so far, without waiting. It is inconclusive if any sound was or is left unscored."""
        return self._stream.get_report()

    @validate_arguments
    def wait_for_capacity(self, timeout_s: float) -> bool:
        """Wait until another 3 s fit into the backlog, and return whether they do. For a source such as a file."""
        return self._stream.wait_for_capacity(timeout_s)

    @validate_arguments
    def finish(self, timeout_s: float = _DEFAULT_FINISH_TIMEOUT_S) -> MonitorReport:
        """Wait until the rest of the stream is scored, close the monitor, and return the final report."""
        self._stream.finish(timeout_s)
        return self._stream.get_report()

    def close(self) -> None:
        """Release the worker without scoring the rest. The report is then inconclusive, unless `finish` was called."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_stream(
        self, config: StreamConfig, sample_rate: int, channel_count: int, latency_samples: int, max_backlog_s: float
    ) -> None:
        if not float(sample_rate).is_integer():
            raise AudioError(f"sample_rate must be an integer number of Hz, got {sample_rate}")
        validate_format(sample_rate, channel_count)
        self._channel_count = channel_count
        self._stream = MonitoredStream(config, int(sample_rate), channel_count, latency_samples, max_backlog_s)
        weakref.finalize(self, self._stream.close_later)

    def _add_block(self, block: np.ndarray, *, is_output: bool) -> None:
        try:
            self._stream.add_block(self._validate_block(block), is_output=is_output)
        except StreamGuardError as error:  # The caller may catch it and send the audio anyway.
            self._stream.mark_unverified(f"a block was rejected: {error}")
            raise

    def _validate_block(self, block: object) -> np.ndarray:
        """Return `block` as (samples, channels)."""
        if not isinstance(block, np.ndarray):
            raise AudioError(f"block must be a numpy array, got {type(block).__name__}")
        audio = block[:, None] if block.ndim == 1 else block
        has_sample_type = block.dtype.kind == "f" or block.dtype in (np.int16, np.int32)
        if audio.shape[1:] != (self._channel_count,) or not has_sample_type:
            raise AudioError(
                f"block must be floats, int16 or int32 of shape (samples, {self._channel_count}), "
                f"got {block.dtype} of shape {block.shape}"
            )
        return audio
