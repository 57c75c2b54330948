"""Train presets/weights/warm-start-guard.npz, which gives the optimizer's initial gains and starts the base guard.

An interrupted run resumes. The guard is trained against GE2E only, on the training split
(LibriSpeech train-clean-100, CC BY 4.0).
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from bench.common import OUTPUT_DIRECTORY, read_training_speakers
from bench.recipes.guards.training import run_training
from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.guard_trainer import GuardTrainer, TrainingSpeaker
from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.audio.reader import read_mono
from streamguard.config.constants import WARM_START_WEIGHTS_PATH, WEIGHTS_DIRECTORY
from streamguard.config.preset import EnrollmentConfig, LossWeights, load_preset
from streamguard.encoders.loading import load_encoder
from streamguard.runtime.torch_device import choose_device

FILES_PER_SPEAKER, CENTROID_LENGTH = 6, 400_000
CHECKPOINT_PATH = OUTPUT_DIRECTORY / "warm-start-guard-checkpoint.npz"


def read_guard_speakers(encoder):
    speakers = []
    for utterances in read_training_speakers().values():
        clips = [normalize_and_trim(read_mono(utterance.path)) for utterance in utterances[:FILES_PER_SPEAKER]]
        speech = np.concatenate(clips)
        speakers.append(TrainingSpeaker(speech, {encoder: encoder.embed(speech[:CENTROID_LENGTH])}))
    return speakers


def build_training_config(step_count):
    return EnrollmentConfig(
        steps=step_count,
        learning_rate=0.012,
        target_score=-1,
        stop_score=0,
        long_term_spectrum_weight=0.03,
        loss_weights=LossWeights(loudness=0.7, band_bark=0.45, envelope=0.1, budget_usage_weight=0),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--output", type=Path, default=WEIGHTS_DIRECTORY, help="directory for the weights")
    arguments = parser.parse_args()
    device = choose_device("auto")
    encoder = load_encoder("ge2e")
    encoder.module.to(device)
    speakers = read_guard_speakers(encoder)

    torch.manual_seed(0)
    config = build_training_config(arguments.steps)
    trainer = GuardTrainer(GuardNetwork(), speakers, load_preset("live").shaping, config, device)
    for progress in run_training(trainer, config.steps, CHECKPOINT_PATH):
        print(progress, flush=True)
    trainer.averaged_network.save_weights(arguments.output / WARM_START_WEIGHTS_PATH.name)


if __name__ == "__main__":
    main()
