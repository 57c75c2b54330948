import pytest
import torch

from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.guard_trainer import GuardTrainer, TrainingSpeaker
from streamguard.adversarial.quality_controller import adjust_quality_weight, measure_quality
from streamguard.config.preset import load_preset


def test_weight_rises_under_target_and_falls_above_it(speech):
    preset, clips, speakers = load_preset("live"), speech[None, :64_000], [TrainingSpeaker(speech, {})]
    trainer = GuardTrainer(load_base_guard({}), speakers, preset.shaping, preset.enrollment, torch.device("cpu"))
    measured_pesq = measure_quality(clips, trainer.shape_clips(clips))["pesq"]
    assert adjust_quality_weight(trainer, clips, target_pesq=4.64) == pytest.approx(measured_pesq, abs=0.1)
    assert trainer.quality_weight > 1
    adjust_quality_weight(trainer, clips, target_pesq=2)
    assert trainer.quality_weight < 1
