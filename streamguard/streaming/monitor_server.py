"""The program of the monitor's worker process: it scores excerpts of any number of streams.

Requests arrive as pickles on standard input, and each gets one pickled reply on standard output.
"""

import logging
import os
import pickle
import sys
from typing import NamedTuple

from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import validate_samples
from streamguard.config.preset import DisguisePreset
from streamguard.engine.processor import zero_invalid_samples
from streamguard.errors import StreamGuardError
from streamguard.runtime import model_store
from streamguard.runtime.device_setting import set_requested_device
from streamguard.streaming.config import StreamConfig
from streamguard.streaming.monitor import MonitorResult

_NICENESS = 10


class Excerpt(NamedTuple):
    """Aligned input and output of one stream, each (samples, channels)."""

    start: int  # sample index in the stream
    input_audio: Floats
    output_audio: Floats


class StreamScorer:
    """The state of one stream. A request is `(stream_id, method_name, arguments)`, where the name is of a method."""

    def open_stream(self, config: StreamConfig, sample_rate: int, device: str) -> dict[str, str]:
        """Load the encoders, and return the cause for each that is unavailable."""
        set_requested_device(device)
        encoders, unavailable_encoders = config.load_encoders()
        self._monitor = config.create_monitor(encoders, checks_rate=True)
        self._sample_rate, self._expected_start = sample_rate, -1
        # A disguise has no target encoder, so any available one can score it.
        return {} if isinstance(config.preset, DisguisePreset) else unavailable_encoders

    def score_excerpt(self, excerpt: Excerpt) -> MonitorResult:
        validate_samples(excerpt.output_audio)  # Replacing them by silence would score other audio than was sent.
        if excerpt.start != self._expected_start:
            self._monitor.start_stream(self._sample_rate, excerpt.input_audio.shape[1])
        self._expected_start = excerpt.start + len(excerpt.input_audio)
        input_audio, output_audio = map(zero_invalid_samples, (excerpt.input_audio, excerpt.output_audio))
        return self._monitor.score_audio(input_audio, output_audio)

    def score_remaining_speech(self) -> MonitorResult:
        return self._monitor.score_remaining_speech()


def serve_requests() -> None:
    """Answer requests until standard input closes, which it does when the parent exits. "close" forgets a stream."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A library's output would corrupt the replies.
        logging.disable()  # The report lists unavailable encoders.
        if hasattr(os, "nice"):
            os.nice(_NICENESS)
        model_store.disable_downloads()
        scorers: dict[int, StreamScorer] = {}
        while True:
            stream_id, method_name, arguments = pickle.load(sys.stdin.buffer)
            reply: object = None
            try:
                if method_name == "close":
                    scorers.pop(stream_id, None)
                else:
                    reply = getattr(scorers.setdefault(stream_id, StreamScorer()), method_name)(*arguments)
            except Exception as error:
                reply = StreamGuardError(str(error) if isinstance(error, StreamGuardError) else repr(error))
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    try:
        serve_requests()
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(0)
