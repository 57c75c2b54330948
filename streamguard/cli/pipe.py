"""`streamguard pipe`."""

import os
import sys
from io import BufferedIOBase
from typing import Annotated, cast

from typer import Option

from streamguard.cli import display, options
from streamguard.errors import TooSlowError, UsageError

_FORMAT_ADVICE = "Check that --rate, --channels and --format describe the input, and that the profile is the speaker's"


def pipe(
    sample_rate: Annotated[int, Option("--rate", metavar="HZ", help="The sample rate.")],
    channel_count: Annotated[int, Option("--channels", help="The number of interleaved channels.")] = 1,
    sample_format: Annotated[
        str, Option("--format", metavar="s16le|f32le", help="16-bit integers or 32-bit floats, little-endian.")
    ] = "s16le",
    profile_path: options.ProfilePath = None,
    preset_source: options.Preset = "live",
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    device: options.Device = "auto",
) -> None:
    """Protect raw samples from standard input to standard output. Exits 3 if the monitored output is not protected."""
    from streamguard.api.monitor import Monitor
    from streamguard.cli.summary import finish_stream
    from streamguard.streaming.broadcast import BroadcastProcessor
    from streamguard.streaming.config import build_stream_config
    from streamguard.streaming.pipe import run_pipe

    if sys.__stdin__ is None or sys.__stdout__ is None:
        raise UsageError("pipe reads and writes raw samples, but standard input or standard output is closed")
    config = build_stream_config(
        preset_source,
        profile_path,
        preload_encoders=False,
        encoders=encoders or (),
        exclude=excluded_encoders or (),
        device=device,
    )
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise UsageError("pipe reads and writes raw samples: redirect standard input and output to files or programs")
    for line in config.format_coverage():
        display.print_message(line)
    source, sink = cast(BufferedIOBase, sys.stdin.buffer), cast(BufferedIOBase, sys.stdout.buffer)
    with (
        config.open_processor(blocking=True) as processor,
        Monitor.from_config(config, sample_rate, channel_count) as monitor,
    ):

        def print_latency() -> None:
            display.print_message(f"The latency is {processor.latency_samples / sample_rate * 1000:.0f} ms.")

        run_pipe(processor, source, sink, sample_rate, channel_count, sample_format, print_latency, monitor)
        if isinstance(processor, BroadcastProcessor) and processor.late_chunk_count:
            raise TooSlowError(f"{processor.late_chunk_count} chunks missed their deadline and were sent as silence")
        # Close the output now, so that its reader need not wait for the last scores.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sink.fileno())
        finish_stream(monitor.finish(), _FORMAT_ADVICE)
