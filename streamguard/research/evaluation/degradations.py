"""The channel `restore`: a degradation that is applied before protection, and that an attacker removes after it.

The filters are independent of `streamguard.audio.restoration`, which is what this channel tests. All waveforms are
mono at 16 kHz.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.signal
from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.research.evaluation.split import Clip

_MAX_PEAK = 0.9
_NOTCH_WIDTH_HZ = 8


@dataclass(frozen=True)
class Degradation:
    """Sinusoids that are added to speech, and a gain that is applied to the sum."""

    name: str
    frequencies_hz: tuple[float, ...] = ()  # 0 is DC
    interference_db: float = 0  # the RMS of the sinusoids over that of the speech
    gain_db: float = 0

    def degrade_speech(self, speech: Floats) -> Floats:
        """Return the degraded `speech`, attenuated if it would clip."""
        mixture = speech.astype(np.float64)
        if self.frequencies_hz:
            interference = np.cos(self._compute_phases(len(speech))).sum(axis=1)
            mixture += (
                interference * _compute_rms(speech) / _compute_rms(interference) * 10 ** (self.interference_db / 20)
            )
        mixture *= 10 ** (self.gain_db / 20)
        return np.asarray(mixture * _MAX_PEAK / np.abs(mixture).max(initial=_MAX_PEAK), np.float32)

    def restore_speech(self, degraded: Floats, clean: Floats) -> Floats:
        """Filter the sinusoids out of `degraded`, and normalize the result to the RMS of `clean`."""
        filtered = degraded.astype(np.float64)
        if self.frequencies_hz:
            # A notch alone rings at both ends of the clip, so the stationary part is subtracted first.
            phases = self._compute_phases(len(degraded))
            basis = np.hstack([np.cos(phases), np.sin(phases)])
            filtered -= basis @ np.linalg.lstsq(basis, filtered)[0]
        for frequency_hz in filter(None, self.frequencies_hz):
            notch = scipy.signal.iirnotch(frequency_hz, frequency_hz / _NOTCH_WIDTH_HZ, ENCODER_SAMPLE_RATE)
            filtered = scipy.signal.filtfilt(*notch, filtered)
        return (filtered * _compute_rms(clean) / max(_compute_rms(filtered), 1e-12)).astype(np.float32)

    def _compute_phases(self, sample_count: int) -> np.ndarray:
        """Return (samples, frequencies) in radians."""
        return np.outer(2 * np.pi * np.arange(sample_count) / ENCODER_SAMPLE_RATE, self.frequencies_hz)


DEGRADATIONS = (
    Degradation("hum", (50, 100, 150), interference_db=12),
    Degradation("tone", (1234.5,), interference_db=20),
    Degradation("dc", (0,), interference_db=18),
    Degradation("quiet", gain_db=-60),
)


def assign_degradations(trials: Sequence[Clip]) -> list[Degradation]:
    """Return one degradation for each of a split's `all_trials`. It does not depend on which trials are measured.

    A speaker's trials cycle through `DEGRADATIONS`, and consecutive speakers start at consecutive entries.
    """
    speakers = sorted({trial.utterance.speaker for trial in trials})
    next_indices = {speaker: index for index, speaker in enumerate(speakers)}
    degradations = []
    for trial in trials:
        degradations.append(DEGRADATIONS[next_indices[trial.utterance.speaker] % len(DEGRADATIONS)])
        next_indices[trial.utterance.speaker] += 1
    return degradations


def _compute_rms(waveform: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(waveform, dtype=np.float64))))
