"""Train presets/weights/base-guard.*, from which every enrollment starts. An interrupted run resumes.

Training continues from the warm start's network, against GE2E and the surrogates. The speech is from:

- LibriSpeech train-clean-100 (Panayotov et al., 2015), CC BY 4.0: the training split.
- LibriTTS-R train-clean-360 (Koizumi et al., 2023), CC BY 4.0: the excerpts of bernardoviotti/libritts-voice-samples.
- Mozilla Common Voice, English (Ardila et al., 2020), CC0.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from bench.common import OUTPUT_DIRECTORY, read_manifest_rows
from bench.recipes.guards.training import run_training
from bench.recipes.surrogates.dataset import list_common_voice_files, list_librispeech_files
from bench.recipes.training import load_or_compute
from streamguard.adversarial.base_guard import BaseGuard, make_speaker_embedding
from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.guard_trainer import MICRO_BATCH_SIZE, GuardTrainer, TrainingSpeaker
from streamguard.adversarial.quality_controller import adjust_quality_weight
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.audio.reader import read_mono
from streamguard.config.constants import (
    BASE_GUARD_GRAPH_PATH,
    BASE_GUARD_WEIGHTS_PATH,
    ENCODER_SAMPLE_RATE,
    WARM_START_WEIGHTS_PATH,
    WEIGHTS_DIRECTORY,
)
from streamguard.config.preset import load_guard_preset
from streamguard.encoders.loading import load_encoder
from streamguard.runtime.torch_device import choose_device

FILES_PER_SPEAKER = 4
MIN_SPEECH_LENGTH, CENTROID_LENGTH = 3 * ENCODER_SAMPLE_RATE, 6 * ENCODER_SAMPLE_RATE
TARGET_PESQ = 3.85
TRAINING_SETTINGS = {
    "learning_rate": 0.006,
    "surrogate_weight": 1,
    "speaker_subspace_weight": {"ge2e": 0.2},
    "noise_boost_weight": 0,
}
QUALITY_SPEAKER_COUNT, QUALITY_CLIP_LENGTH = 16, 5 * ENCODER_SAMPLE_RATE
DATASET_PATH = OUTPUT_DIRECTORY / "base-guard-speakers.pt"
CHECKPOINT_PATH = OUTPUT_DIRECTORY / "base-guard-checkpoint.npz"
NEW_UNIT_WEIGHT_SCALE = 0.5  # Relative to the trained hidden units.


def list_libritts_files(directories):
    """Return one list of paths per speaker. LibriTTS shares LibriSpeech's IDs, so the corpus's speakers are omitted."""
    excluded_speakers = {row["speaker"] for row in read_manifest_rows()}
    paths_by_speaker = defaultdict(list)
    for path in sorted(path for directory in directories for path in directory.rglob("*.wav")):
        paths_by_speaker[path.name.partition("_")[0]].append(path)
    return [paths for speaker, paths in paths_by_speaker.items() if speaker not in excluded_speakers]


def build_dataset(speaker_files, encoders):
    """Return, for each speaker with enough speech, a tensor of that speech and then each encoder's centroid."""
    rows = []
    for paths in speaker_files:
        speech = np.concatenate([normalize_and_trim(read_mono(path)) for path in paths[:FILES_PER_SPEAKER]])
        if len(speech) >= MIN_SPEECH_LENGTH:
            centroids = [encoder.embed(speech[:CENTROID_LENGTH]) for encoder in encoders]
            rows.append([torch.tensor(array) for array in (speech, *centroids)])
    return rows


def create_initial_network(embeddings):
    """Return a base guard with the gains of the warm start's network, but 0 dB in the lowest band."""
    torch.manual_seed(0)
    base, warm_start = BaseGuard(), GuardNetwork.from_weights(WARM_START_WEIGHTS_PATH).requires_grad_(False)
    base.hidden_layer.weight.data.normal_(0, NEW_UNIT_WEIGHT_SCALE * warm_start.hidden_layer.weight.std().item())
    base.output_layer.weight.data.zero_()
    for name, values in warm_start.named_parameters():
        base.get_parameter(name).data[tuple(map(slice, values.shape))] = values
    for parameter in base.output_layer.parameters():
        parameter.data[0] = 0
    base.fit_projection(torch.from_numpy(np.stack(embeddings)))
    return base


def train_base_guard(speakers, step_count, micro_batch_size, device):
    """Return the moving average of the weights after training at `TARGET_PESQ`."""
    preset = load_guard_preset("live")
    config = preset.enrollment.model_copy(update={"steps": step_count, **TRAINING_SETTINGS})
    base = create_initial_network([speaker.embedding for speaker in speakers])
    shaping = preset.shaping.add_margin(config.extra_margin_db)
    trainer = GuardTrainer(base, speakers, shaping, config, device, micro_batch_size)
    quality_clips = np.stack([np.resize(row.speech, QUALITY_CLIP_LENGTH) for row in speakers[:QUALITY_SPEAKER_COUNT]])
    for progress in run_training(trainer, step_count, CHECKPOINT_PATH):
        pesq, weight = adjust_quality_weight(trainer, quality_clips, TARGET_PESQ), trainer.quality_weight.item()
        print(f"{progress}, {time.process_time():.0f} s: PESQ {pesq:.2f}, quality weight {weight:.2f}", flush=True)
    return trainer.averaged_network


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--common-voice", nargs="*", type=Path, default=[], help="Common Voice release directories")
    parser.add_argument("--libritts", nargs="*", type=Path, default=[], help="directories of LibriTTS training files")
    parser.add_argument("--steps", type=int, default=2800)
    parser.add_argument("--micro-batch-size", type=int, default=MICRO_BATCH_SIZE, help="raise it on a GPU")
    parser.add_argument("--output", type=Path, default=WEIGHTS_DIRECTORY, help="directory for the weights and graph")
    arguments = parser.parse_args()
    device = choose_device("auto")
    ge2e = load_encoder("ge2e")
    ge2e.module.to(device)
    encoders = [ge2e, load_surrogates(device)]
    speaker_files = [
        *list_librispeech_files(),
        *list_libritts_files(arguments.libritts),
        *list_common_voice_files(arguments.common_voice),
    ]
    speakers = []
    for speech, *rows in load_or_compute(DATASET_PATH, lambda: build_dataset(speaker_files, encoders)):
        centroids = dict(zip(encoders, map(torch.Tensor.numpy, rows), strict=True))
        speakers.append(TrainingSpeaker(speech.numpy(), centroids, make_speaker_embedding(centroids)))
    print(f"{len(speakers)} speakers, {sum(len(s.speech) for s in speakers) / ENCODER_SAMPLE_RATE / 3600:.1f} hours")

    base = train_base_guard(speakers, arguments.steps, arguments.micro_batch_size, device)
    weights_path = arguments.output / BASE_GUARD_WEIGHTS_PATH.name
    base.save_weights(weights_path)
    # `streamguard bench` runs without torch, so it needs the same half-precision weights as an ONNX graph.
    graph = BaseGuard.from_weights(weights_path).fold_speaker(make_speaker_embedding({})).to_onnx()
    (arguments.output / BASE_GUARD_GRAPH_PATH.name).write_bytes(graph)


if __name__ == "__main__":
    main()
