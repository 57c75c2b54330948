"""Protect recordings whose voice a simple restoration reveals, and score the restored output with Resemblyzer.

Each recording has a different speaker, and is scored against other, clean speech of that speaker. The second table
protects short arrays separately, and scores their concatenation.
"""

import argparse
import importlib
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import streamguard
from bench.common import add_encoders_option, load_named_encoders, print_table, read_speakers
from streamguard.audio.reader import read_mono
from streamguard.config.preset import DEFAULT_PRESET
from streamguard.encoders.config import load_catalog
from streamguard.encoders.encoder import l2_normalize
from streamguard.protection.files import FileOptions, protect_files
from streamguard.protection.renderers.factory import create_renderer
from tests.support.interference import CASE_NAMES, SAMPLE_RATE, make_cases, set_level
from tests.support.reference_models import fetch_unpacked_wheel

ENROLLMENT_FILE_COUNT, TRIAL_FILE_COUNT = 4, 3
RECORDING_LENGTH = 5 * SAMPLE_RATE
THRESHOLD = load_catalog()["ge2e"].calibration.threshold


class Speaker(NamedTuple):
    name: str
    centroid: np.ndarray  # of the first files
    clips: list[np.ndarray]  # the last files


def load_resemblyzer():
    """Return a function from a mono 16 kHz waveform to its GE2E embedding. It uses none of the product's code."""
    sys.path.append(str(fetch_unpacked_wheel("resemblyzer")))
    resemblyzer = importlib.import_module("resemblyzer")
    model = resemblyzer.VoiceEncoder("cpu", verbose=False)
    return lambda waveform: model.embed_utterance(resemblyzer.preprocess_wav(set_level(waveform, -26)))


def generate_speakers(split_name, embed):
    for name, utterances in read_speakers(split_name).items():
        if len(utterances) > 2 * ENROLLMENT_FILE_COUNT:
            embeddings = [embed(read_mono(utterance.path)) for utterance in utterances[:ENROLLMENT_FILE_COUNT]]
            clips = [read_mono(utterance.path) for utterance in reversed(utterances[-TRIAL_FILE_COUNT:])]
            yield Speaker(name, l2_normalize(np.sum(embeddings, axis=0)), clips)


def measure_restorations(speakers, embed, preset_source, encoders):
    """Yield one row per speaker, cycling through the interference cases."""
    renderer = create_renderer(preset_source, encoders=encoders)
    for index, (speaker, case_name) in enumerate(zip(speakers, cycle(CASE_NAMES))):
        other_speaker = speakers[index - 1]
        case = make_cases(speaker.clips[0][:RECORDING_LENGTH], other_speaker.clips[0])[case_name]
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "input.wav"), Path(directory, "output.wav")
            soundfile.write(input_path, case.audio, SAMPLE_RATE, case.subtype)
            (result,) = protect_files({input_path: output_path}, lambda: renderer, FileOptions())
            recordings = [soundfile.read(path, always_2d=True)[0] for path in (input_path, output_path)]
        scores = [embed(case.restore(audio)) @ speaker.centroid for audio in recordings]
        yield case_name, speaker.name, *(f"{score:.2f}" for score in scores), result.report.status


def measure_concatenated_arrays(speakers, embed, array_s, total_s, **protect_options):
    """Return the row for `total_s` of each speaker's speech, protected in arrays of `array_s`."""
    array_length = round(array_s * SAMPLE_RATE)
    scores, reported_scores, reported_fractions = [], [], []
    for speaker in speakers:
        speech = np.concatenate(speaker.clips)[: round(total_s * SAMPLE_RATE)]
        arrays = speech[: len(speech) // array_length * array_length].reshape(-1, array_length)
        results = [streamguard.protect_and_report(array, SAMPLE_RATE, **protect_options) for array in arrays]
        scores.append(embed(np.concatenate([audio for audio, _ in results])) @ speaker.centroid)
        reported_arrays = [audio for audio, report in results if report.fully_protected]
        reported_fractions.append(len(reported_arrays) / len(results))
        if reported_arrays:
            reported_scores.append(embed(np.concatenate(reported_arrays)) @ speaker.centroid)
    return f"{array_s:g}", format_scores(scores), f"{np.mean(reported_fractions):.0%}", format_scores(reported_scores)


def format_scores(scores):
    if not scores:
        return ""
    accepted_count = sum(score >= THRESHOLD for score in scores)
    return f"{np.mean(scores):.2f}, {max(scores):.2f}, {accepted_count} of {len(scores)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="eval", help="the corpus split")
    parser.add_argument("--files", type=int, default=20, help="number of recordings with interference")
    parser.add_argument("--array-speakers", type=int, default=10, help="number of speakers in the second table")
    parser.add_argument("--array-seconds", nargs="+", type=float, default=[1, 2.5, 3, 4, 12], help="array durations")
    parser.add_argument("--total-seconds", type=float, default=12, help="duration of all arrays of one speaker")
    parser.add_argument("--preset", default=DEFAULT_PRESET)
    add_encoders_option(parser, "target encoders", ["ge2e"])
    arguments = parser.parse_args()
    embed = load_resemblyzer()
    encoders = load_named_encoders(arguments.encoders)
    speaker_count = max(arguments.files, arguments.array_speakers)
    speakers = list(islice(generate_speakers(arguments.split, embed), speaker_count))
    rows = measure_restorations(speakers[: arguments.files], embed, arguments.preset, encoders)
    print_table(["Case", "Speaker", "Input, restored", "Output, restored", "Status"], rows)
    if array_speakers := speakers[: arguments.array_speakers]:
        options = {"preset": arguments.preset, "encoders": encoders}
        rows = (
            measure_concatenated_arrays(array_speakers, embed, array_s, arguments.total_seconds, **options)
            for array_s in arguments.array_seconds
        )
        print_table(["Seconds", "All arrays: mean, max, accepted", "Reported as protected", "Those arrays"], rows)


if __name__ == "__main__":
    main()
