"""A Pipecat frame processor that protects one enrolled voice, and reports whether it stayed protected.

    pipeline = Pipeline([transport.input(), GuardProcessor("me.sgp"), stt, llm, tts, transport.output()])

As a script, it sends a file through a pipeline in 20 ms frames:

    python examples/pipecat_guard.py me.sgp talk.flac protected.flac
"""

import argparse
import asyncio
import sys

import numpy as np
import soundfile
from pipecat.frames.frames import AudioRawFrame, EndFrame, Frame, InputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor, FrameProcessorSetup
from pipecat.workers.runner import WorkerRunner

import streamguard

MAX_BLOCK_LENGTH = 4096


class GuardProcessor(FrameProcessor):
    """Replaces the samples of each `InputAudioRawFrame`, which must come from one source. They leave 16 ms later.

    If a frame cannot be protected, Pipecat pushes an `ErrorFrame` upstream and the frame goes no further.

    Attributes:
        monitor: Once the pipeline has started, `monitor.get_report()` is the running verdict, and after it the last.
    """

    def __init__(self, profile: str | bytes, *, channel_count: int = 1, **options) -> None:
        super().__init__(**options)
        self._profile, self._channel_count = profile, channel_count
        self._guard = streamguard.Guard(profile)
        self._sample_rate = 0
        self.monitor: streamguard.Monitor | None = None

    async def setup(self, setup: FrameProcessorSetup) -> None:
        await super().setup(setup)
        await asyncio.to_thread(self._prepare_stream, setup.audio_in_sample_rate)

    async def cleanup(self) -> None:
        await super().cleanup()
        if self.monitor:
            self.monitor.close()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            frame.audio = self._protect_frame(frame)
        elif isinstance(frame, EndFrame) and self.monitor:
            await asyncio.to_thread(self.monitor.finish)
        await self.push_frame(frame, direction)

    def _prepare_stream(self, sample_rate: int) -> None:
        self._guard.prepare(sample_rate, MAX_BLOCK_LENGTH, self._channel_count)
        self.monitor = streamguard.Monitor(
            self._profile,
            sample_rate=sample_rate,
            channels=self._channel_count,
            latency_samples=self._guard.latency_samples,
        )
        self._sample_rate = sample_rate

    def _protect_frame(self, frame: AudioRawFrame) -> bytes:
        """A frame takes a small fraction of its duration, so this runs on the event loop."""
        expected, actual = (self._sample_rate, self._channel_count), (frame.sample_rate, frame.num_channels)
        if actual != expected:
            raise ValueError(f"expected frames of (sample_rate, num_channels) {expected}, got {actual}")
        samples = np.frombuffer(frame.audio, np.int16).reshape(-1, self._channel_count)
        output_bytes = b""
        for start in range(0, len(samples), MAX_BLOCK_LENGTH):
            block = samples[start : start + MAX_BLOCK_LENGTH]
            output = self._guard.process(block)
            self.monitor.add_input(block)
            self.monitor.add_output(output)
            output_bytes += output.tobytes()
        return output_bytes


class AudioCollector(FrameProcessor):
    """Substitutes for the rest of a pipeline."""

    def __init__(self) -> None:
        super().__init__()
        self.audio = bytearray()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            self.audio += frame.audio
        await self.push_frame(frame, direction)


async def run_pipeline(guard: GuardProcessor, frames: list[InputAudioRawFrame], sample_rate: int) -> bytes:
    """Send `frames` through `guard` at the pace of a microphone, and return the audio that comes out."""
    collector = AudioCollector()
    params = PipelineParams(audio_in_sample_rate=sample_rate)
    worker = PipelineWorker(Pipeline([guard, collector]), params=params, enable_rtvi=False)

    @worker.event_handler("on_pipeline_started")
    async def send_frames(worker: PipelineWorker, _: Frame) -> None:
        for frame in frames:
            await worker.queue_frame(frame)
            await asyncio.sleep(frame.num_frames / frame.sample_rate)
        await worker.queue_frame(EndFrame())

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    return bytes(collector.audio)


def main() -> int:
    parser = argparse.ArgumentParser(description="Protect a file in a Pipecat pipeline.")
    for name in ("profile", "input_path", "output_path"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    audio, sample_rate = soundfile.read(arguments.input_path, dtype="int16", always_2d=True)
    frame_length, channel_count = sample_rate // 50, audio.shape[1]
    frames = [
        InputAudioRawFrame(audio[start : start + frame_length].tobytes(), sample_rate, channel_count)
        for start in range(0, len(audio), frame_length)
    ]
    guard = GuardProcessor(arguments.profile, channel_count=channel_count)
    output_bytes = asyncio.run(run_pipeline(guard, frames, sample_rate))
    output = np.frombuffer(output_bytes, np.int16).reshape(-1, channel_count)
    soundfile.write(arguments.output_path, output, sample_rate)
    report = guard.monitor.get_report()
    print(*report.format_lines(), sep="\n")
    return 0 if report.fully_protected else 3


if __name__ == "__main__":
    sys.exit(main())
