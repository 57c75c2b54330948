"""Predicted quality of a recording of any length, from a few excerpts."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.vad import VAD_FRAME_S
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.scoring import quality
from streamguard.scoring.segments import Segmentation

_EXCERPT_FRAMES = 250  # 8 s: PESQ is designed for a sentence or two


@dataclass(frozen=True)
class Excerpt:
    """The 8 s of a chunk with the most speech, from its loudest channel, at 16 kHz."""

    samples: slice
    channel: int
    waveform: Floats

    @classmethod
    def from_chunk(cls, chunk: Chunk, segmentation: Segmentation) -> "Excerpt":
        is_active = np.asarray(segmentation.active_mask.any(axis=0))
        first_frame = np.convolve(is_active, np.ones(min(_EXCERPT_FRAMES, len(is_active))), "valid").argmax()
        start, stop = (round((first_frame + count) * VAD_FRAME_S * chunk.sample_rate) for count in (0, _EXCERPT_FRAMES))
        excerpt = cls(slice(start, stop), int(chunk.audio[start:stop].std(axis=0).argmax()), chunk.audio[:0, 0])
        return replace(excerpt, waveform=excerpt.extract_from(chunk))

    def extract_from(self, chunk: Chunk) -> Floats:
        """Return the same excerpt of another version of the chunk."""
        return resample(chunk.audio[self.samples, self.channel].copy(), chunk.sample_rate, ENCODER_SAMPLE_RATE)


class QualityMeter:
    """Averages audible bins and, with the `evaluation` extra, PESQ and STOI. Those two are slow, and so optional."""

    def __init__(self, *, with_pesq: bool = True, with_stoi: bool = False) -> None:
        self._with_pesq, self._with_stoi = with_pesq, with_stoi
        self._values: dict[str, list[float]] = defaultdict(list)

    def add_pair(self, original: Floats, output: Floats) -> None:
        """Measure one excerpt, mono at 16 kHz. Any thread may call this."""
        if len(original) < ENCODER_SAMPLE_RATE or not (original.any() and output.any()):
            return
        original, output = (waveform / np.abs(original).max() for waveform in (original, output))
        self._values["audible_bins"].append(quality.compute_audible_bin_fraction(original, output))
        if self._with_pesq and find_spec("pesq") and find_spec("pystoi"):
            from pesq import NoUtterancesError

            with suppress(NoUtterancesError):
                score = quality.compute_pesq(original, output)
                self._values["pesq"].append(score)
                if self._with_stoi:
                    self._values["stoi"].append(quality.compute_stoi(original, output))

    def get_means(self) -> dict[str, float]:
        return {name: float(np.mean(sorted(values))) for name, values in self._values.items()}
