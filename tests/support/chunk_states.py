"""Inputs for the optimizer."""

import numpy as np

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.audio.vad import VoiceDetector
from streamguard.protection.warp_key import resolve_secret_warp
from streamguard.scoring.reference import CleanReference


def make_chunk_state(audio, encoders, preset):
    """Return the initial state for `audio` (samples, channels) at 16 kHz."""
    reference = CleanReference.from_audio(audio, encoders, VoiceDetector())
    return ChunkState(audio, reference, resolve_secret_warp(preset), np.random.default_rng(0))
