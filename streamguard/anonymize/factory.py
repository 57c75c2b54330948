"""Builds the anonymizer that a system describes. Each model is loaded once per process and device."""

import logging
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.anonymize.content import ContentFeatures, ContentModel
from streamguard.anonymize.f0_controller import F0_CONTROLLER_PATH, F0Controller
from streamguard.anonymize.mcadams import apply_mcadams
from streamguard.anonymize.piper_vits import VITS_SAMPLE_RATE, PiperVits, find_espeak
from streamguard.anonymize.prior import PriorEncoder
from streamguard.anonymize.resynthesis import Resynthesizer
from streamguard.audio.arrays import resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.system import BottleneckConfig, McAdamsSystem, System
from streamguard.errors import PresetError
from streamguard.runtime.hub_models import HubModel
from streamguard.runtime.model_store import compute_file_digest
from streamguard.runtime.optional_dependencies import require_extra

_logger = logging.getLogger(__name__)

_MAX_CACHED_LENGTH = 15 * ENCODER_SAMPLE_RATE  # Content features take 2 MB per second.

# Maps mono speech at 16 kHz and a seed to mono speech of the same duration at VITS_SAMPLE_RATE.
Anonymizer = Callable[[Floats, int], Floats]


def load_anonymizer(system: System, device: torch.device) -> Anonymizer:
    """Return the anonymizer of `system`, with its torch models on `device`.

    Raises:
        PresetError: If the system's weights are missing, unreadable or trained for another bottleneck.
        UsageError: If the `anonymize` extra is needed and not installed.
        EncoderUnavailableError: If a model cannot be downloaded.
        StreamGuardError: If the system has an ASR model and espeak-ng is not installed.
    """
    if isinstance(system, McAdamsSystem):
        return partial(_anonymize_with_mcadams, system)

    # The cheap checks come before any download.
    try:
        weights_digest = compute_file_digest(system.weights_path)
    except OSError as error:
        raise PresetError(
            f"cannot read the weights of {system.name}, {system.weights_path}: {error.strerror}"
        ) from error
    require_extra("anonymize", "transformers", extra="anonymize")
    prior_encoder = _load_prior_encoder(system.bottleneck, system.weights_path, weights_digest, device)
    if system.asr_model:
        find_espeak()

    content_source = HubModel(system.bottleneck.model.repository, system.bottleneck.model.revision)
    extract_content = _load_content_extractor(content_source, device)
    f0_controller = _load_f0_controller(compute_file_digest(F0_CONTROLLER_PATH))
    return Resynthesizer(system, extract_content, prior_encoder, f0_controller, PiperVits(), device)


def _anonymize_with_mcadams(system: McAdamsSystem, speech: Floats, seed: int) -> Floats:
    if system.speaker == "random":
        coefficient = np.random.default_rng(seed).uniform(*system.coefficient_range)
    else:
        coefficient = sum(system.coefficient_range) / 2
    return resample(apply_mcadams(speech, coefficient), ENCODER_SAMPLE_RATE, VITS_SAMPLE_RATE)


@cache
def _load_content_extractor(source: HubModel, device: torch.device) -> Callable[[Floats], ContentFeatures]:
    """Return the model with its last two short results cached, which halves the time of comparing systems."""
    _logger.info("Loading %s and the synthetic voice", source.repository)
    model = ContentModel(source, device)

    @lru_cache(2)
    def extract_from_bytes(samples: bytes) -> ContentFeatures:
        return model(np.frombuffer(samples, np.float32))

    return lambda speech: model(speech) if len(speech) > _MAX_CACHED_LENGTH else extract_from_bytes(speech.tobytes())


@lru_cache(8)
def _load_prior_encoder(
    bottleneck: BottleneckConfig, weights_path: Path, _weights_digest: str, device: torch.device
) -> PriorEncoder:
    return PriorEncoder.from_weights(bottleneck, weights_path).to(device)


@lru_cache(1)
def _load_f0_controller(_weights_digest: str) -> F0Controller:
    return F0Controller.from_weights()
