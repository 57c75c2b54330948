"""Train a converter of presets/weights/converters/. An interrupted run resumes.

The data is the training split (LibriSpeech train-clean-100, CC BY 4.0). The fine-tuning stage uses GE2E. Neither
stage uses CAM++.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from bench.common import read_training_speech
from bench.recipes.converters.basis import change_embedding_basis
from bench.recipes.converters.dataset import CACHE_DIRECTORY, CLIP_FRAMES, load_dataset
from bench.recipes.converters.losses import AdaINLoss, VQMIVCLoss, compute_consistency_loss
from bench.recipes.training import Checkpoint, create_trapezoid_schedule, print_progress, read_model_state
from streamguard.adversarial.muon import Muon
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.conv_bank.checkpoints import serialize_converter_checkpoint
from streamguard.encoders.conv_bank.config import (
    CONVERTER_PATHS,
    ConvBankConfig,
    ConverterConfig,
    MelConfig,
    QuantizerConfig,
)
from streamguard.encoders.loading import load_encoder
from streamguard.research.conversion.network import ConverterNetwork
from streamguard.runtime.atomic_write import write_atomically
from streamguard.runtime.parallel import retain_freed_memory
from streamguard.runtime.torch_device import autocast_bf16, choose_device

SPEAKER_ENCODER = ConvBankConfig(bank_width=24, width=96, strides=(1, 2, 1, 2, 1, 2), output_size=96)
CONTENT_ENCODER = ConvBankConfig(bank_width=24, width=96, strides=(1, 2, 1), output_size=16)
QUANTIZER = QuantizerConfig(width=192, code_size=32, code_count=512, decoder_widths=(128, 128, 96))
_make_config = partial(ConverterConfig, mel=MelConfig(), harmonics=True)
CONFIGS = {
    "adain-vc": _make_config(family="adain-vc", speaker=SPEAKER_ENCODER, content=CONTENT_ENCODER, decoder_width=128),
    "vqmivc": _make_config(family="vqmivc", speaker=SPEAKER_ENCODER, quantizer=QUANTIZER),
    "ge2e-vc": _make_config(family="adain-vc", speaker=None, content=CONTENT_ENCODER, decoder_width=128),
}
PRETRAINING_STEP_COUNTS = {"adain-vc": 7000, "vqmivc": 7000, "ge2e-vc": 2500}
PRETRAINING_LEARNING_RATE, FINE_TUNING_LEARNING_RATE, WEIGHT_DECAY = 0.003, 0.001, 0.05
CROP_FRAMES, CHECKPOINT_INTERVAL = 128, 100
BASIS_CLIP_LENGTH = 10 * ENCODER_SAMPLE_RATE


class Stage(NamedTuple):
    step_count: int
    batch_size: int
    learning_rate: float
    seed_offset: int
    is_fine_tuning: bool  # Fine-tuning adds the speaker consistency loss.


def get_checkpoint_path(name, *, is_fine_tuning):
    return CACHE_DIRECTORY / f"{name}-{'fine-tuning' if is_fine_tuning else 'pretraining'}.pt"


def sample_batch(dataset, batch_size, device):
    """Return a crop of each clip to reconstruct, and a disjoint one as `reference_mels`.

    The speaker encoder gets the disjoint crop, so that it cannot pass the words on.
    """
    clip_indices = torch.randint(len(dataset["mels"]), (batch_size, 1))
    half_crop = CROP_FRAMES // 2
    centers = torch.randint(CLIP_FRAMES, (batch_size, 1)).clamp(half_crop, CLIP_FRAMES - half_crop)
    frame_indices = centers - half_crop + torch.arange(CROP_FRAMES)
    gaps = torch.randint(CLIP_FRAMES - 2 * CROP_FRAMES, (batch_size, 1))
    reference_indices = (frame_indices + CROP_FRAMES + gaps) % CLIP_FRAMES
    cropped_keys = ("mels", "perturbed_mels", "f0_hz", "f0_contours")
    batch = {key: dataset[key][clip_indices, frame_indices] for key in cropped_keys}
    batch["reference_mels"] = dataset["mels"][clip_indices, reference_indices]
    batch["ge2e_embeddings"] = dataset["ge2e_embeddings"][clip_indices[:, 0]]
    return {key: values.to(device, torch.float32) for key, values in batch.items()}


def train_stage(name, modules, dataset, stage, device):
    """Train `modules`, a `ModuleDict` of the "network" and its "loss"."""
    network = modules["network"]
    speaker_input_key = "reference_mels" if network.config.speaker else "ge2e_embeddings"
    ge2e = load_encoder("ge2e").module.to(device)
    parameters = [parameter for parameter in modules.parameters() if parameter.requires_grad]
    optimizer = Muon(parameters, stage.learning_rate, weight_decay=WEIGHT_DECAY)
    scheduler = create_trapezoid_schedule(
        optimizer, stage.step_count, warm_up_steps=50, decay_slope=1.6, final_factor=0.02
    )
    checkpoint_path = get_checkpoint_path(name, is_fine_tuning=stage.is_fine_tuning)
    checkpoint = Checkpoint(checkpoint_path, modules, optimizer, scheduler)
    for step in range(checkpoint.restore_state() + 1, stage.step_count + 1):
        torch.manual_seed(stage.seed_offset + step)
        batch = sample_batch(dataset, stage.batch_size, device)
        progress = 1 if stage.is_fine_tuning else step / stage.step_count
        with autocast_bf16(device):
            embeddings = network.speaker_encoder(batch[speaker_input_key]).float()
            losses = modules["loss"](network, batch, embeddings, progress)
            if stage.is_fine_tuning:
                losses["consistency"] = 4 * compute_consistency_loss(network, batch, embeddings, ge2e)
        losses["centering"] = 0.1 * embeddings.mean(dim=0).square().sum() / embeddings.square().sum(dim=1).mean()
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        scheduler.step()
        if step % CHECKPOINT_INTERVAL == 0 or step == stage.step_count:
            checkpoint.save_state()
            print_progress(step, stage.step_count, losses)


def initialize_from_adain_vc(modules):
    """Load the pretrained `adain-vc` except for its speaker encoder, and freeze the content encoder."""
    checkpoint_path = get_checkpoint_path("adain-vc", is_fine_tuning=False)
    if not checkpoint_path.exists():
        raise SystemExit(f"{checkpoint_path} does not exist: train adain-vc first")
    state = {key: value for key, value in read_model_state(checkpoint_path).items() if ".speaker_encoder." not in key}
    modules.load_state_dict(state, strict=False)
    modules["network"].content_encoder.requires_grad_(False)


def save_converter(network, path):
    state = {key: value.half() if value.is_floating_point() else value for key, value in network.state_dict().items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_converter_checkpoint(network.config, state))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS, help="ge2e-vc starts from the pretraining checkpoint of adain-vc")
    parser.add_argument("--steps", type=int, help="pretraining steps (default: 7000, or 2500 for ge2e-vc)")
    parser.add_argument("--fine-tuning-steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32, help="at least 4; fine-tuning uses half of it")
    parser.add_argument("--clips", type=int, default=7000, help="number of augmented 6 s clips in the dataset")
    parser.add_argument("--output", type=Path, help="path of the weights (default: that of the shipped converter)")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    retain_freed_memory()
    torch.manual_seed(0)
    name, device = arguments.name, choose_device("auto")
    config = CONFIGS[name]
    dataset = load_dataset(arguments.clips)
    network = ConverterNetwork(config)
    network.mel.load_state_dict({key: dataset[key] for key in ("mean", "std")})
    loss = VQMIVCLoss(config) if config.quantizer else AdaINLoss()
    modules = torch.nn.ModuleDict({"network": network, "loss": loss}).to(device)
    if not config.speaker:
        initialize_from_adain_vc(modules)

    step_count, batch_size = arguments.steps or PRETRAINING_STEP_COUNTS[name], arguments.batch_size
    pretraining = Stage(step_count, batch_size, PRETRAINING_LEARNING_RATE, seed_offset=0, is_fine_tuning=False)
    fine_tuning = Stage(
        arguments.fine_tuning_steps,
        batch_size // 2,
        FINE_TUNING_LEARNING_RATE,
        seed_offset=step_count,
        is_fine_tuning=True,
    )
    for stage in (pretraining, fine_tuning):
        train_stage(name, modules, dataset, stage, device)
    if config.speaker:
        waveforms = [waveform[:BASIS_CLIP_LENGTH] for _, waveform in read_training_speech(max_file_count=2)]
        change_embedding_basis(network.cpu(), waveforms, dataset)
    save_converter(network, arguments.output or CONVERTER_PATHS[name])


if __name__ == "__main__":
    main()
