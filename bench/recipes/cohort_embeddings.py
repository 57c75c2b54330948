"""Compute presets/weights/cohort-embeddings.npz, and print the converters' calibrations for catalog.yaml.

Both come from the training split (LibriSpeech train-clean-100, CC BY 4.0).
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from bench.common import add_encoders_option, load_named_encoders, read_training_speech
from streamguard.encoders.calibration import FALSE_ACCEPTANCE_RATE, compute_calibration
from streamguard.encoders.cohort_embeddings import COHORT_EMBEDDINGS_PATH
from streamguard.research.voice_guard.targets import embed_speakers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_encoders_option(parser, "encoders that embed the cohort", ["ge2e", "adain-vc", "vqmivc"])
    parser.add_argument("--output", type=Path, default=COHORT_EMBEDDINGS_PATH, help="path of the .npz file")
    arguments = parser.parse_args()
    speakers = read_training_speech(max_file_count=2)
    embeddings_by_digest = {}
    for encoder in load_named_encoders(arguments.encoders):
        embeddings = embed_speakers(encoder, speakers, torch.device("cpu"))
        embeddings_by_digest[encoder.weights_digest] = embeddings.half().numpy()
        if encoder.config.architecture == "converter":
            source = f"{len(speakers)} LibriSpeech speakers"
            print(encoder.name, compute_calibration(encoder, speakers, FALSE_ACCEPTANCE_RATE, source))
    np.savez_compressed(arguments.output, **embeddings_by_digest)


if __name__ == "__main__":
    main()
