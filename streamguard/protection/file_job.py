"""Processes one file: collects its chunk results, then writes, verifies and scores its output."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Generic

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.audio.reader import AudioFile
from streamguard.audio.track import Track
from streamguard.audio.writer import OutputFormat
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import AudioError, StreamGuardError, UsageError
from streamguard.protection.file_result import FileResult
from streamguard.protection.progress import RENDERING_WEIGHT, SCORING_WEIGHT, JobCancelledError
from streamguard.protection.renderers.base import Renderer, ResultT
from streamguard.protection.track_pipeline import (
    MAX_RENDER_ATTEMPTS,
    TrackPipeline,
    count_track_chunks,
    score_tracks,
    split_track,
)
from streamguard.protection.workspace import CompletionRecord, Workspace
from streamguard.scoring.reference import CleanReference
from streamguard.scoring.report import Status

_TRUE_PEAK_TOLERANCE = 1.006  # 0.05 dB
_UNPROTECTED_STATUSES = (Status.RECOGNIZED, Status.INCONCLUSIVE)


class _OutputDiscardedError(Exception):
    """Leaves `Workspace.write_output` without a commit."""


class FileJob(Generic[ResultT]):
    """Pass `generate_pending_chunks()` to the renderer and its results to `collect_results`, then call `write_output`.

    A failure of the file is returned in the `FileResult`, not raised. The results of a file with several chunks are
    saved in the workspace, which bounds the memory and lets an interrupted run resume. Chunks are indexed
    consecutively across the file's tracks.

    Args:
        cache_key: Identifies the input and the settings.

    Raises:
        OSError: The output directory is not writable.
    """

    def __init__(
        self, output_format: OutputFormat, workspace: Workspace, renderer: Renderer[ResultT], cache_key: str
    ) -> None:
        self._output_format, self._output_path = output_format, workspace.output_path
        self._input_path, self._renderer, self._cache_key = output_format.source.path, renderer, cache_key
        self._workspace = workspace
        workspace.validate_writable()
        *self._track_offsets, self._chunk_count = accumulate(map(count_track_chunks, output_format.tracks), initial=0)
        self._resumed_indices = {
            index for index in range(self._chunk_count) if self._workspace.has_result(cache_key, index)
        }
        self._unsaved_results: dict[int, ResultT] = {}
        self._references: dict[int, CleanReference] = {}  # of the results that are in the workspace
        self._error: Exception | None = None
        self._write_lock = threading.Lock()
        self.duration_s = sum(track.duration_s for track in output_format.tracks)
        self.resumed_fraction = len(self._resumed_indices) / self._chunk_count

    def generate_pending_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks without a saved result.

        After a failure, silent placeholders follow, so that the count is always what `collect_results` expects.
        """
        index = 0
        try:
            for chunk in chain.from_iterable(map(split_track, self._output_format.tracks)):
                if self._error:
                    break
                if index not in self._resumed_indices:
                    yield replace(chunk, file_fraction=1 / self._chunk_count)
                index += 1
        except (AudioError, OSError) as error:
            self._error = AudioError(f"{self._input_path} cannot be read: {error}")
        placeholder = Chunk(0, ENCODER_SAMPLE_RATE, 0, np.zeros((1, 1), np.float32), slice(0, 1))
        for _ in self._list_pending_indices(index):
            yield placeholder

    def collect_results(self, results: Iterator[ResultT]) -> None:
        """Consume one item of `results` for each pending chunk."""
        pending_indices = self._list_pending_indices()
        for index, result in zip(pending_indices, islice(results, len(pending_indices)), strict=True):
            arrays = result.to_arrays()
            if self._chunk_count == 1 or not arrays or self._error:
                self._unsaved_results[index] = result
                continue
            self._references[index] = result.reference
            try:
                self._workspace.save_result(self._cache_key, index, arrays)
            except OSError as error:
                self._error = error

    def write_output(
        self, advance: Callable[[float], None], *, save_completion_record: bool, discard_unprotected: bool
    ) -> FileResult:
        """Write the output atomically: it appears only after it has been decoded again and scored.

        Args:
            advance: Receives each newly completed fraction of the file. It may raise `JobCancelledError`.
        """
        try:
            with self._write_lock:
                advance(0)
                with self._workspace.write_output() as temporary_path:
                    if self._error:
                        raise self._error
                    result = self._write_and_score(temporary_path, advance)
                    advance(0)
                    if discard_unprotected and result.report and result.report.status in _UNPROTECTED_STATUSES:
                        raise _OutputDiscardedError
                    if save_completion_record:
                        self._workspace.set_completion_record(CompletionRecord(self._cache_key, result.get_summary()))
        except _OutputDiscardedError:
            self.discard_results()
        except JobCancelledError:
            raise
        except UsageError as error:
            return FileResult(self._input_path, self._output_path, error=error)
        except (StreamGuardError, OSError) as error:
            return FileResult.from_write_error(self._input_path, self._output_path, error)
        finally:
            self._unsaved_results.clear()
            self._references.clear()
        return result

    def discard_results(self) -> None:
        """Remove the saved chunk results, once a `write_output` on another thread has removed its temporary file."""
        with self._write_lock:
            self._workspace.discard_results(self._cache_key, self._chunk_count)

    def _list_pending_indices(self, start_index: int = 0) -> list[int]:
        return [index for index in range(start_index, self._chunk_count) if index not in self._resumed_indices]

    def _load_result(self, track_offset: int, chunk: Chunk) -> ResultT:
        index = track_offset + chunk.index
        if index in self._unsaved_results:
            return self._unsaved_results[index]
        if index not in self._references:  # An earlier run saved this result, and references are never saved.
            self._references[index] = self._renderer.compute_reference(chunk)
        arrays = self._workspace.load_result(self._cache_key, index)
        return self._renderer.result_type.from_arrays(self._references[index], arrays)

    def _write_and_score(self, path: Path, advance: Callable[[float], None]) -> FileResult:
        sample_count = sum(track.sample_count for track in self._output_format.tracks)

        def observe_blocks(blocks: Iterable[Floats], weight: float) -> Iterator[Floats]:
            for block in blocks:
                advance(weight * len(block) / sample_count)
                yield block

        output_format, pipelines = self._output_format, self._create_pipelines()
        for attempt_index in range(MAX_RENDER_ATTEMPTS):
            weight = 0 if attempt_index else RENDERING_WEIGHT
            output_format.write_file(path, [observe_blocks(pipeline.render_blocks(), weight) for pipeline in pipelines])
            outputs = list(zip(pipelines, self._read_output_tracks(path), strict=True))
            # A list, so that every track is corrected even if an earlier one already needs another attempt.
            needs_retry = [
                pipeline.correct_levels(track.stats, is_lossy=bool(track.encoding.bit_rate))
                for pipeline, track in outputs
            ]
            if not any(needs_retry):
                break
        report = score_tracks(
            [(pipeline, observe_blocks(track.read_blocks(), SCORING_WEIGHT)) for pipeline, track in outputs]
        )
        dropped_metadata = output_format.list_dropped_metadata(path, [track for _, track in outputs])
        overshoot = max(track.stats.true_peak / pipeline.max_true_peak for pipeline, track in outputs)
        if overshoot > _TRUE_PEAK_TOLERANCE:
            dropped_metadata.append(f"the limit on true peaks (by {20 * math.log10(overshoot):.1f} dB)")
        return FileResult(self._input_path, self._output_path, report, dropped_metadata)

    def _create_pipelines(self) -> list[TrackPipeline[ResultT]]:
        tracks, encodings = self._output_format.tracks, self._output_format.encodings
        return [
            TrackPipeline(
                track,
                self._renderer,
                partial(self._load_result, track_offset),
                is_float_output=encoding.subtype in ("FLOAT", "DOUBLE"),
            )
            for track, encoding, track_offset in zip(tracks, encodings, self._track_offsets, strict=True)
        ]

    def _read_output_tracks(self, path: Path) -> list[Track]:
        """Return the tracks of the written file. Raises `AudioError` unless they have the input's format."""
        actual_tracks, expected_tracks = list(AudioFile.open(path).tracks), self._output_format.tracks
        if len(actual_tracks) != len(expected_tracks) or not all(map(_matches_format, actual_tracks, expected_tracks)):
            raise AudioError(
                f"output verification failed for {self._output_path.name}: "
                f"expected {_format_tracks(expected_tracks)}, got {_format_tracks(actual_tracks)}"
            )
        return actual_tracks


def _matches_format(actual: Track, expected: Track) -> bool:
    """A longer track is accepted, because lossy codecs append padding."""
    return (
        actual.sample_rate == expected.sample_rate
        and actual.channel_count == expected.channel_count
        and actual.sample_count >= expected.sample_count
    )


def _format_tracks(tracks: Iterable[Track]) -> str:
    return "; ".join(
        f"{track.sample_count} samples in {track.channel_count} channels at {track.sample_rate} Hz" for track in tracks
    )
