"""F0 control: adjusts a sample of the VITS prior so that the decoder produces a target pitch contour.

A Piper model has no F0 input, but log F0 is nearly linear in its flow's output. A correction applied to that output
makes the speech rough, whereas one applied before the flow does not. So the error is predicted after the flow and
fed back to its input.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.adversarial.weight_keys import convert_from_stored_keys, convert_to_stored_keys
from streamguard.anonymize.piper_vits import PiperVits
from streamguard.audio.pitch import estimate_f0, normalize_log_f0
from streamguard.config.system import SYSTEMS_DIRECTORY
from streamguard.runtime.atomic_write import write_atomically

F0_CONTROLLER_PATH = SYSTEMS_DIRECTORY / "intonation.npz"
PREDICTOR_RADIUS, CORRECTION_RADIUS = 2, 4  # Frames of context on each side.
_ITERATION_COUNT, _SMOOTHING_STD_FRAMES = 2, 1.5
_F0_HOP_LENGTH, _MAX_Z_SCORE = 160, 2.5


def stack_context(features: Floats, radius: int) -> Floats:
    """Concatenate each frame of `features` (frames, size) with its neighbors: (frames, (2 * radius + 1) * size)."""
    padded = np.pad(features, ((radius, radius), (0, 0)), "edge")
    return np.hstack([padded[start : start + len(features)] for start in range(2 * radius + 1)])


def extract_normalized_contour(speech: Floats) -> Floats:
    """Return the z-scored log F0 of mono `speech` at 16 kHz, with one value every 10 ms.

    Normalization removes the speaker's pitch range. Unvoiced frames are interpolated, to hide the voicing pattern.
    """
    f0_hz = estimate_f0(speech, _F0_HOP_LENGTH)
    z_scores = normalize_log_f0(f0_hz).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    voiced_indices = np.flatnonzero(f0_hz)
    if not len(voiced_indices):
        return z_scores
    return np.asarray(np.interp(np.arange(len(f0_hz)), voiced_indices, z_scores[voiced_indices]), np.float32)


@dataclass(frozen=True)
class F0Controller:
    """Two linear maps that predict and correct log F0, which is relative to the synthetic voice's median F0."""

    predictor_weights: Floats  # From the flow's output with context to log F0. The last entry is the bias.
    correction_weights: Floats  # From the log F0 error with context to a change of the prior sample.
    log_f0_std: Floats  # Scalar: the standard deviation of the synthetic voice's log F0.
    prior_stds: Floats  # (LATENT_SIZE,), the standard deviations of its prior.

    @classmethod
    def from_weights(cls, path: Path = F0_CONTROLLER_PATH) -> Self:
        """Read the .npz file that `save_weights` wrote."""
        with np.load(path) as stored:
            return cls(**convert_from_stored_keys("f0_controller", stored))

    def save_weights(self, path: Path = F0_CONTROLLER_PATH) -> None:
        """Write all fields to the .npz file `path`."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **convert_to_stored_keys("f0_controller", asdict(self)))

    def predict_log_f0(self, latent: Floats) -> Floats:
        """Return the log F0 (frames,) that the decoder would produce from `latent` (frames, LATENT_SIZE)."""
        weights, bias = self.predictor_weights[:-1], self.predictor_weights[-1]
        return np.asarray(stack_context(latent, PREDICTOR_RADIUS) @ weights + bias)

    def apply_contour(self, vits: PiperVits, prior_sample: Floats, target_log_f0: Floats) -> Floats:
        """Return `prior_sample` (frames, LATENT_SIZE), corrected so that `vits` follows `target_log_f0` (frames,)."""
        for _ in range(_ITERATION_COUNT):
            error = target_log_f0 - self.predict_log_f0(vits.apply_flow(prior_sample))
            smoothed_error = scipy.ndimage.gaussian_filter1d(error, _SMOOTHING_STD_FRAMES)
            correction = stack_context(smoothed_error[:, None], CORRECTION_RADIUS) @ self.correction_weights
            prior_sample = prior_sample + correction
        return prior_sample
