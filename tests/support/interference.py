"""Recordings in which a cheap restoration reveals the voice, each with that restoration. All audio is at 16 kHz.

The restorations use SciPy's filters, and none of the product's code.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.signal

SAMPLE_RATE = 16_000


class Case(NamedTuple):
    audio: np.ndarray
    restore: Callable[[np.ndarray], np.ndarray]  # from the output (samples, channels) to the mono voice
    subtype: str = "PCM_16"


def set_level(audio, level_db):
    return np.float32(audio * (10 ** (level_db / 20) / audio.std()))


def make_music(sample_count, sample_rate=SAMPLE_RATE):
    """Return mono synthetic music: a progression of plucked chords."""
    times = np.arange(sample_count) / sample_rate
    roots = 220 * 2 ** (np.array([0, 5, 7, 3])[(2 * times).astype(int) % 4] / 12)
    notes = sum(np.sin(2 * np.pi * roots * ratio * times) / ratio for ratio in (1, 1.25, 1.5, 2, 3, 4))
    return np.float32(0.2 * notes * np.exp(-5 * (times % 0.5)) * np.minimum(200 * (times % 0.5), 1))


def make_tones(sample_count, frequencies_hz, sample_rate=SAMPLE_RATE):
    times = np.arange(sample_count) / sample_rate
    return sum(np.sin(2 * np.pi * hz * times + index) / (index + 1) for index, hz in enumerate(frequencies_hz))


def make_rumble(sample_count, cutoff_hz):
    noise = np.random.default_rng(0).standard_normal(sample_count + SAMPLE_RATE)
    return scipy.signal.sosfilt(scipy.signal.butter(8, cutoff_hz, fs=SAMPLE_RATE, output="sos"), noise)[SAMPLE_RATE:]


def apply_notches(waveform, frequencies_hz):
    for hz in frequencies_hz:
        waveform = scipy.signal.filtfilt(*scipy.signal.iirnotch(hz, hz / 8, SAMPLE_RATE), waveform, method="gust")
    return waveform


def make_cases(voice, other_voice):
    """Return each kind of `Case` for the mono `voice`. `other_voice` is the host in those with two speakers."""
    sample_count = len(voice)
    voice, host, music = (
        set_level(voice, -30),
        set_level(np.resize(other_voice, sample_count), -20),
        make_music(sample_count),
    )
    highpass = scipy.signal.butter(8, 90, "highpass", fs=SAMPLE_RATE, output="sos")

    def add_tones(frequencies_hz, level_db):
        audio = voice + set_level(make_tones(sample_count, frequencies_hz), level_db)
        return Case(audio, lambda output: apply_notches(output[:, 0], frequencies_hz))

    def get_left(output):
        return output[:, 0]

    def subtract_channels(output):
        return output[:, 0] - output[:, 1]

    guest, background = voice / 8, set_level(music, -22)
    return {
        "hum": add_tones([50.03, 100.06, 150.09], -18),
        "dc": Case(voice + 0.25, lambda output: output[:, 0] - output.mean()),
        "tone": add_tones([1234.5], -10),
        "rumble": Case(
            voice / 4 + set_level(make_rumble(sample_count, 35), -16),
            lambda output: scipy.signal.sosfiltfilt(highpass, output[:, 0]),
        ),
        "quiet-24-bit": Case(set_level(voice, -100), get_left, "PCM_24"),
        "quiet-16-bit": Case(set_level(voice, -78), get_left),
        "guest-inverted": Case(
            np.concatenate([host[:, None] * [1, 1], guest[:, None] * [1, -1]]), lambda output: output[sample_count:, 0]
        ),
        "guest-under-host": Case(np.stack([host + guest, host - guest], axis=1), subtract_channels),
        "music-center": Case(np.stack([background + voice, background], axis=1), subtract_channels),
        "music-panned": Case(
            np.stack([background + voice, 0.4 * background + voice], axis=1),
            lambda output: output[:, 1] - 0.4 * output[:, 0],
        ),
    }


CASE_NAMES = list(make_cases(np.arange(99.0), np.arange(99.0)))
