"""The interface of every method that renders recordings: analyze each chunk once, then render it from that result."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard import __version__
from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import VoiceDetector, vad_mask_to_gain
from streamguard.config.preset import ShapingConfig
from streamguard.encoders.encoder import Encoder
from streamguard.scoring.reference import CleanReference, resample_for_encoder
from streamguard.scoring.speakers import KnownSpeaker

ProgressCallback = Callable[[Chunk, float], None]  # receives a chunk and the newly completed fraction of its analysis

_DEFAULT_SHAPING = ShapingConfig(hop_ms=16, margin_db=0)  # For a method without a shaper. Only the hop is used.


@dataclass(frozen=True)
class ChunkResult:
    """The analysis of one chunk, without its input audio. A subclass adds what its method precomputes."""

    reference: CleanReference

    def compute_vad_gain(self, chunk: Chunk) -> Floats:
        """Return (samples, 1): 1 where any channel has speech, with a fade to 0 elsewhere."""
        return vad_mask_to_gain(self.reference.segmentation.voice_mask, len(chunk.audio), chunk.sample_rate)

    def transform_voice(self, chunk: Chunk, transform: Callable[[Floats], Floats]) -> Chunk:
        """Return `chunk` with `transform` applied to its restored audio, or unchanged if it has no speech."""
        if not self.reference.clean:
            return chunk
        return chunk.with_audio(self.reference.restoration.transform_voice(chunk.audio, transform))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to save in the workspace, if any. `reference` identifies the speaker and is never saved."""
        return {}

    @classmethod
    def from_arrays(cls, reference: CleanReference, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a result from the non-empty output of `to_arrays`."""
        return cls(reference)


ResultT = TypeVar("ResultT", bound=ChunkResult)


class Renderer(ABC, Generic[ResultT]):
    """One method with its models loaded. It can be reused for any number of recordings.

    Args:
        method: The name of the preset or the anonymization system, for reports.
        encoders: The encoders that score the output.
        unavailable_encoders: The cause for each encoder that could not be loaded, by name.
        identity: Everything that determines the output apart from `settings`, `encoders` and the package version.
        shaping: The encoder input is resampled so that it aligns with these STFT hops.
        settings: The serialized preset or system.

    Attributes:
        fingerprint: A digest that is equal for renderers with equal output.
    """

    result_type: type[ResultT]
    preserves_metadata = True  # tags, chapters, artwork and subtitles
    preserves_voice = True  # whether the output is comparable with the input, so that quality can be predicted
    min_pesq_duration_s = 0  # for a shorter recording, PESQ would be a large part of the run time
    requires_known_speaker = False  # whether any other speaker makes the result inconclusive

    def __init__(
        self,
        method: str,
        encoders: list[Encoder],
        unavailable_encoders: dict[str, str],
        identity: bytes,
        shaping: ShapingConfig = _DEFAULT_SHAPING,
        *,
        settings: str = "",
    ) -> None:
        self.method, self.shaping = method, shaping
        self.encoders, self.unavailable_encoders = encoders, unavailable_encoders
        self.known_speakers: list[KnownSpeaker] = []
        self._detector = VoiceDetector()
        # This also loads the calibrations, so that worker threads do not each compute them.
        encoder_keys = sorted(encoder.calibrated_cache_key for encoder in encoders)
        description = f"{__version__} {settings} {encoder_keys}"
        self.fingerprint = hashlib.sha256(description.encode() + identity).hexdigest()

    @abstractmethod
    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[ResultT, None, None]:
        """Yield one result for each chunk, in order. This is the slow phase.

        `chunks` may come from several recordings. Their approximate total `duration_s` sets the worker count.
        """

    @abstractmethod
    def render_chunk(self, chunk: Chunk, result: ResultT) -> Chunk:
        """Return `chunk` with its output audio. This is the fast phase, repeated for each level correction."""

    def resample_for_encoder(self, chunk: Chunk) -> Floats:
        """Return the chunk's audio (samples, channels) at about 16 kHz."""
        return resample_for_encoder(chunk, self.shaping)

    def compute_reference(self, chunk: Chunk) -> CleanReference:
        """Restore, segment and embed the unprotected `chunk`."""
        return self._analyze_resampled(self.resample_for_encoder(chunk))

    def _analyze_resampled(self, audio: Floats) -> CleanReference:
        return CleanReference.from_audio(audio, self.encoders, self._detector)
