"""Time every command and public function on a short clip, a long recording and a directory. Use an idle machine.

The speech comes from the test set, and the encoder is `ge2e`. Results are cached in out/, so a run can resume.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from bench.common import (
    COMPLETED_EXIT_CODES,
    OUTPUT_DIRECTORY,
    STREAMGUARD_COMMAND,
    describe_hardware,
    get_corpus_directory,
    print_table,
)
from streamguard.audio.arrays import resample
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from tests.support.sound_server import LiveProcess, SoundServer

SAMPLE_RATE, CHANNEL_GAINS = 44_100, [0.9, 0.7]
CLIP_S = 3
MAX_COLD_RUN_S = 5  # A cold start adds a constant time, so longer inputs run only once.
PROFILE_NAME = "profile.sgp"
ENCODER_ARGUMENTS, PROFILE_ARGUMENTS = ["--encoder", "ge2e"], ["--profile", PROFILE_NAME]
PIPE_ARGUMENTS = ["pipe", "--rate", str(SAMPLE_RATE), "--channels", "2"]
# For each function: the timed statement, and whether its input has a single speaker.
FUNCTION_CALLS = {
    "protect": ("streamguard.protect_and_report(audio, rate, encoders=['ge2e'])", False),
    "protect(profile=…)": (f"streamguard.protect_and_report(audio, rate, profile='{PROFILE_NAME}')", True),
    "anonymize_audio": ("streamguard.anonymize_audio(audio, rate)", False),
    "masking_threshold": ("streamguard.masking_threshold(audio, rate)", True),
    "Guard": (
        f"guard = streamguard.Guard('{PROFILE_NAME}'); guard.prepare(rate, 480, 2); "
        "[len(guard.process(audio[start : start + 480])) for start in range(0, len(audio), 480)]",
        True,
    ),
}
TIMING_PROGRAM = """
import contextlib, pathlib, time, soundfile, streamguard
for _ in range({run_count}):
    elapsed_s = 0
    for path in sorted(pathlib.Path().glob({pattern!r})):
        audio, rate = soundfile.read(path, dtype="float32")
        start_time = time.perf_counter()
        with contextlib.suppress(streamguard.StillRecognisedError):  # the counterpart of exit code 3
            {statement}
        elapsed_s += time.perf_counter() - start_time
    print(elapsed_s)
"""


class BenchmarkInput(NamedTuple):
    path: str  # relative to the working directory of the timed process
    label: str
    duration_s: int

    @property
    def has_cold_run(self):
        return self.duration_s <= MAX_COLD_RUN_S


class InputSet(NamedTuple):
    clip: BenchmarkInput
    five_seconds: BenchmarkInput
    two_minutes: BenchmarkInput
    medium: BenchmarkInput  # a tenth of `long`
    long: BenchmarkInput
    directory: BenchmarkInput

    @classmethod
    def from_sizes(cls, minutes, file_count):
        return cls(
            BenchmarkInput("clip.wav", f"{CLIP_S} s", CLIP_S),
            BenchmarkInput("five-seconds.wav", "5 s", 5),
            BenchmarkInput("two-minutes.wav", "2 min", 120),
            BenchmarkInput("medium.wav", f"{minutes / 10:g} min", 6 * minutes),
            BenchmarkInput("long.wav", f"{minutes} min", 60 * minutes),
            BenchmarkInput("clips", f"{file_count} files", file_count * CLIP_S),
        )


class Timing(NamedTuple):
    warm_s: float
    cold_s: float | None = None
    peak_memory_mb: float | None = None


class Case(NamedTuple):
    name: str
    input_label: str
    duration_s: int  # of the input; 0 where a speed relative to real time has no meaning
    measure: Callable[[], Timing]

    @property
    def key(self):
        return f"{self.name} {self.input_label}"


def write_inputs(directory, speech_directory, inputs):
    """Write `inputs` as stereo WAV files at 44.1 kHz. The speech is repeated if it is too short."""
    speech = np.concatenate([read_mono(path) for path in find_audio_files(speech_directory)])
    speech = resample(speech, ENCODER_SAMPLE_RATE, SAMPLE_RATE)

    def write_excerpt(path, start_s, duration_s):
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, len(CHANNEL_GAINS)) as file:
            for second in range(start_s, start_s + duration_s):
                block = speech.take(np.arange(SAMPLE_RATE) + second * SAMPLE_RATE, mode="wrap")
                file.write(block[:, None] * CHANNEL_GAINS)

    clip_directory = directory / inputs.directory.path
    clip_directory.mkdir(parents=True)
    for index in range(inputs.directory.duration_s // CLIP_S):
        write_excerpt(clip_directory / f"{index:03}.wav", CLIP_S * index, CLIP_S)
    for audio_input in inputs:
        if audio_input is not inputs.directory:
            write_excerpt(directory / audio_input.path, 1, audio_input.duration_s)


def time_process(directory, command, *, cold=False, stdin_path=Path(os.devnull)):
    """Run `command` in `directory` and return its `Timing`. With `cold`, numba's kernel cache is empty."""
    stderr_path = directory / "stderr"
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        stdin_path.open("rb") as stdin,
        (directory / "stdout").open("wb") as stdout,
        stderr_path.open("wb") as stderr,
    ):
        environment = os.environ | ({"NUMBA_CACHE_DIR": empty_cache} if cold else {})
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=environment, stdin=stdin, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_s = time.perf_counter() - start_time
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in COMPLETED_EXIT_CODES:
        raise SystemExit(f"{command} exited with code {process.returncode}: {stderr_path.read_text()}")
    # A child inherits the peak RSS of its parent, so only a higher value is its own.
    exceeds_parent = usage.ru_maxrss > 1.05 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Timing(elapsed_s, peak_memory_mb=usage.ru_maxrss / 1000 if exceeds_parent else None)


def time_command(directory, arguments, *, with_cold_run=False, **options):
    command = [*STREAMGUARD_COMMAND, *arguments]
    cold_s = time_process(directory, command, cold=True, **options).warm_s if with_cold_run else None
    return time_process(directory, command, **options)._replace(cold_s=cold_s)


def time_pipe(directory, arguments, audio_input):
    raw_path = (directory / audio_input.path).with_suffix(".raw")
    if not raw_path.exists():
        soundfile.read(directory / audio_input.path, dtype="int16")[0].tofile(raw_path)
    arguments = [*PIPE_ARGUMENTS, *arguments]
    return time_command(directory, arguments, with_cold_run=audio_input.has_cold_run, stdin_path=raw_path)


def time_function(directory, statement, audio_input):
    """The cold time is that of the first call in a process, with its imports. File reading is not counted."""
    pattern = f"{audio_input.path}/*.wav" if (directory / audio_input.path).is_dir() else audio_input.path
    run_count = 2 if audio_input.has_cold_run else 1
    program = TIMING_PROGRAM.format(run_count=run_count, pattern=pattern, statement=statement)
    timing = time_process(directory, [sys.executable, "-c", program])
    times_s = [float(line) for line in (directory / "stdout").read_text().split()]
    return timing._replace(warm_s=times_s[-1], cold_s=times_s[0] if audio_input.has_cold_run else None)


def time_first_pipe_block(directory):
    command = [*STREAMGUARD_COMMAND, "pipe", "--rate", "48000", *PROFILE_ARGUMENTS]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, bufsize=0, **streams) as process:
        process.stdin.write(bytes(1920))  # 20 ms of 16-bit silence
        if not process.stdout.read(2):
            raise SystemExit(f"{command} wrote no audio")
        elapsed_s = time.perf_counter() - start_time
        process.communicate()
    return Timing(elapsed_s)


def time_live_startup(directory):
    with SoundServer("pulseaudio") as server:
        start_time = time.perf_counter()
        with LiveProcess(server, "--input", "fake_mic", "--profile", directory / PROFILE_NAME) as live:
            live.wait_until_sending()
            return Timing(time.perf_counter() - start_time)


def create_command_case(name, directory, audio_input, arguments):
    measure = partial(time_command, directory, arguments, with_cold_run=audio_input.has_cold_run)
    return Case(name, audio_input.label, audio_input.duration_s, measure)


def create_pipe_case(name, directory, audio_input, arguments):
    return Case(name, audio_input.label, audio_input.duration_s, partial(time_pipe, directory, arguments, audio_input))


def generate_cases(multi_speaker_directory, single_speaker_directory, inputs):
    """Yield each `Case`. Later cases read the outputs of earlier ones. Guards get the single-speaker inputs."""
    clip, five_seconds, two_minutes, medium, long, clips = inputs
    for audio_input in (clips, long):
        arguments = ["enroll", audio_input.path, *ENCODER_ARGUMENTS, "-o", PROFILE_NAME, "--overwrite"]
        yield Case("`enroll`", audio_input.label, 0, partial(time_command, single_speaker_directory, arguments))

    for name, directory, options, audio_inputs in [
        ("`protect`", multi_speaker_directory, ENCODER_ARGUMENTS, (clip, five_seconds, medium, long, clips)),
        ("`protect --profile`", single_speaker_directory, PROFILE_ARGUMENTS, (clip, two_minutes, long, clips)),
    ]:
        for audio_input in audio_inputs:
            arguments = ["protect", audio_input.path, *options, "-o", f"protected-{audio_input.path}", "--overwrite"]
            yield create_command_case(name, directory, audio_input, arguments)

    for audio_input in (clip, long):
        arguments = ["check", f"protected-{audio_input.path}", "--voice", audio_input.path, *ENCODER_ARGUMENTS]
        yield create_command_case("`check`", single_speaker_directory, audio_input, arguments)
        yield create_pipe_case("`pipe`", single_speaker_directory, audio_input, PROFILE_ARGUMENTS)
    arguments = ["check", f"protected-{clip.path}", "--voice", clips.path, *ENCODER_ARGUMENTS]
    yield create_command_case("`check --voice`", single_speaker_directory, clips, arguments)

    for audio_input in (clip, two_minutes, medium, long, clips):
        arguments = ["anonymize", audio_input.path, "-o", f"anonymized-{audio_input.path}", "--overwrite"]
        yield create_command_case("`anonymize`", multi_speaker_directory, audio_input, arguments)
    arguments = ["leakage", "--source", clips.path]
    arguments += ["--target", f"anonymized-{two_minutes.path}", "--converted", f"anonymized-{clips.path}"]
    yield create_command_case("`leakage`", multi_speaker_directory, clips, arguments)

    for audio_input in (clip, long):
        arguments = ["--preset", "disguise"]
        yield create_pipe_case("`pipe --preset disguise`", single_speaker_directory, audio_input, arguments)
    yield Case("`pipe`, first block", "", 0, partial(time_first_pipe_block, single_speaker_directory))
    yield Case("`live`, startup", "", 0, partial(time_live_startup, single_speaker_directory))
    for argument in ("--help", "presets", "models", "devices", "bench"):
        yield Case(f"`{argument}`", "", 0, partial(time_command, single_speaker_directory, [argument]))

    for name, (statement, is_single_speaker) in FUNCTION_CALLS.items():
        directory = single_speaker_directory if is_single_speaker else multi_speaker_directory
        for audio_input in (clip, long, clips):
            measure = partial(time_function, directory, statement, audio_input)
            yield Case(f"`streamguard.{name}`", audio_input.label, audio_input.duration_s, measure)


def measure_cases(cases, cache_path, included_texts, excluded_texts):
    """Return (case, timing) for each case that is cached, or that the filters select for measurement."""
    timings = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    results = []
    for case in cases:
        is_included = any(text in case.key for text in included_texts)
        is_excluded = any(text in case.key for text in excluded_texts)
        if case.key not in timings and is_included and not is_excluded:
            timings[case.key] = case.measure()._asdict()
            cache_path.write_text(json.dumps(timings))
            print(case.key, timings[case.key], file=sys.stderr, flush=True)
        if case.key in timings:
            results.append((case, Timing(**timings[case.key])))
    return results


def format_seconds(seconds):
    if seconds is None:
        return ""
    return f"{seconds:.0f} s" if seconds > 999 else f"{seconds:.3g} s"


def format_row(case, timing):
    speed = f"{case.duration_s / timing.warm_s:.3g}×" if case.duration_s else ""
    memory = f"{timing.peak_memory_mb:.0f}" if timing.peak_memory_mb else ""
    return [case.name, case.input_label, format_seconds(timing.cold_s), format_seconds(timing.warm_s), speed, memory]


def plot_speeds(results, path):
    """Save a bar chart of the speed relative to real time. Short inputs mostly measure startup, and are omitted."""
    from matplotlib.figure import Figure

    results = [(case, timing) for case, timing in results if case.duration_s > MAX_COLD_RUN_S]
    labels = [f"{case.name.replace('`', '')}, {case.input_label}" for case, _ in results]
    speeds = [case.duration_s / timing.warm_s for case, timing in results]
    figure = Figure((7, 0.8 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, speeds, color="#1f5fa8", log=True)
    axes.bar_label(bars, [f"{speed:.0f}×" for speed in speeds], padding=3)
    axes.set(xlabel="Times faster than real time", xlim=(1, 3 * max(speeds)))
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60, help="duration of the long recording")
    parser.add_argument("--files", type=int, default=500, help="number of clips in the directory")
    parser.add_argument("--speaker", default="61", help="the test speaker of the single-speaker inputs")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TEXT", help="skip rows whose label contains TEXT")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run rows whose label contains TEXT")
    parser.add_argument("--plot", type=Path, help="path of a bar chart to write")
    arguments = parser.parse_args()
    inputs = InputSet.from_sizes(arguments.minutes, arguments.files)
    run_name = f"interfaces-{arguments.speaker}-{arguments.minutes}-{arguments.files}"
    run_directory = (OUTPUT_DIRECTORY / run_name).absolute()
    test_set_directory = get_corpus_directory() / "eval"
    speech_directories = {
        run_directory / "multi-speaker": test_set_directory,
        run_directory / "single-speaker": test_set_directory / arguments.speaker,
    }
    for directory, speech_directory in speech_directories.items():
        if not directory.exists():
            write_inputs(directory, speech_directory, inputs)
    cases = generate_cases(*speech_directories, inputs)
    results = measure_cases(cases, run_directory / "timings.json", arguments.only, arguments.skip)
    print(describe_hardware(), end="\n\n")
    rows = (format_row(case, timing) for case, timing in results)
    print_table(["Interface", "Input", "Cold", "Warm", "Times real time", "Peak MB"], rows)
    if arguments.plot:
        plot_speeds(results, arguments.plot)


if __name__ == "__main__":
    main()
