"""The file from which an interrupted enrollment resumes. It holds no audio."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.encoders.encoder import Encoder
from streamguard.runtime.atomic_write import write_atomically

_MIN_RESUME_SCORE = 1.5  # normalized score between the checkpoint's speaker centroid and the current one


class EnrollmentCheckpoint:
    """PROFILE.unfinished, for the speaker with `centroids`."""

    def __init__(self, profile_path: Path, centroids: dict[Encoder, Floats]) -> None:
        self._path, self._centroids = profile_path.with_name(profile_path.name + ".unfinished"), centroids

    def save_arrays(self, state: dict[str, np.ndarray]) -> None:
        arrays: dict[str, Any] = {_get_centroid_key(encoder): centroid for encoder, centroid in self._centroids.items()}
        arrays |= state
        with write_atomically(self._path, private=True) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def load_arrays(self) -> dict[str, np.ndarray]:
        """Return nothing if the file is missing, corrupt, or of another speaker or encoder."""
        try:
            with self._path.open("rb") as file:
                arrays = dict(np.load(file))
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return {}
        return arrays if self._matches_speaker(arrays) else {}

    def remove_file(self) -> None:
        self._path.unlink(missing_ok=True)

    def _matches_speaker(self, arrays: dict[str, np.ndarray]) -> bool:
        """Compare centroids, not audio: a passage that is read again after an interruption is a new recording."""
        for encoder, centroid in self._centroids.items():
            saved_centroid = arrays.get(_get_centroid_key(encoder))
            min_cosine = encoder.calibration.denormalize_score(_MIN_RESUME_SCORE)
            if saved_centroid is None or saved_centroid @ centroid < min_cosine:
                return False
        return True


def _get_centroid_key(encoder: Encoder) -> str:
    return f"centroid {encoder.weights_digest}"
