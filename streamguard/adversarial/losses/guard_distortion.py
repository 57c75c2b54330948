"""The quality loss of guard training."""

import torch
from torch import Tensor, nn

from streamguard.adversarial.losses.disturbance import DisturbanceModel
from streamguard.adversarial.losses.perceptual import PerceptualLoss, make_analysis_band_matrix, measure_levels
from streamguard.config.preset import EnrollmentConfig, ShapingConfig

_NOISE_BAND_COUNT = 18  # Up to 1.6 kHz. Above that, a boost barely changes DNSMOS.
_WEAK_RELATIVE_POWER = 0.1  # Of a band's mean. A weaker frame holds mostly noise and reverberation in that band.


class GuardDistortionLoss(nn.Module):
    """The weighted sum of the perceptual losses, the change of the long-term spectrum, and the boost of noise."""

    band_matrix: Tensor

    def __init__(self, config: EnrollmentConfig, shaping: ShapingConfig) -> None:
        super().__init__()
        self._config = config
        self.perceptual_loss, self.disturbance_model = PerceptualLoss(config.loss_weights), DisturbanceModel()
        self.register_buffer("band_matrix", torch.from_numpy(make_analysis_band_matrix(shaping)))

    def forward(self, clean: Tensor, shaped: Tensor, frame_offset: Tensor) -> Tensor:
        """Return the scalar loss of `shaped` (clips, samples). `frame_offset` is that of `compute_power`."""
        config = self._config
        powers = [self.perceptual_loss.compute_power(waveforms, frame_offset) for waveforms in (clean, shaped)]
        frame_weight = clean.new_full((), 1 / powers[0].shape[:2].numel())
        loss: Tensor = self.perceptual_loss(*powers, measure_levels(clean), frame_weight)
        # The square weights the most distorted recordings most.
        loss = loss + config.disturbance_weight * self.disturbance_model(*powers).square().mean()

        clean_bands, shaped_bands = (power @ self.band_matrix + 1e-9 for power in powers)
        long_term_gain_db = 10 * (shaped_bands.sum(dim=1) / clean_bands.sum(dim=1)).log10()
        is_weak = clean_bands < _WEAK_RELATIVE_POWER * clean_bands.mean(dim=1, keepdim=True)
        noise_boost_db = (10 * (shaped_bands / clean_bands).log10().relu() * is_weak)[..., :_NOISE_BAND_COUNT]
        loss = loss + config.long_term_spectrum_weight * long_term_gain_db.square().mean()
        total_loss: Tensor = loss + config.noise_boost_weight * noise_boost_db.square().mean()
        return total_loss
