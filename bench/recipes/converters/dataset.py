"""Training data of the converters: clips of the training speakers with random speed, room and microphone."""

import numpy as np
import torch
from torch.nn import functional

from bench.common import OUTPUT_DIRECTORY, read_training_speech
from bench.recipes.training import load_or_compute
from streamguard.adversarial.transforms.augmentation import augment_speech
from streamguard.audio.pitch import estimate_f0, normalize_log_f0
from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.encoders.config import load_catalog
from streamguard.encoders.conv_bank.config import MelConfig
from streamguard.encoders.features.log_mel import LogMel
from streamguard.encoders.ge2e import GE2E
from streamguard.runtime.model_store import fetch_weights
from streamguard.runtime.parallel import map_ordered
from streamguard.runtime.torch_device import autocast_bf16, partition_threads

CACHE_DIRECTORY = OUTPUT_DIRECTORY / "converters"
CLIP_FRAMES = 384  # 6 s
ENVELOPE_QUEFRENCY_COUNT = 30  # Under 2 ms, which is shorter than any pitch period.
LOG_SPEED_STD = 0.08
EQ_KNOT_COUNT = 10
CPU = torch.device("cpu")


def warp_frequencies(spectra, ratio):
    """Return `spectra` (frames, bins) with all frequencies multiplied by `ratio`, reflected at the Nyquist bin."""
    last_bin = spectra.shape[1] - 1
    positions = last_bin - (torch.arange(last_bin + 1) / ratio - last_bin).abs()
    lower_bins = positions.long().clamp(max=last_bin - 1)
    return spectra[:, lower_bins].lerp(spectra[:, lower_bins + 1], positions - lower_bins)


def perturb_speaker(magnitudes, rng):
    """Return `magnitudes` (frames, bins) with random formants, pitch and EQ, at the same energy.

    A content encoder with this input cannot pass the speaker on. A small model learns that much faster from the
    perturbation than from its bottleneck alone.
    """
    log_magnitudes = (magnitudes + 1e-4).log()
    bin_count = magnitudes.shape[1]
    quefrencies = torch.arange(ENVELOPE_QUEFRENCY_COUNT)[:, None]
    dct_basis = torch.cos(torch.pi * quefrencies * (torch.arange(bin_count) + 0.5) / bin_count)
    dct_basis = functional.normalize(dct_basis, dim=1)
    envelope = log_magnitudes @ dct_basis.T @ dct_basis
    formant_ratio = np.exp(rng.uniform(-0.2, 0.2))
    pitch_ratio = np.exp(rng.uniform(-0.55, 0.55))
    knot_positions = np.linspace(0, bin_count**0.5, EQ_KNOT_COUNT)
    log_eq_gains = np.interp(np.arange(bin_count) ** 0.5, knot_positions, rng.normal(0, 0.5, EQ_KNOT_COUNT))
    warped = warp_frequencies(envelope, formant_ratio) + warp_frequencies(log_magnitudes - envelope, pitch_ratio)
    perturbed = (warped + torch.from_numpy(log_eq_gains).float()).exp()
    return perturbed * magnitudes.norm() / perturbed.norm()


def build_dataset(clip_count):
    waveforms = [waveform for _, waveform in read_training_speech()]
    # The few speakers with much speech supply the variety of words, so they are sampled more often.
    sampling_weights = np.array([len(waveform) for waveform in waveforms]) ** 0.3
    front_end = LogMel(MelConfig())
    ge2e = GE2E.from_checkpoint(fetch_weights("ge2e", load_catalog()["ge2e"].source))
    hop_length = front_end.config.hop_length

    @torch.no_grad()
    def build_example(index):
        rng = np.random.default_rng(index)
        waveform = waveforms[rng.choice(len(waveforms), p=sampling_weights / sampling_weights.sum())]
        speech = augment_speech(waveform, (CLIP_FRAMES - 1) * hop_length, rng, LOG_SPEED_STD)
        magnitudes = front_end.compute_magnitudes(torch.from_numpy(speech)[None])[0]
        with autocast_bf16(CPU):
            embedding = ge2e(torch.from_numpy(normalize_and_trim(speech))[None])[0].float()
        f0_hz = estimate_f0(speech, hop_length)
        return {
            "mels": front_end.standardize_mels(magnitudes @ front_end.filters).half(),
            "perturbed_mels": front_end.standardize_mels(perturb_speaker(magnitudes, rng) @ front_end.filters).half(),
            "f0_hz": torch.from_numpy(f0_hz),
            "f0_contours": torch.from_numpy(normalize_log_f0(f0_hz)),
            "ge2e_embeddings": functional.normalize(embedding, dim=0),
        }

    with partition_threads(CPU, clip_count) as worker_count:
        examples = list(map_ordered(build_example, range(clip_count), worker_count))
    dataset = {key: torch.stack([example[key] for example in examples]) for key in examples[0]}
    std, mean = torch.std_mean(dataset["mels"][::10].float(), dim=(0, 1))
    for key in ("mels", "perturbed_mels"):
        dataset[key].sub_(mean).div_(std)
    return dataset | {"mean": mean, "std": std}


def load_dataset(clip_count):
    """Return the dataset as a dict of tensors, cached in out/.

    `mels` and `perturbed_mels` are (clip_count, CLIP_FRAMES, bins), standardized by `mean` and `std` (bins,).
    `f0_hz` and `f0_contours` are (clip_count, CLIP_FRAMES), and `ge2e_embeddings` is (clip_count, 256).
    """
    return load_or_compute(CACHE_DIRECTORY / f"dataset-{clip_count}.pt", lambda: build_dataset(clip_count))
