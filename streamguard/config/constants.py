"""Constants and bundled file paths that several packages share."""

from pathlib import Path

import streamguard_presets

ENCODER_SAMPLE_RATE = 16_000  # Input rate of the speaker encoders, the VAD and the ASR models, in Hz.

DATA_DIRECTORY = Path(streamguard_presets.__file__).parent
WEIGHTS_DIRECTORY = DATA_DIRECTORY / "weights"
WARM_START_WEIGHTS_PATH = WEIGHTS_DIRECTORY / "warm-start-guard.npz"
BASE_GUARD_WEIGHTS_PATH = WEIGHTS_DIRECTORY / "base-guard.npz"
BASE_GUARD_GRAPH_PATH = WEIGHTS_DIRECTORY / "base-guard.onnx"
BENCHMARK_SPEECH_PATH = DATA_DIRECTORY / "cohort" / "john.opus"

# The interface of every guard network. Stored profiles depend on these values.
GUARD_STEP_MS = 8  # Interval between inference steps.
GUARD_BIN_COUNT = 257  # Input: power spectrum from 0 to 8 kHz.
GUARD_BAND_COUNT = 40  # Output: normalized band gains.
GUARD_HOPS_MS = (4, 8)  # Supported values of shaping.hop_ms.
GUARD_LOOKAHEAD_STEPS = 3  # In a file, a second graph corrects the gains of this many steps earlier.
GUARD_STATE_BOUND = 20  # The recurrent state is clipped to this magnitude.
WARP_FREQUENCIES_HZ = (300, 800, 1600, 2500, 3500, 4800, 7000)  # A warp has a formant ratio at each of these.
MAX_WARP_SIZE = 0.25  # Of the root mean square of their logarithms.
