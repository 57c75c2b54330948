"""A proxy of a renderer that reports the progress of one array."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

from streamguard_kernels.jit import Floats

from streamguard.audio.chunks import Chunk
from streamguard.protection.progress import ANALYSIS_WEIGHT, RENDERING_WEIGHT, SCORING_WEIGHT
from streamguard.protection.renderers.base import ChunkResult, ProgressCallback, Renderer


class ObservedRenderer:
    """Calls `advance` with increments that add up to 1 for `chunk_count` chunks. `renderer` may be shared."""

    def __init__(self, renderer: Renderer[Any], chunk_count: int, advance: Callable[[float], None]) -> None:
        self._renderer, self._chunk_count, self._advance = renderer, chunk_count, advance
        self._rendered_indices: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, _: ProgressCallback
    ) -> Generator[ChunkResult, None, None]:
        return self._renderer.analyze_chunks(
            chunks, duration_s, lambda _, fraction: self._advance(ANALYSIS_WEIGHT * fraction / self._chunk_count)
        )

    def render_chunk(self, chunk: Chunk, result: ChunkResult) -> Chunk:
        is_level_correction = chunk.index in self._rendered_indices
        self._rendered_indices.add(chunk.index)
        self._advance(0 if is_level_correction else RENDERING_WEIGHT / self._chunk_count)
        return self._renderer.render_chunk(chunk, result)

    def resample_for_encoder(self, chunk: Chunk) -> Floats:
        """The pipeline calls this once for each chunk that it scores."""
        self._advance(SCORING_WEIGHT / self._chunk_count)
        return self._renderer.resample_for_encoder(chunk)
