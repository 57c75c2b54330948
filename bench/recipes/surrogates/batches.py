"""Training batches of the surrogates, augmented on the device.

Five speeds and three vocal tract lengths make fifteen classes of each real speaker.
"""

import numpy as np
import torch
from torch.nn import functional

from streamguard.adversarial.surrogates.network import MEL_BIN_COUNT
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.config import FrontEndConfig
from streamguard.encoders.features.front_ends import KaldiFbank
from streamguard.engine.filter_design import hz_to_mel, mel_to_hz

CLIP_LENGTH = 2 * ENCODER_SAMPLE_RATE
CROP_LENGTHS = (27_000, 29_400, 32_000, 35_000, 37_800)  # Fast FFT sizes. Each is resampled to CLIP_LENGTH.
FORMANT_RATIOS = (0.92, 1, 1.08)
RIR_LENGTH, ENVELOPE_BANDWIDTH_HZ, MAX_MASKED_BINS = 6000, 130, 8


def make_formant_shift_matrix(ratio):
    """Return the matrix that shifts the envelope of log filter banks by `ratio`, and leaves their harmonics."""
    center_hz = mel_to_hz(np.linspace(hz_to_mel(20), hz_to_mel(8000), MEL_BIN_COUNT + 2)[1:-1])
    bandwidth_hz = np.maximum(ENVELOPE_BANDWIDTH_HZ, np.gradient(center_hz))[:, None]

    def make_smoothing_matrix(sampled_hz):
        kernels = np.exp(-0.5 * ((center_hz[:, None] - sampled_hz) / bandwidth_hz) ** 2)
        return kernels / kernels.sum(axis=0)

    return np.eye(MEL_BIN_COUNT) + make_smoothing_matrix(center_hz / ratio) - make_smoothing_matrix(center_hz)


class BatchSampler:
    def __init__(self, waveforms, device):
        """`waveforms` holds one mono 16 kHz array per speaker, each longer than the longest of `CROP_LENGTHS`."""
        self.device = device
        self.speaker_count = len(waveforms)
        self.variant_count = len(CROP_LENGTHS) * len(FORMANT_RATIOS)
        self._speech = torch.cat([torch.from_numpy(waveform).to(device) for waveform in waveforms])
        self._lengths = torch.tensor([len(waveform) for waveform in waveforms], device=device)
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._speaker_cdf = (self._lengths.sqrt() / self._lengths.sqrt().sum()).cumsum(0)[:-1]
        matrices = np.stack([make_formant_shift_matrix(ratio) for ratio in FORMANT_RATIOS])
        self._formant_matrices = torch.tensor(matrices, device=device).float()
        self._fbank = KaldiFbank(FrontEndConfig(kind="fbank")).to(device)
        self._frequency_hz = torch.fft.rfftfreq(CLIP_LENGTH, 1 / ENCODER_SAMPLE_RATE, device=device)

    def sample_batch(self, batch_size):
        """Return features (batch_size, frames, MEL_BIN_COUNT) and class labels. `batch_size` is a multiple of 5."""
        speakers = torch.bucketize(self._sample_uniform(batch_size, 0, 1)[:, 0], self._speaker_cdf)
        speaker_groups = speakers.chunk(len(CROP_LENGTHS))
        spectra = torch.cat(list(map(self._sample_crop_spectra, speaker_groups, CROP_LENGTHS)))
        speed_indices = torch.arange(batch_size, device=self.device) * len(CROP_LENGTHS) // batch_size
        formant_indices = torch.randint(len(FORMANT_RATIOS), (batch_size,), device=self.device)
        # Most speakers have one recording session. Without these augmentations the encoder learns their rooms.
        spectra = self._apply_lowpass(self._add_noise(self._add_reverb(spectra)))
        waveforms = torch.fft.irfft(spectra, CLIP_LENGTH)
        rms = 10 ** (self._sample_uniform(batch_size, -36, -16) / 20)
        waveforms *= rms / (waveforms.std(dim=1, keepdim=True) + 1e-9)
        features = self._mask_frequencies(self._fbank(waveforms) @ self._formant_matrices[formant_indices])
        variants = formant_indices * len(CROP_LENGTHS) + speed_indices
        return features, variants * self.speaker_count + speakers

    def _sample_uniform(self, row_count, low, high):
        """Return (row_count, 1)."""
        return low + (high - low) * torch.rand(row_count, 1, device=self.device)

    def _sample_crop_spectra(self, speakers, crop_length):
        """Return the spectra of random crops, truncated or padded to those of `CLIP_LENGTH` samples."""
        offsets = (self._lengths[speakers] - crop_length) * self._sample_uniform(len(speakers), 0, 1)[:, 0]
        starts = self._starts[speakers] + offsets.long()
        crops = self._speech[starts[:, None] + torch.arange(crop_length, device=self.device)].float()
        bin_count = len(self._frequency_hz)
        spectra = torch.fft.rfft(crops)[:, :bin_count]
        return functional.pad(spectra, (0, bin_count - spectra.shape[1]))

    def _scale_randomly(self, signals, probability, min_db, max_db):
        """Return each row at a random norm between `min_db` and `max_db` with `probability`, and else as zeros."""
        norms = 10 ** (self._sample_uniform(len(signals), min_db, max_db) / 20)
        norms = norms * (self._sample_uniform(len(signals), 0, 1) < probability)
        return signals * (norms / (torch.linalg.vector_norm(signals, dim=1, keepdim=True) + 1e-9))

    def _add_reverb(self, spectra):
        times_s = torch.arange(RIR_LENGTH, device=self.device) / ENCODER_SAMPLE_RATE
        reflections = torch.randn(len(spectra), RIR_LENGTH, device=self.device)
        rt60_s = self._sample_uniform(len(spectra), 0.1, 0.7)
        rir_tails = self._scale_randomly(reflections * 1000 ** -(times_s / rt60_s), 0.45, -16, 2)
        return spectra * (1 + torch.fft.rfft(rir_tails, CLIP_LENGTH))

    def _add_noise(self, spectra):
        """Add colored noise, and the previous clip of the batch as an interfering speaker."""
        eq_knots_db = 5 * torch.randn(len(spectra), 1, 12, device=self.device)
        eq_gain_db = functional.interpolate(eq_knots_db, len(self._frequency_hz), mode="linear")[:, 0]
        white_noise = torch.randn_like(spectra)
        tilt = (1 + self._frequency_hz / 150) ** -self._sample_uniform(len(spectra), 0, 1.2)
        colored_noise = self._scale_randomly(white_noise * (10 ** (eq_gain_db / 20) * tilt), 0.6, -35, -8)
        interference = self._scale_randomly(spectra.roll(1, 0), 0.2, -28, -13)
        return spectra + (colored_noise + interference) * torch.linalg.vector_norm(spectra, dim=1, keepdim=True)

    def _apply_lowpass(self, spectra):
        """Most cutoffs lie above the Nyquist frequency, and have no effect."""
        return spectra * (self._frequency_hz < self._sample_uniform(len(spectra), 3500, 25_000))

    def _mask_frequencies(self, features):
        """Zero a random band in half of the clips, as in SpecAugment."""
        band_starts = self._sample_uniform(len(features), 0, MEL_BIN_COUNT)
        band_widths = self._sample_uniform(len(features), -MAX_MASKED_BINS, MAX_MASKED_BINS)
        offsets = torch.arange(MEL_BIN_COUNT, device=self.device) - band_starts
        keep_mask = (offsets < 0) | (offsets > band_widths)
        return features * keep_mask[:, None]
