"""Time whole `protect` commands beside those of another installed release. Use an idle machine."""

import argparse
import shlex
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from bench.common import (
    STREAMGUARD_COMMAND,
    add_encoders_option,
    build_encoder_arguments,
    concatenate_utterances,
    describe_hardware,
    print_table,
    read_speakers,
)
from bench.speed import measure_median_time, run_command
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE

TURN_LENGTH = 13 * ENCODER_SAMPLE_RATE


def make_conversation(speaker_names, sample_count):
    """Return a waveform in which the training speakers take turns."""
    speakers = read_speakers("train")
    turn_count = -(-sample_count // (TURN_LENGTH * len(speaker_names)))
    turns = [np.resize(concatenate_utterances(speakers[name][:8]), (turn_count, TURN_LENGTH)) for name in speaker_names]
    return np.stack(turns, axis=1).ravel()[:sample_count]


def generate_rows(label, waveform, options_by_run, commands):
    """Yield a row for the baseline and one for this release. Each is warmed up on 3 s first."""
    duration_s, times_s = len(waveform) / ENCODER_SAMPLE_RATE, []
    with tempfile.TemporaryDirectory() as directory:
        input_path, warmup_path = Path(directory, "input.wav"), Path(directory, "warmup.wav")
        soundfile.write(input_path, waveform, ENCODER_SAMPLE_RATE)
        soundfile.write(warmup_path, waveform[: 3 * ENCODER_SAMPLE_RATE], ENCODER_SAMPLE_RATE)
        for (name, command), options in zip(commands.items(), options_by_run, strict=True):
            protect = partial(run_command, "protect", "--overwrite", *options, command=command)
            protect(warmup_path)
            times_s.append(measure_median_time(partial(protect, input_path)))
            rtf, speedup = times_s[-1] / duration_s, times_s[0] / times_s[-1]
            yield [f"{label}, {duration_s:.0f} s", name, f"{times_s[-1]:.1f} s", f"{rtf:.3f}", f"{speedup:.2f}×"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=shlex.split, help="the other release's command, such as old/bin/streamguard")
    add_encoders_option(parser, "target encoders")
    parser.add_argument("--preset", default="balanced", help="the preset of both releases")
    parser.add_argument("--speakers", nargs="+", default=["3526", "163", "8629", "118"], help="of the training split")
    parser.add_argument("--seconds", type=int, default=120, help="duration of the conversation")
    parser.add_argument(
        "--profile",
        nargs=2,
        type=Path,
        metavar=("PROFILE", "AUDIO"),
        help="time this profile on its speaker's audio, against the baseline's preset, in place of the conversation",
    )
    arguments = parser.parse_args()
    commands = {"baseline": arguments.baseline, "this release": STREAMGUARD_COMMAND}
    options = ["--preset", arguments.preset, *build_encoder_arguments(arguments.encoders)]
    if arguments.profile:
        profile_path, audio_path = arguments.profile
        rows = generate_rows("one speaker", read_mono(audio_path), [options, ["--profile", profile_path]], commands)
    else:
        conversation = make_conversation(arguments.speakers, arguments.seconds * ENCODER_SAMPLE_RATE)
        rows = generate_rows("conversation", conversation, [options, options], commands)
    print(describe_hardware(), end="\n\n")
    print_table(["Audio", "Release", "Time", "RTF", "Speedup"], rows)


if __name__ == "__main__":
    main()
