"""The array functions need no memory that grows with the length, apart from their input and output."""

import tempfile
import tracemalloc
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import streamguard
from streamguard.api import protector
from streamguard.audio import chunks
from streamguard.protection import result_store, track_pipeline
from streamguard.protection.renderers.base import ChunkResult, Renderer

SAMPLE_RATE = 8000
MAX_BYTES_PER_SAMPLE = 0.5  # A full-length temporary needs at least 1.
FORMATS = [(np.int16, 1), (np.int32, 1), (np.float32, 2), (np.float64, 1)]


@dataclass(frozen=True)
class InvertedChunk(ChunkResult):
    audio: np.ndarray

    def to_arrays(self):
        return {"audio": self.audio}

    @classmethod
    def from_arrays(cls, reference, arrays):
        return cls(reference, arrays["audio"])


class InvertingRenderer(Renderer):
    """Its results are as large as the audio, like the anonymizer's. It reports no voice, so nothing is embedded."""

    result_type = InvertedChunk

    def analyze_chunks(self, chunks, duration_s, progress):
        reference = SimpleNamespace(clean={}, measure_output=lambda _: SimpleNamespace(output={}))
        return (InvertedChunk(reference, -chunk.audio) for chunk in chunks)

    def render_chunk(self, chunk, result):
        return chunk.with_audio(result.audio)

    def resample_for_encoder(self, chunk):
        return chunk.audio


@pytest.fixture
def inverting_renderer(monkeypatch):
    """Make `protect_and_report` use an `InvertingRenderer`, with small chunks and results on disk after 100 kB."""
    renderer = InvertingRenderer("invert", [], {}, b"")
    monkeypatch.setattr(protector, "create_renderer", lambda *_, **__: renderer)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_S", 2)
    monkeypatch.setattr(result_store, "_MAX_MEMORY_BYTES", 100_000)
    monkeypatch.setattr(track_pipeline, "BLOCK_LENGTH", SAMPLE_RATE)
    monkeypatch.setattr(track_pipeline, "get_cpu_count", lambda: 1)  # Threads would make the peak nondeterministic.


def make_noise(duration_s, dtype, channel_count):
    """Return the noise in `dtype`, not contiguous if it has several channels, and its exact float32 equivalent."""
    noise = np.random.default_rng(0).integers(-64, 64, (channel_count, duration_s * SAMPLE_RATE)).T / 512
    full_scale = -float(np.iinfo(dtype).min) if np.issubdtype(dtype, np.integer) else 1
    return (noise * full_scale).astype(dtype), noise.astype(np.float32)


def measure_overhead_growth(function, dtype, channel_count):
    """Return the growth of the peak memory beyond the input and the output, in bytes for each additional sample."""
    function(make_noise(1, dtype, channel_count)[0])  # Imports and compiles.
    overheads = []
    for duration_s in (8, 20):
        audio, _ = make_noise(duration_s, dtype, channel_count)
        tracemalloc.start()
        try:
            output_bytes = function(audio).nbytes
            overheads.append(tracemalloc.get_traced_memory()[1] - output_bytes)
        finally:
            tracemalloc.stop()
    return (overheads[1] - overheads[0]) / (12 * SAMPLE_RATE * channel_count)


def protect_audio(audio):
    return streamguard.protect_and_report(audio, SAMPLE_RATE)[0]


@pytest.mark.parametrize(("dtype", "channel_count"), FORMATS)
def test_protect_overhead_does_not_grow_with_length(inverting_renderer, dtype, channel_count):
    assert measure_overhead_growth(protect_audio, dtype, channel_count) < MAX_BYTES_PER_SAMPLE


@pytest.mark.parametrize(("dtype", "channel_count"), FORMATS)
def test_masking_threshold_overhead_does_not_grow_with_length(monkeypatch, dtype, channel_count):
    monkeypatch.setattr("streamguard.audio.masking_threshold._BATCH_SAMPLE_COUNT", 8192)
    compute_threshold = partial(streamguard.masking_threshold, sample_rate=SAMPLE_RATE, hop_length=512)
    assert measure_overhead_growth(compute_threshold, dtype, channel_count) < MAX_BYTES_PER_SAMPLE


@pytest.mark.parametrize(("dtype", "channel_count"), FORMATS)
def test_results_from_temporary_file_are_rendered_in_order(inverting_renderer, dtype, channel_count):
    audio, float_audio = make_noise(7, dtype, channel_count)
    np.testing.assert_array_equal(protect_audio(audio), -float_audio)


def test_unwritable_temporary_directory_is_reported(inverting_renderer, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(streamguard.StreamGuardError, match="TMPDIR"):
        protect_audio(make_noise(7, np.float32, 1)[0])


@pytest.mark.parametrize("level", ["clip", "causal"])
def test_masking_threshold_does_not_depend_on_batch_size(speech, monkeypatch, level):
    audio = np.stack([speech[:20_000], speech[20_000:40_000]], axis=1)
    thresholds_db = []
    for batch_sample_count in (1, 1 << 20):
        monkeypatch.setattr("streamguard.audio.masking_threshold._BATCH_SAMPLE_COUNT", batch_sample_count)
        thresholds_db.append(streamguard.masking_threshold(audio, 16_000, level=level))
    np.testing.assert_allclose(*thresholds_db, atol=1e-3)
