"""A formant shift, which lowers every encoder's score at a small cost in quality."""

from streamguard_kernels.jit import Floats

from streamguard.audio.vad import vad_mask_to_gain
from streamguard.config.preset import ShapingConfig
from streamguard.engine.disguise import FormantShifter
from streamguard.engine.processor import render
from streamguard.engine.warp import Warp, create_warp_shifter
from streamguard.scoring.segments import Segmentation

_SHAPING = ShapingConfig(hop_ms=8, margin_db=0)


def shift_formants(audio: Floats, sample_rate: int, ratio: float | Warp, segmentation: Segmentation) -> Floats:
    """Return `audio` (samples, channels) with its formant frequencies multiplied by `ratio`, or warped.

    Samples outside `segmentation.voice_mask` are unchanged.
    """
    if ratio == 1:
        return audio
    vad_gain = vad_mask_to_gain(segmentation.voice_mask, len(audio), sample_rate)
    shifter = create_warp_shifter(ratio) if isinstance(ratio, tuple) else FormantShifter(_SHAPING, ratio)
    shifted = render(shifter, audio, sample_rate)
    return audio + vad_gain * (shifted - audio)
