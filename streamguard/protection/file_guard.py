"""Completes a profile with its guard for files."""

from dataclasses import replace

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.quality_controller import estimate_pesq
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import GuardPreset
from streamguard.config.profile import Profile
from streamguard.engine.guard import predict_gains_db
from streamguard.engine.shaper import apply_band_gains
from streamguard.protection.gain_scale_search import find_quality_scale

_FILE_PESQ_INCREASE = 0.15  # In a file, the optimizer adds to the guard where needed, which costs some of this.


def add_file_guard(profile: Profile, network: GuardNetwork, preset: GuardPreset, clips: Floats) -> Profile:
    """Return `profile` with the look-ahead graph of `network`, scaled so that files have their target quality.

    Args:
        profile: Holds the graph of `network` for streams.
        clips: (clips, samples) at 16 kHz, of the speaker, after any warp.
    """
    profile = replace(profile, lookahead_graph=network.to_onnx(lookahead=True))
    target_pesq = preset.enrollment.target_pesq
    if target_pesq is None:
        return profile
    shaping = preset.shaping.add_margin(profile.settings.extra_margin_db)
    gains_db = [predict_gains_db(profile, shaping, clip[:, None], ENCODER_SAMPLE_RATE) for clip in clips]

    def estimate_scaled_pesq(scale: float) -> float:
        outputs = [
            apply_band_gains(clip[:, None], ENCODER_SAMPLE_RATE, shaping, np.float32(scale) * gains)[:, 0]
            for clip, gains in zip(clips, gains_db, strict=True)
        ]
        return estimate_pesq(clips, np.stack(outputs))

    file_gain_scale = find_quality_scale(estimate_scaled_pesq, target_pesq + _FILE_PESQ_INCREASE)
    return replace(profile, settings=profile.settings.model_copy(update={"file_gain_scale": file_gain_scale}))
