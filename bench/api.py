"""Times each function of the Python API on a short and a long input, after one call that loads its models.

python -m bench.api PROFILE AUDIO [--seconds 5 300]

AUDIO is speech of the profile's speaker. It is resampled to 48 kHz, and repeated up to each length.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import streamguard
from bench.common import describe_hardware, override_preset, print_table
from streamguard.audio.arrays import resample
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import load_preset
from streamguard.engine.processor import render

SAMPLE_RATE, BLOCK_LENGTH = 48_000, 960
MIN_ENROLLMENT_S = 40


def create_cases(profile_path, audio, directory):
    """Return the function of each case. Its inputs are prepared here, outside the timing."""
    protector, input_path = streamguard.Protector(profile=profile_path), directory / "input.wav"
    soundfile.write(input_path, audio, SAMPLE_RATE)
    guarded = render(streamguard.Guard(profile_path), audio[:, None], SAMPLE_RATE)[:, 0]
    enrollment_audio = np.resize(audio, max(len(audio), MIN_ENROLLMENT_S * SAMPLE_RATE))
    one_step_preset = override_preset(load_preset("live"), "enrollment", steps=1)
    enrollment_options = {"preset": one_step_preset, "encoders": ["ge2e"], "output_path": directory / "new.sgp"}

    def monitor_stream():
        monitor = streamguard.Monitor(profile_path, sample_rate=SAMPLE_RATE, latency_samples=0)
        for start in range(0, len(audio), BLOCK_LENGTH):
            monitor.add_input(audio[start : start + BLOCK_LENGTH])
            monitor.add_output(guarded[start : start + BLOCK_LENGTH])
            monitor.wait_for_capacity(60)
        if (report := monitor.finish()).unscored_at:
            raise SystemExit(" ".join(report.format_lines()))

    return {
        "protect": lambda: protector.protect_and_report(audio, SAMPLE_RATE),
        "protect_file": lambda: protector.protect_file_and_report(input_path, overwrite=True),
        "check_profile": lambda: streamguard.check(guarded, SAMPLE_RATE, voice=profile_path),
        "check_original": lambda: streamguard.check(guarded, SAMPLE_RATE, voice=audio, encoders=["ge2e"]),
        "enroll_one_step": lambda: streamguard.enroll(
            enrollment_audio, SAMPLE_RATE, overwrite=True, **enrollment_options
        ),
        "monitor": monitor_stream,
    }


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile", type=Path)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--seconds", nargs="+", type=int, default=[5, 300])
    parser.add_argument("--cases", nargs="+", help="default: all")
    arguments = parser.parse_args()
    print(describe_hardware(), end="\n\n")  # This imports torch, which a profile would otherwise do in a timed call.
    speech = resample(read_mono(arguments.audio), ENCODER_SAMPLE_RATE, SAMPLE_RATE)
    with tempfile.TemporaryDirectory() as root:
        cases_by_length = [
            create_cases(arguments.profile, np.resize(speech, seconds * SAMPLE_RATE), Path(tempfile.mkdtemp(dir=root)))
            for seconds in arguments.seconds
        ]

        def time_case(name):
            cases_by_length[0][name]()
            return [name, *(f"{time_call(cases[name]):.2f} s" for cases in cases_by_length)]

        headings = ["Case", *(f"{seconds} s" for seconds in arguments.seconds)]
        print_table(headings, map(time_case, arguments.cases or cases_by_length[0]))


if __name__ == "__main__":
    main()
