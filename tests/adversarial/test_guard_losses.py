import numpy as np
import pytest
import torch

from streamguard.adversarial.losses.guard_distortion import GuardDistortionLoss
from streamguard.adversarial.quality_controller import estimate_pesq
from streamguard.config.preset import load_preset
from streamguard.engine.shaper import apply_band_gains
from streamguard.scoring.quality import compute_pesq

PRESET = load_preset("live")


@pytest.mark.parametrize("gain_std_db", [0, 1.5, 3])
def test_disturbance_model_is_near_pesq_and_errs_low(speech, gain_std_db):
    clip = speech[:96_000]
    gains_db = np.random.default_rng(0).normal(0, gain_std_db, (190, 40)).astype(np.float32).repeat(4, axis=0)
    gains_db[:, 0] = 0
    output = apply_band_gains(clip[:, None], 16_000, PRESET.shaping.add_margin(6), gains_db)[:, 0]
    # Random gains have bursts, which only the standard limits. test_quality_controller.py compares a guard's output.
    assert -0.3 < estimate_pesq(clip[None], output[None]) - compute_pesq(clip, output) < 0.05


@pytest.mark.parametrize("level", [0, 1e-4, 1])
def test_gradient_is_finite_for_silence_and_unchanged_speech(speech, level):
    clean = level * torch.tensor(np.pad(speech[None, :16_000], ((0, 0), (8000, 0))))
    shaped = clean.clone().requires_grad_()
    GuardDistortionLoss(PRESET.enrollment, PRESET.shaping)(clean, shaped, torch.zeros(1, dtype=torch.int64)).backward()
    assert shaped.grad.isfinite().all()


def test_noise_cost_applies_to_boosted_pauses_only(speech):
    pause = np.random.default_rng(0).normal(0, 1e-4, 16_000).astype(np.float32)
    clean, frame_offset = torch.tensor(np.concatenate([speech[:16_000], pause])[None]), torch.zeros(1).long()

    def compute_noise_cost(pause_gain):
        shaped = torch.cat([clean[:, :17_000], pause_gain * clean[:, 17_000:]], dim=1)
        configs = [PRESET.enrollment.model_copy(update={"noise_boost_weight": weight}) for weight in (0, 1)]
        without_cost, with_cost = (GuardDistortionLoss(c, PRESET.shaping)(clean, shaped, frame_offset) for c in configs)
        return float(with_cost - without_cost)

    assert compute_noise_cost(2) == pytest.approx(6**2 * 15 / 32, rel=0.1)
    assert compute_noise_cost(0.5) < 0.1
