"""Train the prior encoder of an anonymization system, and the shared F0 controller if its file is missing.

The data is the training split (LibriSpeech train-clean-100, CC BY 4.0) and speech that VITS synthesizes. No speaker
encoder is involved. Requires espeak-ng. An interrupted run resumes.
"""

import argparse
from pathlib import Path

import torch

from bench.recipes.anonymizers.dataset import ALIGNER_SYNTHESIS_COUNT, AnonymizerDataset
from bench.recipes.anonymizers.f0_controller import fit_f0_controller
from bench.recipes.anonymizers.targets import align_with_cca, align_with_prior_encoder
from bench.recipes.training import Checkpoint, create_trapezoid_schedule, load_or_compute, print_progress
from streamguard.adversarial.muon import Muon
from streamguard.anonymize.content import ContentFeatures
from streamguard.anonymize.f0_controller import F0_CONTROLLER_PATH, F0Controller
from streamguard.anonymize.prior import PriorEncoder
from streamguard.config.system import ResynthesisSystem, load_system
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.runtime.hub_models import HubModel
from streamguard.runtime.parallel import retain_freed_memory
from streamguard.runtime.torch_device import autocast_bf16, choose_device

BATCH_SIZE, CROP_FRAMES = 32, 96
LEARNING_RATE, WEIGHT_DECAY = 0.004, 0.1
STEP_COUNT, EXTENDED_STEP_COUNT, CHECKPOINT_INTERVAL = 1000, 2500, 100
CHANNEL_DROPOUT, FRAME_DROPOUT, SPEED_RANGE = 0.15, 0.05, 0.3
MIN_DROPOUT_CHANNELS = 100  # Logits have fewer channels, and get no channel dropout.


def sample_batch(inputs, targets, *, extended):
    """Return random crops of `inputs` (frames, size) with dropout, and of `targets` (frames, 2, latent_size)."""
    frame_count, channel_count = inputs.shape
    offsets = torch.arange(CROP_FRAMES)
    frame_indices = torch.randint(frame_count - CROP_FRAMES, (BATCH_SIZE, 1)) + offsets
    if extended:
        speed_offsets = offsets * (torch.rand(BATCH_SIZE, 1) - 0.5) * SPEED_RANGE
        frame_indices = (frame_indices + speed_offsets).long() % frame_count
    dropout = CHANNEL_DROPOUT if channel_count > MIN_DROPOUT_CHANNELS else 0
    channel_mask = (torch.rand(BATCH_SIZE, 1, channel_count) > dropout).float()
    features = inputs[frame_indices] * (channel_mask / channel_mask.mean()).to(inputs.dtype)
    if extended:  # wav2vec2 was trained on these speakers, so its last layer is more reliable here than in use.
        features[: BATCH_SIZE // 4, :, channel_count // 2 :] = 0
        features[torch.rand(BATCH_SIZE, CROP_FRAMES) < FRAME_DROPOUT] = 0
    return features, targets[frame_indices].flatten(1, 2)


def train_prior_encoder(encoder, inputs, targets, step_count, checkpoint_path, device, *, extended):
    """Minimize the squared error of `encoder`. `inputs` and `targets` hold all clips, concatenated in time."""
    optimizer = Muon(encoder.to(device).parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scheduler = create_trapezoid_schedule(optimizer, step_count, warm_up_steps=30, decay_slope=1.4, final_factor=0.01)
    checkpoint = Checkpoint(checkpoint_path, encoder, optimizer, scheduler)
    for step in range(checkpoint.restore_state() + 1, step_count + 1):
        torch.manual_seed(step)
        features, target_means = sample_batch(inputs, targets, extended=extended)
        with autocast_bf16(device):
            predicted_means = encoder(features.to(device, torch.float32))
        loss = (predicted_means.float() - target_means.to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % CHECKPOINT_INTERVAL == 0 or step == step_count:
            checkpoint.save_state()
            target_variance = target_means.float().var(dim=(0, 1)).mean()
            print_progress(step, step_count, {"unexplained variance": loss.detach().cpu() / target_variance})


def fit_codebook(encoder, contents):
    """Set the codebook of `encoder` to the k-means centroids of its unquantized bottleneck features."""
    from sklearn.cluster import MiniBatchKMeans

    unit_count, feature_size = encoder.codebook.shape
    unquantized_encoder = PriorEncoder(encoder.bottleneck.model_copy(update={"units": 0}), feature_size)
    frames = torch.cat([unquantized_encoder.apply_bottleneck(content)[::4] for content in contents]).numpy()
    kmeans = MiniBatchKMeans(unit_count, batch_size=4096, max_iter=10, random_state=0).fit(frames)
    encoder.codebook.copy_(torch.from_numpy(kmeans.cluster_centers_))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", help="a system's name or YAML file; its `weights` key is the output path")
    parser.add_argument(
        "--extended",
        action="store_true",
        help="the recipe of `blend`: all clips, more steps and augmentation, and alignment by the system `features`",
    )
    parser.add_argument("--steps", type=int, help=f"default: {STEP_COUNT}, or {EXTENDED_STEP_COUNT} with --extended")
    parser.add_argument("--clips", type=int, help="maximum number of real clips")
    parser.add_argument("--syntheses", type=int, default=150, help="number of synthesized clips")
    parser.add_argument("--f0-controller", type=Path, default=F0_CONTROLLER_PATH, help="path of the F0 controller")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    retain_freed_memory()
    torch.manual_seed(0)
    system, device = load_system(arguments.system), choose_device("auto")
    if not isinstance(system, ResynthesisSystem):
        raise SystemExit(f"system {system.name} has no bottleneck, and so no weights to train")
    bottleneck = system.bottleneck
    layers = () if bottleneck.layers == "logits" else bottleneck.layers
    dataset = AnonymizerDataset(HubModel(bottleneck.model.repository, bottleneck.model.revision), layers, device)
    clip_indices = range(len(dataset.paths) if arguments.extended else dataset.base_clip_count)
    clips = [dataset.load_clip(index) for index in clip_indices[: arguments.clips]]
    syntheses = [dataset.load_synthesis(index) for index in range(arguments.syntheses)]
    if not arguments.f0_controller.exists():
        fit_f0_controller(dataset.vits, syntheses).save_weights(arguments.f0_controller)
    prior_stds = torch.from_numpy(F0Controller.from_weights(arguments.f0_controller).prior_stds).half()

    contents = [
        ContentFeatures({layer: clip[f"layer {layer}"] for layer in dataset.layers}, clip["logits"]) for clip in clips
    ]
    if arguments.extended:
        alignments = align_with_prior_encoder(clips, contents, prior_stds)
    else:
        alignments = load_or_compute(
            dataset.directory / f"alignments-{len(clips)}-{len(syntheses)}.pt",
            lambda: align_with_cca(clips, syntheses[:ALIGNER_SYNTHESIS_COUNT]),
        )
    frame_means = [clip["means"][token_indices] for clip, token_indices in zip(clips, alignments, strict=True)]
    targets = (torch.cat(frame_means) / prior_stds).unflatten(0, (-1, 2))

    input_size = len(layers) * contents[0].layers[-1].shape[1] if layers else contents[0].logits.shape[1]
    encoder = PriorEncoder(bottleneck, input_size)
    if bottleneck.units:
        fit_codebook(encoder, contents)
    inputs = torch.cat([encoder.apply_bottleneck(content).half() for content in contents])
    step_count = arguments.steps or (EXTENDED_STEP_COUNT if arguments.extended else STEP_COUNT)
    run_key = compute_cache_key(f"{bottleneck.model_dump_json()} {step_count} {len(clips)} {arguments.extended}")
    checkpoint_path = dataset.directory / f"{system.name}-{run_key[:8]}.pt"
    train_prior_encoder(encoder, inputs, targets, step_count, checkpoint_path, device, extended=arguments.extended)
    encoder.save_weights(system.weights_path)


if __name__ == "__main__":
    main()
