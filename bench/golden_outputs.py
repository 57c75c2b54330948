"""Prints a hash of each kind of seeded output, through the released interfaces only.

Run it before and after a refactoring on one machine, and compare. Hashes differ between CPUs and library versions.
"""

import argparse
import contextlib
import csv
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr

import streamguard
from streamguard.engine.processor import render

ROOT = Path(__file__).parents[1]
PROFILE = ROOT / "tests" / "stored" / "format-1.sgp"
SAMPLE_RATE = 16_000
PRESETS = {
    "balanced": "extends: balanced",
    "strong": "extends: strong\noptimiser: {steps: 3, retries: 1}",
    "shifted": "extends: shifted\noptimiser: {formants: 1.2, steps: 3, retries: 0}",
    "voiceguard": "extends: voiceguard\nnoise: {first_steps: 3, second_steps: 3, rounds: 1}",
    "live": "extends: live\nenrolment: {steps: 4}",
}


def run_command(*arguments):
    result = subprocess.run([sys.executable, "-m", "streamguard", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode not in (0, 3):
        raise SystemExit(result.stderr)
    return result.stdout


def generate_guard_outputs(speech):
    for preset in ("live", "live-fast"):
        yield f"Guard {preset}", render(streamguard.Guard(PROFILE, preset=preset), speech[:, None], SAMPLE_RATE)
    yield "Disguise", render(streamguard.Disguise(seed=1), speech[:, None], SAMPLE_RATE)
    yield "masking_threshold", streamguard.masking_threshold(speech, SAMPLE_RATE)


def generate_optimizer_outputs(speech):
    clip = speech[: 4 * SAMPLE_RATE]
    for preset, seed in [("balanced", 0), ("balanced", 1), ("shifted", 2), ("voiceguard", 3)]:
        options = {"preset": f"{preset}.yaml", "encoders": ["ge2e"], "seed": seed}
        yield f"protect {preset} {seed}", streamguard.protect_and_report(clip, SAMPLE_RATE, **options)[0]
    stereo = soxr.resample(np.stack([clip, speech[-len(clip) :]], axis=1), SAMPLE_RATE, 44_100)
    stereo += 0.1 * np.sin(2 * np.pi * 50 * np.arange(len(stereo)) / 44_100, dtype=np.float32)[:, None]
    run_command("models", "export", "ge2e", "-o", "exported.onnx")
    options = {"preset": "strong.yaml", "encoders": ["exported.onnx", "adain-vc"]}
    yield "protect stereo", streamguard.protect_and_report(stereo, 44_100, **options)[0]


def generate_file_outputs(speech):
    soundfile.write("long.wav", np.tile(speech, 3), SAMPLE_RATE)
    for suffix in ("flac", "mp3", "ogg", "m4a"):
        run_command("protect", "long.wav", "--profile", PROFILE, "-o", f"output.{suffix}")
        decoded = subprocess.check_output(["ffmpeg", "-v", "error", "-i", f"output.{suffix}", "-f", "f32le", "-"])
        yield f"protect --profile {suffix}", decoded
    run_command("enroll", "long.wav", "--encoder", "ge2e", "--preset", "live.yaml", "-o", "enrolled.sgp")
    yield "enroll", render(streamguard.Guard("enrolled.sgp"), speech[:, None], SAMPLE_RATE)


def generate_anonymizer_outputs(speech):
    soundfile.write("short.wav", speech[: 4 * SAMPLE_RATE], SAMPLE_RATE, "FLOAT")
    for system, speaker in [("blend", "random"), ("units", "fixed"), ("cascade", "fixed"), ("mcadams", "random")]:
        run_command("anonymize", "short.wav", "--system", system, "--speaker", speaker, "-o", f"{system}.wav")
        yield f"anonymize {system}", soundfile.read(f"{system}.wav")[0]


def generate_evaluation_outputs(_speech):
    for source in sorted(ROOT.glob("presets/cohort/*.opus")):
        audio, sample_rate = soundfile.read(source)
        Path("corpus", source.stem).mkdir(parents=True)
        for index, clip in enumerate(np.array_split(audio, 5)):
            soundfile.write(f"corpus/{source.stem}/{index}.wav", clip, sample_rate)
    options = ["--preset", "strong.yaml", "--encoder", "ge2e", "--trials", 1, "--channel", "eq", "--channel", "call"]
    cloners = [part for name in ("adain-vc", "vqmivc", "ge2e-vc", "knn") for part in ("--cloner", name)]
    run_command("evaluate", "--corpus", "corpus", "-o", "evaluation", "--speaker", "john", *options, *cloners)
    (results,) = Path("evaluation").glob("*.csv")
    with results.open(newline="") as file:
        yield "evaluate", repr(list(csv.reader(file))).encode()


GROUPS = {
    "guard": generate_guard_outputs,
    "optimizer": generate_optimizer_outputs,
    "files": generate_file_outputs,
    "anonymizer": generate_anonymizer_outputs,
    "evaluation": generate_evaluation_outputs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    groups = parser.parse_args().groups
    if "files" in groups and not shutil.which("ffmpeg"):
        raise SystemExit("the group `files` needs ffmpeg")
    os.environ["OMP_NUM_THREADS"] = "1"  # The order of a sum depends on the thread count.
    audio, sample_rate = soundfile.read(ROOT / "examples" / "sample.flac", dtype="float32")
    speech = soxr.resample(audio, sample_rate, SAMPLE_RATE)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, text in PRESETS.items():
            Path(f"{name}.yaml").write_text(text)
        for group in groups:
            for name, output in GROUPS[group](speech):
                content = output if isinstance(output, bytes) else output.tobytes()
                print(hashlib.sha256(content).hexdigest()[:16], name, flush=True)


if __name__ == "__main__":
    main()
