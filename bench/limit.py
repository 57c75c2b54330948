"""Validate thresholds on the training speakers: the synthetic cohort's calibration, and `protect`'s decision threshold.

Clips are deliberately protected with too few steps, so that their scores fall on both sides of the threshold.
"""

import argparse
from collections import defaultdict
from itertools import cycle

import numpy as np

from bench.common import add_encoders_option, load_named_encoders, override_preset, print_table, read_speakers
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import load_preset
from streamguard.encoders.calibration import FALSE_ACCEPTANCE_RATE, calibrate_on_cohort, compute_calibration
from streamguard.encoders.encoder import l2_normalize
from streamguard.protection.renderers.factory import create_renderer
from streamguard.protection.track_pipeline import protect_array

ENROLLMENT_FILE_COUNT = 5
CLIP_LENGTH = 5 * ENCODER_SAMPLE_RATE
NORMALIZED_THRESHOLDS = (1.0, 0.9, 0.8, 0.7)


def calibrate_on_speakers(encoder, speakers):
    first_clips = ((name, read_mono(utterances[0].path)) for name, utterances in speakers.items())
    return compute_calibration(encoder, first_clips, FALSE_ACCEPTANCE_RATE, f"{len(speakers)} real speakers")


def generate_chapter_pairs(speakers):
    """Yield (enrollment paths, trial paths) from two LibriSpeech chapters of each speaker who has enough files."""
    for utterances in speakers.values():
        chapters = defaultdict(list)
        for utterance in utterances:
            chapter_id = utterance.path.name.split("-")[1]
            chapters[chapter_id].append(utterance.path)
        usable_chapters = [paths for paths in chapters.values() if len(paths) >= ENROLLMENT_FILE_COUNT]
        if len(usable_chapters) >= 2:
            yield usable_chapters[0][:ENROLLMENT_FILE_COUNT], usable_chapters[1]


def score_protected_clips(speakers, encoders, step_counts):
    """Return, by encoder, a list of (the score that `protect` reports, the score against another chapter)."""
    score_pairs = {encoder: [] for encoder in encoders}
    for enrollment_paths, trial_paths in generate_chapter_pairs(speakers):
        enrollment_clips = [read_mono(path) for path in enrollment_paths]
        centroids = [l2_normalize(np.mean(list(map(encoder.embed, enrollment_clips)), axis=0)) for encoder in encoders]
        for step_count, path in zip(step_counts, cycle(trial_paths)):
            preset = override_preset(load_preset(), "optimizer", steps=step_count, max_extra_rounds=0)
            renderer = create_renderer(preset, encoders=encoders)
            protected, report = protect_array(renderer, read_mono(path)[:CLIP_LENGTH, None], ENCODER_SAMPLE_RATE)
            for encoder, centroid, scores in zip(encoders, centroids, report.scores, strict=True):
                reported_score = max(scores.pooled_score, scores.max_segment.similarity)
                score_pairs[encoder].append((reported_score, encoder.embed(protected[:, 0]) @ centroid))
    return score_pairs


def generate_threshold_rows(encoder, score_pairs, real_calibration):
    reported_scores, verification_scores = np.reshape(score_pairs, (-1, 2)).T
    for normalized_threshold in NORMALIZED_THRESHOLDS:
        threshold = encoder.calibration.denormalize_score(normalized_threshold)
        passing_scores = verification_scores[reported_scores < threshold]
        yield [
            encoder.name,
            normalized_threshold,
            f"{threshold:.3f}",
            f"{len(passing_scores)} of {len(reported_scores)}",
            f"{passing_scores.max():.3f}" if len(passing_scores) else "–",
            f"{real_calibration.threshold:.3f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_encoders_option(parser, "target and evaluation encoders")
    parser.add_argument(
        "--steps", nargs="+", type=int, default=[4, 5, 6, 7, 9, 12], help="optimizer steps of each clip of a speaker"
    )
    arguments = parser.parse_args()
    encoders = load_named_encoders(arguments.encoders)
    speakers = read_speakers("train")
    real_calibrations = {}
    for encoder in encoders:
        real_calibrations[encoder] = calibrate_on_speakers(encoder, speakers)
        print(f"{encoder.name}: {real_calibrations[encoder]}; {calibrate_on_cohort(encoder)}", flush=True)

    rows = []
    for encoder, score_pairs in score_protected_clips(speakers, encoders, arguments.steps).items():
        rows += generate_threshold_rows(encoder, score_pairs, real_calibrations[encoder])
    headings = ["Encoder", "Normalized score", "Decision threshold", "Clips below it"]
    print_table([*headings, "Their highest verification score", "Verification threshold"], rows)


if __name__ == "__main__":
    main()
