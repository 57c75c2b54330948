"""Fixed pitch and formant shifts, and the grid of them that the channel `unshift` searches."""

from itertools import product

from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import ShapingConfig
from streamguard.engine.disguise import FormantShifter, PitchShifter
from streamguard.engine.processor import Chain, Processor, render

_SHAPING = ShapingConfig(hop_ms=8, margin_db=0)
# Encoders are more sensitive to formants than to pitch. Both ranges reach the inverse of `disguise`, about -5.
_PITCH_SEMITONES = (-5, -2.5, 0, 2.5)
_FORMANT_SEMITONES = range(-5, 5)
# (pitch ratio, formant ratio)
SHIFT_GRID = [
    (2 ** (pitch / 12), 2 ** (formants / 12)) for pitch, formants in product(_PITCH_SEMITONES, _FORMANT_SEMITONES)
]


def shift_voice(speech: Floats, pitch_ratio: float, formant_ratio: float) -> Floats:
    """Return mono 16 kHz `speech` with its pitch and formant frequencies multiplied by the two ratios."""
    # The pitch shifter resamples, which also multiplies the formants by `pitch_ratio`.
    processors: list[Processor] = [FormantShifter(_SHAPING, formant_ratio / pitch_ratio)]
    if pitch_ratio != 1:
        processors.append(PitchShifter(pitch_ratio))
    return render(Chain(*processors), speech[:, None], ENCODER_SAMPLE_RATE)[:, 0]


def generate_shift_candidates(speech: Floats) -> list[Floats]:
    """Return `speech` after each shift in `SHIFT_GRID`, which includes the identity."""
    return [shift_voice(speech, *ratios) for ratios in SHIFT_GRID]
