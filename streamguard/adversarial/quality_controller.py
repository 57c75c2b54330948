"""Feedback from a guard's measured quality to the weight of its distortion loss.

A constant weight leaves some voices far more distorted than others.
"""

import math

import torch
from streamguard_kernels.jit import Floats

from streamguard.adversarial.guard_trainer import GuardTrainer
from streamguard.adversarial.losses.disturbance import DisturbanceModel, convert_disturbance_to_pesq
from streamguard.adversarial.losses.perceptual import compute_frame_power
from streamguard.scoring.quality_meter import QualityMeter

_FEEDBACK_GAIN = 1.0  # Change of the weight's logarithm for each point of PESQ under the target.
_MIN_WEIGHT, _MAX_WEIGHT = 0.1, 30


def measure_quality(originals: Floats, outputs: Floats) -> dict[str, float]:
    """Return `QualityMeter`'s means over the clips `outputs` (clips, samples) at 16 kHz."""
    meter = QualityMeter()
    for original, output in zip(originals, outputs, strict=True):
        meter.add_pair(original, output)
    return meter.get_means()


def estimate_pesq(originals: Floats, outputs: Floats) -> float:
    """Return the mean PESQ of `outputs` (clips, samples) at 16 kHz, as `DisturbanceModel` estimates it."""
    powers = [compute_frame_power(torch.tensor(clips)) for clips in (originals, outputs)]
    return float(convert_disturbance_to_pesq(DisturbanceModel()(*powers)).mean())


def measure_or_estimate_pesq(originals: Floats, outputs: Floats) -> float:
    """Return the mean PESQ of `outputs`, or `estimate_pesq` without the optional `pesq` package."""
    return measure_quality(originals, outputs).get("pesq") or estimate_pesq(originals, outputs)


def adjust_quality_weight(trainer: GuardTrainer, clips: Floats, target_pesq: float) -> float:
    """Move `trainer.quality_weight` one step towards the value at which the guard has `target_pesq`.

    Args:
        clips: (clips, samples) at 16 kHz, for `GuardTrainer.shape_clips`.

    Returns:
        The guard's current result of `estimate_pesq`.
    """
    pesq = estimate_pesq(clips, trainer.shape_clips(clips))
    trainer.quality_weight.mul_(math.exp(_FEEDBACK_GAIN * (target_pesq - pesq))).clamp_(_MIN_WEIGHT, _MAX_WEIGHT)
    return pesq
