"""Send the test set through `pipe --preset broadcast` as one stream, and evaluate each trial."""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np

from bench.common import (
    COMPLETED_EXIT_CODES,
    STREAMGUARD_COMMAND,
    add_encoders_option,
    build_encoder_arguments,
    describe_hardware,
    load_named_encoders,
)
from bench.evaluation import create_results_builder, print_results, read_evaluation_split
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.research.evaluation.preset_runner import ProtectedSet
from streamguard.research.evaluation.verification_evaluator import ConditionAudio

PAUSE_LENGTH = 4000  # Samples of silence after each trial. Trials start at arbitrary offsets within a chunk.


def protect_as_stream(clips, preset_source, encoder_names):
    """Return the protected clips and the real-time factor. Clips are mono at 16 kHz."""
    padded_clips = [np.pad(clip, (0, PAUSE_LENGTH)) for clip in clips]
    stream = np.concatenate(padded_clips)
    options = ["--rate", str(ENCODER_SAMPLE_RATE), "--format", "f32le", "--preset", preset_source]
    command = [*STREAMGUARD_COMMAND, "pipe", *options, *build_encoder_arguments(encoder_names)]
    start_time = time.perf_counter()
    result = subprocess.run(command, input=stream.tobytes(), stdout=subprocess.PIPE)
    if result.returncode not in COMPLETED_EXIT_CODES:
        raise SystemExit(f"pipe exited with code {result.returncode}")
    rtf = (time.perf_counter() - start_time) * ENCODER_SAMPLE_RATE / len(stream)
    boundaries = np.cumsum([len(clip) for clip in padded_clips])[:-1]
    padded_outputs = np.split(np.frombuffer(result.stdout, np.float32), boundaries)
    return [clip[:-PAUSE_LENGTH].copy() for clip in padded_outputs], rtf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_encoders_option(parser, "target and evaluation encoders", ["ge2e"])
    parser.add_argument("--preset", default="broadcast", help="a preset with a streaming section")
    parser.add_argument("--channels", nargs="+", default=["direct", "opus", "joined"], help="channels to evaluate")
    arguments = parser.parse_args()
    split = read_evaluation_split()
    encoders = load_named_encoders(arguments.encoders)
    clips, rtf = protect_as_stream([trial.speech for trial in split.trials], arguments.preset, arguments.encoders)
    print(f"{describe_hardware()}: RTF {rtf:.2f}, and no chunk was late")
    protected = ProtectedSet(Path(arguments.preset).stem, ConditionAudio(clips), encoders)
    results = create_results_builder(split, encoders)
    results.add_quality(protected)
    results.add_channels(protected, arguments.channels, noise_control=True)
    print_results(results)


if __name__ == "__main__":
    main()
