"""Renders recordings with the guard alone, as a stream would, to validate an enrollment."""

from collections.abc import Generator, Iterable

from streamguard.audio.chunks import Chunk
from streamguard.config.preset import GuardPreset
from streamguard.config.profile import Profile
from streamguard.encoders.encoder import Encoder
from streamguard.engine.guard import Guard
from streamguard.engine.processor import render
from streamguard.protection.renderers.base import ChunkResult, ProgressCallback, Renderer
from streamguard.scoring.speakers import find_enrolled_speakers


class GuardRenderer(Renderer[ChunkResult]):
    """The guard computes its gains while it renders, so the analysis yields only the clean reference."""

    result_type = ChunkResult
    min_pesq_duration_s = 60
    requires_known_speaker = True

    def __init__(
        self, preset: GuardPreset, profile: Profile, encoders: list[Encoder], unavailable_encoders: dict[str, str]
    ) -> None:
        settings = preset.serialize_settings()
        super().__init__(
            preset.name, encoders, unavailable_encoders, profile.serialize_guard(), preset.shaping, settings=settings
        )
        self._preset, self._profile = preset, profile
        self.known_speakers = find_enrolled_speakers(profile, encoders)

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[ChunkResult, None, None]:
        for chunk in chunks:
            yield ChunkResult(self.compute_reference(chunk))
            progress(chunk, 1)

    def render_chunk(self, chunk: Chunk, result: ChunkResult) -> Chunk:
        guard = Guard(self._profile, preset=self._preset)
        return result.transform_voice(chunk, lambda audio: render(guard, audio, chunk.sample_rate))
