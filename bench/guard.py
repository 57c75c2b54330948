"""Evaluate guards with reverberation and noise, and at maximum strength.

`streamguard evaluate --preset live` covers the other conditions. Each speaker is enrolled on their enrollment files
only. Profiles are cached in out/, so an interrupted run resumes.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import scipy.signal

from bench.common import OUTPUT_DIRECTORY, add_encoders_option, get_corpus_directory, load_named_encoders
from bench.evaluation import create_results_builder, print_results, read_evaluation_split
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import DEFAULT_LIVE_PRESET, load_guard_preset
from streamguard.engine.guard import Guard
from streamguard.engine.processor import render
from streamguard.research.evaluation.preset_runner import PresetRunner, ProtectedSet
from streamguard.research.evaluation.verification_evaluator import ConditionAudio
from streamguard.runtime.torch_device import choose_device

DEFAULT_SPEAKERS = ["61", "260", "908", "1284", "1580", "1995"]
SNR_DB = 15
MAX_PEAK = 0.9


def add_reverb_and_noise(speech, rir, noise):
    """Return `speech` convolved with `rir` and mixed with `noise` at `SNR_DB`, at its original level and timing."""
    direct_path_index = np.abs(rir).argmax()
    reverberant = scipy.signal.fftconvolve(speech, rir)[direct_path_index:][: len(speech)]
    noise = np.resize(noise, len(speech))
    mixture = reverberant / reverberant.std() + noise / noise.std() * 10 ** (-SNR_DB / 20)
    gain = min(speech.std() / mixture.std(), MAX_PEAK / np.abs(mixture).max())
    return np.float32(mixture * gain)


def build_noisy_split(split):
    """Return `split` with recorded impulse responses and noises in its trials. No guard was trained on those."""
    rirs = [read_mono(path) for path in find_audio_files(get_corpus_directory() / "rooms")]
    noises = [read_mono(path) for path in find_audio_files(get_corpus_directory() / "noise")]
    clips = [
        replace(clip, speech=add_reverb_and_noise(clip.speech, rirs[index % len(rirs)], noises[index % len(noises)]))
        for index, clip in enumerate(split.trials + split.unmeasured_trials)
    ]
    return replace(split, trials=clips[: len(split.trials)], unmeasured_trials=clips[len(split.trials) :])


def enroll_speakers(split, preset, encoders):
    """Return the profile path of each measured speaker, by speaker index, and print the enrollment times."""
    runner = PresetRunner(split, OUTPUT_DIRECTORY, [], seed=0, device=choose_device("auto"), profile_directory=None)
    profile_paths = {}
    for trial in split.trials:
        if trial.speaker_index not in profile_paths:
            start_time = time.perf_counter()
            profile_paths[trial.speaker_index] = runner.get_or_enroll_profile(trial, preset, encoders)
            print(f"{trial.utterance.speaker}: {time.perf_counter() - start_time:.0f} s", flush=True)
    return profile_paths


def apply_guard(speech, profile_path, preset, strength):
    guard = Guard(profile_path, preset=preset)
    guard.strength = strength
    return render(guard, speech[:, None], ENCODER_SAMPLE_RATE)[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speakers", nargs="+", default=DEFAULT_SPEAKERS, help="speakers of the test set")
    add_encoders_option(parser, "target and evaluation encoders")
    parser.add_argument("--preset", default=DEFAULT_LIVE_PRESET, help="a guard preset")
    parser.add_argument("--channels", nargs="+", default=["direct", "call"], help="channels at maximum strength")
    arguments = parser.parse_args()
    clean_split = read_evaluation_split(arguments.speakers)
    encoders = load_named_encoders(arguments.encoders)
    preset = load_guard_preset(arguments.preset)
    profile_paths = enroll_speakers(clean_split, preset, encoders)

    conditions = [
        ("reverberation and noise", build_noisy_split(clean_split), 1, ["direct"]),
        ("maximum strength", clean_split, preset.shaping.max_strength, arguments.channels),
    ]
    for condition_name, split, strength, channels in conditions:
        clips = [
            apply_guard(trial.speech, profile_paths[trial.speaker_index], preset, strength) for trial in split.trials
        ]
        protected = ProtectedSet(f"{preset.name}, {condition_name}", ConditionAudio(clips), encoders)
        results = create_results_builder(split, encoders)
        results.add_quality(protected)
        results.add_channels(protected, channels, noise_control=True)
        print_results(results)


if __name__ == "__main__":
    main()
