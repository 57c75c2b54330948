"""The pipeline of one audio track: split into chunks, render, join, limit, correct the level and score."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import convert_to_float32
from streamguard.audio.chunks import Chunk, count_chunks, join_chunks, split_into_chunks
from streamguard.audio.track import BLOCK_LENGTH, Encoding, SignalStats, Track
from streamguard.engine.limiter import FULL_SCALE, Limiter
from streamguard.engine.processor import compensate_latency
from streamguard.protection.renderers.base import Renderer, ResultT
from streamguard.protection.result_store import ResultStore
from streamguard.runtime.parallel import get_cpu_count, limit_concurrency, map_ordered
from streamguard.scoring.quality_meter import Excerpt, QualityMeter
from streamguard.scoring.reference import ChunkMeasurement, CleanReference
from streamguard.scoring.report import Report
from streamguard.scoring.scorer import Scorer

MAX_RENDER_ATTEMPTS = 4  # to match the input's level and true peak
_LOOK_AHEAD_MS = 2
_DEFAULT_TRUE_PEAK = 10 ** (-1 / 20)  # -1 dBTP
_LEVEL_TOLERANCE, _MAX_MAKEUP_GAIN, _PEAK_BACKOFF = 1.03, 1.4, 0.97  # amplitude ratios
_QUALITY_INTERVAL_CHUNKS = 10  # One excerpt is measured in about five minutes.

_ValueT = TypeVar("_ValueT")


def split_track(track: Track) -> Iterator[Chunk]:
    """Decode `track` into overlapping chunks, one at a time."""
    track_id = f"{track.sample_count} {track.stats.energy:.6g}"  # Seeds the anonymizer, so the format is fixed.
    chunks = split_into_chunks(track.read_blocks(), track.sample_count, track.sample_rate, track.channel_count)
    return (replace(chunk, track_id=track_id) for chunk in chunks)


def count_track_chunks(track: Track) -> int:
    """Return the number of chunks that `split_track` yields."""
    return count_chunks(track.sample_count, track.sample_rate, track.channel_count)


class TrackPipeline(Generic[ResultT]):
    """Repeat `render_blocks` and `correct_levels` until no correction is needed, then call `score_output`.

    Args:
        get_result: Returns a chunk's result. The first call for a chunk index has the input audio; later calls may
            have the output audio.
        is_float_output: Whether the output can exceed full scale.
    """

    def __init__(
        self,
        track: Track,
        renderer: Renderer[ResultT],
        get_result: Callable[[Chunk], ResultT],
        *,
        is_float_output: bool = False,
    ) -> None:
        self.track, self.renderer = track, renderer
        self._get_result, self._is_float_output = get_result, is_float_output
        self._output_gain, self._speech_gain, self._true_peak_scale = 1.0, 1.0, 1.0
        self._quality_excerpts: dict[int, Excerpt] = {}  # of the input, by chunk index

    @property
    def max_true_peak(self) -> float:
        """The highest linear true peak that the output may have."""
        return max(self.track.stats.true_peak, _DEFAULT_TRUE_PEAK)

    def render_blocks(self) -> Iterator[Floats]:
        """Return the output as blocks (samples, channels), aligned with the input."""
        track = self.track
        # The ceiling is at least the input's peak, so that unmodified samples pass through the limiter unchanged.
        input_peak = track.stats.peak if self._is_float_output else min(track.stats.peak, 1)
        limiter = Limiter(
            max(FULL_SCALE, input_peak),
            look_ahead_ms=_LOOK_AHEAD_MS,
            true_peak_ceiling=self.max_true_peak * self._true_peak_scale,
        )
        limiter.prepare(track.sample_rate, track.sample_rate, track.channel_count)
        blocks = join_chunks(self._generate_rendered_chunks())
        return compensate_latency(limiter, (block * np.float32(self._output_gain) for block in blocks))

    def correct_levels(self, output_stats: SignalStats, *, is_lossy: bool) -> bool:
        """Update the gains and the true-peak ceiling from the last output. Return whether to render again.

        The limiter attenuates loud speech, LAME attenuates everything, and a lossy codec raises peaks.
        """
        level_ratio = math.sqrt((self.track.stats.energy + 1e-9) / (output_stats.energy + 1e-9))
        makeup_gain = min(level_ratio, _MAX_MAKEUP_GAIN / self._output_gain / self._speech_gain)
        makeup_gain = makeup_gain if makeup_gain > _LEVEL_TOLERANCE else 1
        if not is_lossy:
            self._speech_gain *= makeup_gain
            return makeup_gain > 1
        self._output_gain *= makeup_gain
        overshoot = output_stats.true_peak / self.max_true_peak
        if overshoot * makeup_gain > 1:
            self._true_peak_scale *= _PEAK_BACKOFF / max(overshoot, 1)
        return makeup_gain > 1 or overshoot > 1

    def score_output(self, output_blocks: Iterable[Floats], scorer: Scorer, quality: QualityMeter) -> None:
        """Add the decoded output, as blocks (samples, channels), to `scorer` and `quality`."""

        def measure_chunk(chunk: Chunk, result: ResultT) -> tuple[Chunk, ChunkMeasurement]:
            if excerpt := self._quality_excerpts.get(chunk.index):
                quality.add_pair(excerpt.waveform, excerpt.extract_from(chunk))
            return chunk, result.reference.measure_output(self.renderer.resample_for_encoder(chunk))

        track = self.track
        chunks = split_into_chunks(output_blocks, track.sample_count, track.sample_rate, track.channel_count)
        for chunk, measurement in self._map_chunks(measure_chunk, chunks):
            scorer.add_chunk(chunk, measurement)

    def _generate_rendered_chunks(self) -> Iterator[Chunk]:
        """Render the track, and keep an excerpt of its input at intervals for the quality prediction."""

        def process_chunk(chunk: Chunk, result: ResultT) -> tuple[Chunk, CleanReference, Chunk]:
            return chunk, result.reference, self._render_chunk(chunk, result)

        next_excerpt_index = 0
        for chunk, reference, rendered in self._map_chunks(process_chunk, split_track(self.track)):
            if self.renderer.preserves_voice and reference.clean and chunk.index >= next_excerpt_index:
                self._quality_excerpts[chunk.index] = Excerpt.from_chunk(chunk, reference.segmentation)
                next_excerpt_index = chunk.index + _QUALITY_INTERVAL_CHUNKS
            yield rendered

    def _render_chunk(self, chunk: Chunk, result: ResultT) -> Chunk:
        rendered = self.renderer.render_chunk(chunk, result)
        if self._speech_gain == 1:
            return rendered
        sample_gains = 1 + np.float32(self._speech_gain - 1) * result.compute_vad_gain(chunk)
        return rendered.with_audio(rendered.audio * sample_gains)

    def _map_chunks(self, function: Callable[[Chunk, ResultT], _ValueT], chunks: Iterable[Chunk]) -> Iterator[_ValueT]:
        """Apply `function` to each chunk and its result in parallel, preserving the order."""

        def run_task(chunk: Chunk) -> _ValueT:
            return function(chunk, self._get_result(chunk))

        worker_count = min(get_cpu_count(), count_track_chunks(self.track))
        return map_ordered(limit_concurrency(run_task), chunks, worker_count)


def score_tracks(outputs: Sequence[tuple[TrackPipeline[ResultT], Iterable[Floats]]]) -> Report:
    """Return one report for the tracks of a file, each given with the blocks of its output."""
    renderer = outputs[0][0].renderer
    duration_s = max(pipeline.track.duration_s for pipeline, _ in outputs)
    quality = QualityMeter(with_pesq=duration_s >= renderer.min_pesq_duration_s)
    scorer = Scorer(renderer.known_speakers, requires_match=renderer.requires_known_speaker)
    for pipeline, output_blocks in outputs:
        pipeline.score_output(output_blocks, scorer, quality)
    report = scorer.build_report(duration_s, renderer.unavailable_encoders, renderer.method)
    return replace(report, quality=quality.get_means())


def protect_array(renderer: Renderer[ResultT], audio: np.ndarray, sample_rate: int) -> tuple[Floats, Report]:
    """Run the whole pipeline on `audio` (samples, channels), floats or integers, without a full-length temporary.

    Returns:
        The float32 output, of the same shape, and its report.
    """
    encoding = Encoding("pcm", sample_rate, audio.shape[1])
    track = Track(encoding, SignalStats.from_blocks(_split_array(audio)), partial(_split_array, audio))
    with closing(ResultStore(renderer.result_type)) as results:
        for result in renderer.analyze_chunks(split_track(track), track.duration_s, lambda *_: None):
            results.append(result)
        pipeline = TrackPipeline(track, renderer, lambda chunk: results.load(chunk.index), is_float_output=True)
        protected = np.zeros(audio.shape, np.float32)
        for _ in range(MAX_RENDER_ATTEMPTS):
            start = 0
            for block in pipeline.render_blocks():
                protected[start : start + len(block)] = block
                start += len(block)
            if not pipeline.correct_levels(SignalStats.from_blocks(_split_array(protected)), is_lossy=False):
                break
        return protected, score_tracks([(pipeline, [protected])])


def _split_array(audio: np.ndarray) -> Iterator[Floats]:
    for start in range(0, len(audio), BLOCK_LENGTH):
        yield np.ascontiguousarray(convert_to_float32(audio[start : start + BLOCK_LENGTH]))
