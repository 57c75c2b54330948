"""Measure the fraction of music, singing and noisy speech that the voice activity detector marks as voice."""

import argparse
from pathlib import Path

import numpy as np

from bench.common import print_table, read_speakers
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.audio.restoration import restore_audio
from streamguard.audio.vad import VoiceDetector
from streamguard.scoring.segments import compute_frame_levels

MIN_RELATIVE_LEVEL = 0.05
MAX_SINGING_MIXTURE_COUNT = 20


def measure_coverage(detector, foreground, background=None, background_db=0):
    """Return the detected fraction of the loud frames of `foreground`. `background_db` is relative to its level."""
    audio = foreground
    if background is not None:
        background = np.resize(background, len(foreground))
        gain = np.float32(foreground.std() / background.std() * 10 ** (background_db / 20))
        audio = foreground + background * gain
    restored, _ = restore_audio(audio[:, None])
    vad_mask = detector.detect_voice(restored[:, 0])
    levels = compute_frame_levels(foreground)
    return vad_mask[levels > MIN_RELATIVE_LEVEL * levels.max()].mean()


def build_conditions(music, singing, speech):
    """Return, by condition name, the arguments of `measure_coverage` for each clip."""
    rng = np.random.default_rng(0)
    shuffled_music = [music[index] for index in rng.permutation(len(music))]
    noises = [rng.standard_normal(len(clip), np.float32) for clip in speech]
    singing_subset = singing[:: len(singing) // MAX_SINGING_MIXTURE_COUNT + 1]
    conditions = {
        "Instrumental music": [(clip,) for clip in music],
        "Singing": [(clip,) for clip in singing],
        "Singing, music at 0 dB": list(zip(singing_subset, shuffled_music, strict=False)),
    }
    speech_backgrounds = [("music", shuffled_music, 5), ("music", shuffled_music, 15), ("white noise", noises, 10)]
    for name, backgrounds, level_db in speech_backgrounds:
        pairs = zip(speech, backgrounds, strict=False)
        conditions[f"Speech, {name} at +{level_db} dB"] = [(clip, background, level_db) for clip, background in pairs]
    return conditions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instrumental", type=Path, help="a directory of instrumental music")
    parser.add_argument("singing", type=Path, help="a directory of unaccompanied singing")
    arguments = parser.parse_args()
    music = [read_mono(path) for path in find_audio_files(arguments.instrumental)]
    singing = [read_mono(path) for path in find_audio_files(arguments.singing)]
    speech = [read_mono(utterances[-1].path) for utterances in read_speakers("eval").values()]
    detector, rows = VoiceDetector(), []
    for name, mixtures in build_conditions(music, singing, speech).items():
        coverages = np.array([measure_coverage(detector, *mixture) for mixture in mixtures])
        rows.append([name, len(coverages), f"{coverages.mean():.0%}", (coverages == 0).sum(), (coverages > 0.9).sum()])
    print_table(["Audio", "Clips", "Detected", "Clips with none", "Clips with over 90%"], rows)


if __name__ == "__main__":
    main()
