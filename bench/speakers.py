"""Measure the error rates of speaker clustering, of the enrollment's single-speaker check, and of the stream alerts."""

import argparse
from typing import NamedTuple

import numpy as np

from bench.common import add_encoders_option, load_named_encoders, print_table, read_speakers
from streamguard.audio.arrays import resample
from streamguard.audio.chunks import split_into_chunks
from streamguard.audio.preprocessing import normalize_level
from streamguard.audio.reader import read_mono
from streamguard.audio.vad import VoiceDetector
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.protection.enrollment_audio import SINGLE_SPEAKER_SCORE
from streamguard.scoring.reference import CleanReference
from streamguard.scoring.reference_speakers import SpeakerCollector
from streamguard.scoring.speakers import KnownSpeaker
from streamguard.streaming.monitor import StreamMonitor
from streamguard.streaming.summary import StreamSummary

MAX_CLIP_LENGTH = 8 * ENCODER_SAMPLE_RATE
PIPE_WINDOW_S = 3
SAMPLE_RATE_PAIRS = [(48_000, 48_000), (44_100, 48_000), (48_000, 44_100)]  # actual, declared
HEADINGS = [
    "One counted as one",
    "Two counted as two",
    "One rejected",
    "Two rejected",
    "Alert: enrolled",
    "Alert: other",
    "Reported: correct rate",
    "44.1 as 48 kHz",
    "48 as 44.1 kHz",
]


class SpeakerClips(NamedTuple):
    enrollment: list[np.ndarray]
    trials: list[np.ndarray]


def read_speaker_clips(split_name, clip_count):
    """Return the first and the last `clip_count` clips of each speaker who has that many."""

    def read_clips(utterances):
        return [normalize_level(read_mono(utterance.path)[:MAX_CLIP_LENGTH]) for utterance in utterances]

    return [
        SpeakerClips(read_clips(utterances[:clip_count]), read_clips(utterances[-clip_count:]))
        for utterances in read_speakers(split_name).values()
        if len(utterances) >= 2 * clip_count
    ]


def count_speakers(clips, encoders):
    """Return the number of speakers that a summary lists, and whether enrollment rejects the clips."""
    audio = np.concatenate(clips)[:, None]
    collector, detector = SpeakerCollector(), VoiceDetector()
    for chunk in split_into_chunks([audio], len(audio), ENCODER_SAMPLE_RATE, 1):
        collector.add_chunk("", chunk, CleanReference.from_audio(chunk.audio, encoders, detector))
    return len(collector.find_speakers()), len(collector.find_speakers(SINGLE_SPEAKER_SCORE)) > 1


def raises_speaker_alert(clips, enrolled_speaker, encoders):
    """Return whether the monitor reports another speaker in any 1 s block."""
    audio = np.concatenate(clips)[:, None]
    monitor = StreamMonitor(encoders, enrolled_speaker)
    monitor.start_stream(ENCODER_SAMPLE_RATE, 1)
    blocks = np.array_split(audio, len(audio) // ENCODER_SAMPLE_RATE)
    return any(monitor.score_audio(block, block).is_other_speaker for block in blocks)


def reports_wrong_rate(clips, enrolled_speaker, encoders, actual_rate, declared_rate):
    """Return whether `pipe` reports a wrong sample rate, or an input that never matches the profile."""
    audio = resample(np.concatenate(clips), ENCODER_SAMPLE_RATE, actual_rate)[:, None]
    monitor, summary = StreamMonitor(encoders, enrolled_speaker, checks_rate=True), StreamSummary()
    monitor.start_stream(declared_rate, 1)
    for block in np.array_split(audio, len(audio) // (PIPE_WINDOW_S * declared_rate)):
        summary.add_reading(monitor.score_audio(block, block), 0)
    return summary.is_rate_wrong or not summary.has_matched_profile


def evaluate_speaker(speaker, other_speaker, encoders):
    """Return one boolean for each of `HEADINGS`."""
    enrolled = KnownSpeaker({encoder: encoder.compute_centroid(speaker.enrollment) for encoder in encoders})
    dialogue = [clip for pair in zip(speaker.trials, other_speaker.trials, strict=True) for clip in pair]
    monologue_count, is_monologue_rejected = count_speakers(speaker.enrollment, encoders)
    dialogue_count, is_dialogue_rejected = count_speakers(dialogue, encoders)
    return [
        monologue_count == 1,
        dialogue_count == 2,
        is_monologue_rejected,
        is_dialogue_rejected,
        raises_speaker_alert(speaker.trials, enrolled, encoders),
        raises_speaker_alert(other_speaker.trials, enrolled, encoders),
        *(reports_wrong_rate(speaker.trials, enrolled, encoders, *rates) for rates in SAMPLE_RATE_PAIRS),
    ]


def compute_row(speakers, encoder_names):
    encoders = load_named_encoders(encoder_names)
    outcomes = [evaluate_speaker(speaker, speakers[index - 1], encoders) for index, speaker in enumerate(speakers)]
    return [" + ".join(encoder_names), *(f"{count} of {len(speakers)}" for count in np.sum(outcomes, axis=0))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="eval", help="the corpus split")
    parser.add_argument("--clips", type=int, default=4, help="enrollment clips, and trial clips, per speaker")
    add_encoders_option(parser, "each row adds the next of these encoders")
    arguments = parser.parse_args()
    speakers = read_speaker_clips(arguments.split, arguments.clips)
    rows = (compute_row(speakers, arguments.encoders[: index + 1]) for index in range(len(arguments.encoders)))
    print_table(["Encoders", *HEADINGS], rows)


if __name__ == "__main__":
    main()
