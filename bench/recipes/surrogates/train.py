"""Train the surrogate encoders on the output of `bench.recipes.surrogates.dataset`. The defaults need a GPU."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR

from bench.recipes.surrogates.batches import BatchSampler
from streamguard.adversarial.muon import Muon
from streamguard.adversarial.surrogates.network import EMBEDDING_SIZE, SurrogateConfig, SurrogateEncoder
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.runtime.parallel import get_cpu_count, map_ordered
from streamguard.runtime.torch_device import autocast_bf16, choose_device

LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.1
MARGIN, LOGIT_SCALE = 0.2, 30
# Fractions of the run: the learning rate's warm-up and decay, and the ramp of the margin and the perturbation.
WARM_UP_FRACTION, DECAY_FRACTION, RAMP_FRACTION = 0.05, 0.7, 0.3
LOG_INTERVAL = 200


class Recipe(NamedTuple):
    config: SurrogateConfig
    step_count: int
    adversarial_rms: float = 0  # mean RMS of the adversarial perturbation of the log filter banks


TDNN = SurrogateConfig(width=256, dilations=(1, 2, 3))
ECAPA = SurrogateConfig(width=256, dilations=(2, 3, 4), ecapa=True)
RESNET = SurrogateConfig(residual_blocks=((32, 2, 1), (64, 2, 2), (64, 1, 1), (96, 2, 1)), width=256)
BLEND = SurrogateConfig(residual_blocks=((32, 2, 1), (32, 2, 1)), width=192, dilations=(1, 2, 3), ecapa=True)
RECIPES = {  # The index of a recipe is its seed.
    "ecapa": Recipe(ECAPA, 3400),
    "resnet": Recipe(RESNET, 2100),
    "blend": Recipe(BLEND, 1700),
    "tdnn-robust": Recipe(TDNN, 3500, 0.1),
    "blend-robust": Recipe(BLEND, 900, 0.1),
}


class AdditiveMarginLoss(torch.nn.Module):
    """AM-softmax. A single class is rarely sampled, so its center is mostly a speaker term plus a variant term."""

    def __init__(self, variant_count, speaker_count):
        super().__init__()
        self.speaker_terms = torch.nn.Parameter(0.05 * torch.randn(1, speaker_count, EMBEDDING_SIZE))
        self.variant_terms = torch.nn.Parameter(0.05 * torch.randn(variant_count, 1, EMBEDDING_SIZE))
        self.class_terms = torch.nn.Parameter(0.05 * torch.randn(variant_count, speaker_count, EMBEDDING_SIZE))

    def forward(self, embeddings, labels, margin):
        centers = self.speaker_terms + 0.5 * (self.variant_terms + self.class_terms)
        centers = functional.normalize(centers.flatten(0, 1))
        cosines = functional.normalize(embeddings.float()) @ centers.T
        margins = torch.zeros_like(cosines).scatter_(1, labels[:, None], margin)
        return functional.cross_entropy(LOGIT_SCALE * (cosines - margins), labels)


def create_optimizers(network, margin_loss):
    """Return AdamW for the vectors and the class centers, and Muon for the network's matrices."""
    vectors = [parameter for parameter in network.parameters() if parameter.ndim == 1]
    matrices = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    adam_parameters = [*vectors, *margin_loss.parameters()]
    return [
        torch.optim.AdamW(adam_parameters, LEARNING_RATE, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY),
        Muon(matrices, LEARNING_RATE, weight_decay=WEIGHT_DECAY),
    ]


def perturb_features(features, mean_rms):
    """Return `features` moved along their gradient. The clean update supplies that, so it costs no extra pass."""
    rms = 2 * mean_rms * torch.rand(len(features), 1, 1, device=features.device)
    direction = features.grad / (features.grad.square().mean(dim=(1, 2), keepdim=True).sqrt() + 1e-20)
    return features.detach() + rms * direction


def train_surrogate(name, sampler, step_count, batch_size):
    """Return the trained `SurrogateEncoder` of the recipe `name`."""
    recipe, device = RECIPES[name], sampler.device
    torch.manual_seed(list(RECIPES).index(name))
    network = SurrogateEncoder(recipe.config).to(device, memory_format=torch.channels_last)
    margin_loss = AdditiveMarginLoss(sampler.variant_count, sampler.speaker_count).to(device)
    optimizers = create_optimizers(network, margin_loss)

    def compute_learning_rate_factor(step):
        progress = step / step_count
        return min(progress / WARM_UP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)

    def update_weights(features, labels, margin):
        with autocast_bf16(device):
            embeddings = network(features)
        loss = margin_loss(embeddings, labels, margin)
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    schedulers = [LambdaLR(optimizer, compute_learning_rate_factor) for optimizer in optimizers]
    for step in range(step_count):
        progress = step / step_count
        ramp = min(progress / RAMP_FRACTION, 1)
        features, labels = sampler.sample_batch(batch_size)
        loss = update_weights(features.requires_grad_(recipe.adversarial_rms > 0), labels, MARGIN * ramp)
        if recipe.adversarial_rms:
            update_weights(perturb_features(features, recipe.adversarial_rms * ramp), labels, MARGIN * ramp)
        for scheduler in schedulers:
            scheduler.step()
        if step % LOG_INTERVAL == 0:
            print(f"{name}: {progress:.0%}, loss {loss.item():.2f}", flush=True)
    return network


def read_speaker_waveform(path):
    speech = read_mono(path)
    return (0.05 * speech / speech.std()).astype(np.float16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a directory tree with one audio file per speaker")
    parser.add_argument("--output", type=Path, required=True, help="directory for the weights")
    parser.add_argument("--only", nargs="+", default=list(RECIPES), choices=RECIPES, help="recipes to train")
    parser.add_argument("--steps", type=int, help="default: each recipe's own")
    parser.add_argument("--batch-size", type=int, default=360, help="a multiple of 5")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    waveforms = list(map_ordered(read_speaker_waveform, find_audio_files(arguments.speech), get_cpu_count()))
    device = choose_device(arguments.device)
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True
    sampler = BatchSampler(waveforms, device)
    for name in arguments.only:
        network = train_surrogate(name, sampler, arguments.steps or RECIPES[name].step_count, arguments.batch_size)
        network.save_weights(arguments.output / f"{name}.safetensors")


if __name__ == "__main__":
    main()
