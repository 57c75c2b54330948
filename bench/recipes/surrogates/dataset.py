"""Collect the training speech of the surrogates: one directory per corpus, with one Opus file per speaker."""

import argparse
import csv
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np

from bench.common import read_training_speakers
from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.parallel import get_cpu_count

MIN_SPEAKER_S = 5
ENCODE_COMMAND = f"ffmpeg -v error -y -f f32le -ar {ENCODER_SAMPLE_RATE} -i - -b:a 26k -compression_level 2".split()


def list_librispeech_files():
    """Return one list of paths per speaker."""
    return [[utterance.path for utterance in utterances] for utterances in read_training_speakers().values()]


def list_common_voice_files(release_directories):
    """Return one list of paths per speaker. Speakers are grouped by the anonymous `client_id`, which is not stored."""
    paths_by_speaker = defaultdict(dict)
    table_paths = sorted(path for directory in release_directories for path in directory.rglob("*.tsv"))
    for table_path in table_paths:
        if table_path.stem not in {"validated", "other"}:
            continue
        with table_path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                clip_path = table_path.parent / "clips" / row["path"]
                if clip_path.is_file():  # Releases overlap, so clips are deduplicated by name.
                    paths_by_speaker[row["client_id"]][clip_path.name] = clip_path
    return [list(paths.values()) for paths in paths_by_speaker.values()]


def list_speechocean_files(directory):
    """Return one list of paths per speaker."""
    return [sorted(speaker_directory.iterdir()) for speaker_directory in sorted((directory / "WAVE").iterdir())]


def write_speaker_file(input_paths, output_path, max_duration_s):
    """Concatenate files until they exceed `max_duration_s`. A speaker with under `MIN_SPEAKER_S` gets no file."""
    clips = []
    for path in input_paths:
        clips.append(normalize_and_trim(read_mono(path)))
        if sum(map(len, clips)) > max_duration_s * ENCODER_SAMPLE_RATE:
            break
    speech = np.concatenate(clips)
    if len(speech) > MIN_SPEAKER_S * ENCODER_SAMPLE_RATE:
        normalized = 0.5 * speech / np.abs(speech).max()
        subprocess.run([*ENCODE_COMMAND, output_path], input=normalized.tobytes(), check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--common-voice", nargs="+", type=Path, required=True, help="Common Voice release directories")
    parser.add_argument("--speechocean", type=Path, required=True, help="the directory of speechocean762")
    parser.add_argument("--output", type=Path, required=True, help="the output directory")
    arguments = parser.parse_args()
    corpora = [
        ("librispeech", list_librispeech_files(), 300),
        ("common-voice", list_common_voice_files(arguments.common_voice), 40),
        ("speechocean", list_speechocean_files(arguments.speechocean), 40),
    ]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        for corpus_name, speaker_files, max_duration_s in corpora:
            directory = arguments.output / corpus_name
            directory.mkdir(parents=True, exist_ok=True)
            output_paths = [directory / f"{index:04}.opus" for index in range(len(speaker_files))]
            list(pool.map(write_speaker_file, speaker_files, output_paths, repeat(max_duration_s)))


if __name__ == "__main__":
    main()
