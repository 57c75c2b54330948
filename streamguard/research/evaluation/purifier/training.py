"""Trains a purifier on pairs of clean and protected speech, and caches its weights."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.research.evaluation.purifier.network import Purifier
from streamguard.runtime.atomic_write import write_atomically

logger = logging.getLogger(__name__)

_RECIPE_VERSION = 1  # Increment it when the network or the training changes, to invalidate the cached weights.
_BATCH_SIZE, _CROP_FRAMES = 16, 128
_CLEAN_CROP_COUNT = 2  # per batch. Thresholds are set on clean speech through the purifier, so it must pass intact.
_LEARNING_RATE, _WEIGHT_DECAY = 4e-3, 0.1
_LEVEL_JITTER_DB = 3
_VALIDATION_SPEAKER_STRIDE, _VALIDATION_INTERVAL_STEPS = 10, 100


class TrainingPair(NamedTuple):
    speaker: str
    clean: Floats  # mono at 16 kHz
    protected: Floats  # aligned with `clean`


@dataclass(frozen=True)
class TrainedPurifier:
    """A purifier, and its mean absolute band level error on the validation speakers, who are not trained on."""

    network: Purifier
    speaker_count: int
    duration_s: float
    initial_error_db: float
    final_error_db: float


def get_or_train_purifier(
    pairs: Sequence[TrainingPair], step_count: int, seed: int, device: torch.device, directory: Path
) -> TrainedPurifier:
    """Return a purifier on the CPU. `pairs` need two or more speakers. The weights are cached in `directory`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Purifier()
    speakers = list(dict.fromkeys(pair.speaker for pair in pairs))
    validation_speakers = speakers[1::_VALIDATION_SPEAKER_STRIDE]
    validation_levels = _compute_levels(network, [pair for pair in pairs if pair.speaker in validation_speakers])
    initial_error_db = _measure_error_db(network, validation_levels)

    waveforms = (waveform for pair in pairs for waveform in (pair.clean, pair.protected))
    path = directory / f"{compute_cache_key(f'{_RECIPE_VERSION} {step_count} {seed}', *waveforms)[:16]}.safetensors"
    if not path.exists():
        logger.info("Training a purifier for %d steps", step_count)
        training_levels = _compute_levels(network, [pair for pair in pairs if pair.speaker not in validation_speakers])
        weights = _train_network(
            copy.deepcopy(network).to(device),
            training_levels.to(device),
            validation_levels.to(device),
            step_count,
            seed,
        )
        with write_atomically(path) as temporary_path:
            safetensors.torch.save_file(weights, temporary_path)
    network.load_state_dict(safetensors.torch.load_file(path))
    duration_s = sum(len(pair.clean) for pair in pairs) / ENCODER_SAMPLE_RATE
    final_error_db = _measure_error_db(network, validation_levels)
    return TrainedPurifier(network, len(speakers), duration_s, initial_error_db, final_error_db)


def _compute_levels(network: Purifier, pairs: Sequence[TrainingPair]) -> Tensor:
    """Return (2, bands, frames): the clean and the protected levels of all `pairs`, joined in time."""
    levels = [
        torch.stack([network.compute_levels_db(speech, pair.protected) for speech in (pair.clean, pair.protected)])
        for pair in pairs
    ]
    return torch.cat(levels, dim=2)


def _train_network(
    network: Purifier, training_levels: Tensor, validation_levels: Tensor, step_count: int, seed: int
) -> dict[str, Tensor]:
    """Return the weights with the lowest validation error."""
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / step_count, 1 - step / step_count)
    )
    generator = torch.Generator().manual_seed(seed)
    best_weights, best_error_db = copy.deepcopy(network.state_dict()), _measure_error_db(network, validation_levels)
    for step in range(1, step_count + 1):
        clean_db, protected_db = _sample_batch(training_levels, generator)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.smooth_l1_loss(protected_db + network(protected_db), clean_db))
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        scheduler.step()
        if step % _VALIDATION_INTERVAL_STEPS == 0 or step == step_count:
            error_db = _measure_error_db(network, validation_levels)
            logger.debug("Purifier step %d: validation error %.3f dB", step, error_db)
            if error_db < best_error_db:
                best_weights, best_error_db = copy.deepcopy(network.state_dict()), error_db
    return best_weights


def _sample_batch(levels: Tensor, generator: torch.Generator) -> Tensor:
    """Return random crops (2, batch, bands, frames) of `levels` (2, bands, frames)."""
    frame_count = levels.shape[2]
    starts = torch.randint(frame_count, (_BATCH_SIZE, 1), generator=generator)
    crops = levels[:, :, (starts + torch.arange(_CROP_FRAMES)) % frame_count].transpose(1, 2).contiguous()
    crops[1, :_CLEAN_CROP_COUNT] = crops[0, :_CLEAN_CROP_COUNT]
    return crops + _LEVEL_JITTER_DB * torch.randn(_BATCH_SIZE, 1, 1, generator=generator).to(levels.device)


@torch.no_grad()
def _measure_error_db(network: Purifier, levels: Tensor) -> float:
    clean_db, protected_db = levels[:, None]
    return float((protected_db + network(protected_db) - clean_db).abs().mean())
