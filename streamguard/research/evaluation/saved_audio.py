"""Saves generated audio and reads it back, so that a resumed run scores the same quantized samples as the first."""

from pathlib import Path

import numpy as np
import soundfile
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import quantize_samples
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.atomic_write import write_atomically


def save_and_reload(path: Path, speech: Floats, bit_depth: int = 16) -> Floats:
    """Write `speech` (mono, 16 kHz) as FLAC and return the decoded file. A peak above 1 is scaled to 1."""
    samples = quantize_samples(speech / np.abs(speech).max(initial=1), bit_depth)
    with write_atomically(path) as temporary_path:
        soundfile.write(temporary_path, samples, ENCODER_SAMPLE_RATE, f"PCM_{bit_depth}", format="FLAC")
    return read_mono(path)
