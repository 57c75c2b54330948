"""Expectation over transformation: random gain, white noise and a 3.8 kHz low-pass."""

import math
from functools import cache

import torch
from torch import Tensor

from streamguard.audio.preprocessing import MAX_NORMAL_RMS, MIN_NORMAL_RMS
from streamguard.config.constants import ENCODER_SAMPLE_RATE

EOT_VALUE_COUNT = 5
_NOISE_LENGTH = 20 * ENCODER_SAMPLE_RATE  # Twice the longest window.
_KEEP_LEVEL_PROBABILITY = 0.6
_LEVEL_RANGE_DB = 14  # From -30 dBFS, to which Resemblyzer boosts quiet speech, up to the level of a loud podcast.
_SNR_RANGE_DB = 20
_LOWPASS_CUTOFF_HZ = 3800  # The telephone band.


def apply_eot(windows: Tensor, lowpass_probability: float, min_snr_db: float, random_values: Tensor) -> Tensor:
    """Transform each window independently, so that the perturbation survives the channel to an attacker's encoder.

    Args:
        windows: (batch, samples) at 16 kHz.
        lowpass_probability: The probability that a window is limited to the telephone band.
        min_snr_db: Of the strongest noise, which masks the low-level detail that codecs and denoisers remove.
        random_values: (batch, EOT_VALUE_COUNT), uniform in [0, 1). The result depends on no other random state.

    Returns:
        (batch, samples), differentiable with respect to `windows`.
    """
    device, sample_count = windows.device, windows.shape[1]
    keep_level_draw, level_draw, snr_draw, lowpass_draw, noise_draw = random_values.split(1, dim=1)
    rms = windows.detach().square().mean(dim=1, keepdim=True).sqrt() + 1e-9
    noise_starts = (noise_draw[:, 0] * (_NOISE_LENGTH - sample_count)).long()
    noise = _make_noise(device).unfold(0, sample_count, 1)[noise_starts]
    normalized = windows / rms + noise * _convert_db_to_gain(-min_snr_db - _SNR_RANGE_DB * snr_draw)
    if lowpass_probability:
        is_passband = torch.fft.rfftfreq(sample_count, 1 / ENCODER_SAMPLE_RATE, device=device) < _LOWPASS_CUTOFF_HZ
        bin_mask = is_passband | (lowpass_draw >= lowpass_probability)
        normalized = torch.fft.irfft(torch.fft.rfft(normalized) * bin_mask, sample_count)
    original_rms = rms.clamp(MIN_NORMAL_RMS, MAX_NORMAL_RMS)
    random_rms = MIN_NORMAL_RMS * _convert_db_to_gain(_LEVEL_RANGE_DB * level_draw)
    return normalized * torch.where(keep_level_draw < _KEEP_LEVEL_PROBABILITY, original_rms, random_rms)


@cache
def _make_noise(device: torch.device) -> Tensor:
    return torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0)).to(device)


def _convert_db_to_gain(gain_db: Tensor) -> Tensor:
    return torch.exp(gain_db * (math.log(10) / 20))
