"""Builds a small corpus with a manifest from the bundled synthetic voices. All audio is mono at 16 kHz."""

from functools import cache

import numpy as np
import soundfile

from streamguard.audio.arrays import resample
from streamguard.audio.reader import read_mono
from streamguard.config.constants import DATA_DIRECTORY, ENCODER_SAMPLE_RATE

OPENING_TEXT, OPENING_S = "THE FERRY LEFT AT SIX", 1.5  # Every voice says this text, and then pauses.
_CLIPS_PER_CHAPTER = 5


@cache
def read_voice(voice_name, speed=1):
    """Return the cohort voice "cori", "john" or "ljspeech". A `speed` other than 1 simulates another speaker."""
    if speed != 1:
        return resample(read_voice(voice_name), round(ENCODER_SAMPLE_RATE * speed), ENCODER_SAMPLE_RATE)
    return read_mono(DATA_DIRECTORY / "cohort" / f"{voice_name}.opus")


def write_wav(path, waveform):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform, ENCODER_SAMPLE_RATE)


class SyntheticCorpus:
    """A corpus directory with LibriSpeech's file names."""

    def __init__(self, directory):
        self.directory = directory
        self._manifest_rows = [("path", "split", "role", "speaker", "label", "text")]

    def add_speaker(self, split, speaker_name, speech, durations_s, *, enrollment_count=0, labels=("F",), text=""):
        """Write consecutive clips of `speech`, which is looped, and list them in the manifest.

        Args:
            durations_s: The duration of each clip.
            enrollment_count: If positive, this many clips have the role "enroll", and the rest "trial".
            labels: Values of the `label` column, which the clips cycle through.
            text: The transcript of every clip.
        """
        boundaries = np.cumsum([round(duration_s * ENCODER_SAMPLE_RATE) for duration_s in durations_s])
        for index, clip in enumerate(np.split(np.resize(speech, boundaries[-1]), boundaries[:-1])):
            path = f"{split}/{speaker_name}/{speaker_name}-{index // _CLIPS_PER_CHAPTER}-{index:04}.wav"
            write_wav(self.directory / path, clip)
            role = "enroll" if index < enrollment_count else "trial" if enrollment_count else ""
            self._manifest_rows.append((path, split, role, speaker_name, labels[index % len(labels)], text))
        (self.directory / "manifest.tsv").write_text("".join("\t".join(row) + "\n" for row in self._manifest_rows))
