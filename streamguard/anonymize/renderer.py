"""The renderer that replaces the speech in a recording with anonymized speech, and everything else with silence."""

import hashlib
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.anonymize.factory import load_anonymizer
from streamguard.anonymize.piper_vits import VITS_SAMPLE_RATE
from streamguard.audio.arrays import pad_or_trim, resample
from streamguard.audio.channel_groups import compute_downmix_matrix
from streamguard.audio.chunks import Chunk
from streamguard.audio.restoration import restore_audio
from streamguard.audio.vad import vad_mask_to_gain
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.system import DEFAULT_EVALUATION_ENCODERS, ResynthesisSystem, System
from streamguard.encoders.loading import EncoderSource, load_encoders
from streamguard.errors import UsageError
from streamguard.protection.renderers.base import ChunkResult, ProgressCallback, Renderer
from streamguard.runtime.device_setting import set_requested_device
from streamguard.runtime.model_store import compute_file_digest
from streamguard.runtime.parallel import limit_concurrency, map_ordered, release_freed_memory
from streamguard.runtime.torch_device import choose_device, partition_threads
from streamguard.scoring.reference import CleanReference

_MIN_DURATION_PER_WORKER_S = 30


@dataclass(frozen=True)
class AnonymizedChunk(ChunkResult):
    """The anonymized speech that replaces one chunk."""

    speech: Floats  # (samples, channels) at VITS_SAMPLE_RATE

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"speech": self.speech}

    @classmethod
    def from_arrays(cls, reference: CleanReference, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(reference, arrays["speech"])


class AnonymizingRenderer(Renderer[AnonymizedChunk]):
    """Renders recordings with an anonymization system.

    Args:
        system: The system, from `load_system`.
        encoders: Score the output and do not affect it. The default is ge2e.
        seed: With each track's ID, determines the prior's noise and any random pseudo-speaker.
        device: "auto" or the name of a torch device.

    Raises:
        UsageError: If `seed` is negative or `device` is unavailable. See also `load_anonymizer`.
    """

    result_type = AnonymizedChunk
    preserves_metadata = False
    preserves_voice = False

    def __init__(
        self, system: System, *, encoders: Sequence[EncoderSource] = (), seed: int = 0, device: str = "auto"
    ) -> None:
        if seed < 0:
            raise UsageError(f"the seed must not be negative, got {seed}")
        set_requested_device(device)
        self._seed, self._device = seed, choose_device(device)
        self._anonymizer = load_anonymizer(system, self._device)
        weights_digest = compute_file_digest(system.weights_path) if isinstance(system, ResynthesisSystem) else None
        identity = f"{weights_digest} {seed}".encode()
        loaded_encoders, unavailable_encoders = load_encoders(encoders or DEFAULT_EVALUATION_ENCODERS)
        super().__init__(
            system.name, loaded_encoders, unavailable_encoders, identity, settings=system.serialize_settings()
        )

    def analyze_chunks(
        self, chunks: Iterable[Chunk], duration_s: float, progress: ProgressCallback
    ) -> Generator[AnonymizedChunk, None, None]:
        def analyze_chunk(chunk: Chunk) -> AnonymizedChunk:
            result = AnonymizedChunk(self.compute_reference(chunk), self.anonymize_chunk(chunk))
            release_freed_memory()
            progress(chunk, 1)
            return result

        with partition_threads(self._device, math.ceil(duration_s / _MIN_DURATION_PER_WORKER_S)) as worker_count:
            yield from map_ordered(limit_concurrency(analyze_chunk), chunks, worker_count)

    def render_chunk(self, chunk: Chunk, result: AnonymizedChunk) -> Chunk:
        speech = resample(result.speech, VITS_SAMPLE_RATE, chunk.sample_rate)
        return chunk.with_audio(pad_or_trim(speech, len(chunk.audio)))

    def anonymize_chunk(self, chunk: Chunk) -> Floats:
        """Return the anonymized speech (samples, channels) at VITS_SAMPLE_RATE, with each channel's speech level."""
        audio, restoration = restore_audio(resample(chunk.audio, chunk.sample_rate, ENCODER_SAMPLE_RATE))
        output_length = max(round(len(audio) * VITS_SAMPLE_RATE / ENCODER_SAMPLE_RATE), 1)
        output = np.zeros((output_length, audio.shape[1]), np.float32)
        for downmix_weights in compute_downmix_matrix(audio):
            speech, channel_indices = audio @ downmix_weights, np.flatnonzero(downmix_weights)
            vad_mask = self._detector.detect_voice(speech)
            if not vad_mask.any():
                continue
            anonymized = self._anonymizer(speech, self._derive_seed(chunk, channel_indices[0]))
            anonymized = pad_or_trim(anonymized, output_length)[:, None]
            anonymized *= vad_mask_to_gain(vad_mask, output_length, VITS_SAMPLE_RATE)
            input_vad_gain = vad_mask_to_gain(vad_mask, len(audio), ENCODER_SAMPLE_RATE)
            channel_rms = (audio[:, channel_indices] * input_vad_gain).std(axis=0)
            output[:, channel_indices] = anonymized * (channel_rms / (anonymized.std() + 1e-4))
        return output / np.float32(restoration.gain)

    def _derive_seed(self, chunk: Chunk, channel_index: int) -> int:
        """Return a seed that is constant within a track's channel, so that its pseudo-speaker is too."""
        digest = hashlib.sha256(f"{self._seed} {chunk.track_id} {channel_index}".encode()).hexdigest()
        return int(digest, 16)
