"""Target selection: Voice Guard moves each embedding towards the least likely speaker (section 3 of the paper)."""

from collections.abc import Iterable
from pathlib import Path

import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.calibration import read_cohort_speakers, read_speaker_directories
from streamguard.encoders.cohort_embeddings import load_cohort_embeddings
from streamguard.encoders.encoder import Encoder
from streamguard.research.voice_guard.utterance_embedder import embed_utterance
from streamguard.runtime.torch_device import to_device

_MAX_SAMPLE_COUNT = 15 * ENCODER_SAMPLE_RATE


def embed_speakers(encoder: Encoder, speakers: Iterable[tuple[str, Floats]], device: torch.device) -> Tensor:
    """Return embeddings (speakers, size) of the first 15 s of each (name, mono speech at 16 kHz) in `speakers`."""
    return torch.stack([embed_utterance(encoder, speech[:_MAX_SAMPLE_COUNT], device) for _, speech in speakers])


def load_target_candidates(encoder: Encoder, directory: Path | None, device: torch.device) -> Tensor:
    """Return the embeddings (speakers, size) from which targets are selected.

    They come from the speaker subdirectories of `directory`. If it is None, they are the encoder's shipped cohort
    embeddings or, without those, embeddings of the bundled synthetic speakers.
    """
    if directory:
        return embed_speakers(encoder, read_speaker_directories(directory, min_speaker_count=1), device)
    cohort_embeddings = load_cohort_embeddings(encoder.weights_digest)
    if cohort_embeddings is None:
        return embed_speakers(encoder, read_cohort_speakers(), device)
    return to_device(cohort_embeddings, device)


def select_least_likely(source_embeddings: Tensor, candidates: Tensor) -> Tensor:
    """Return, for each of `source_embeddings` (batch, size), the row of `candidates` with the lowest cosine to it."""
    scores = source_embeddings @ nn.functional.normalize(candidates, dim=1).T
    return candidates[scores.argmin(dim=1)]
