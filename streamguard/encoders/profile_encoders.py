"""The encoders of a profile, and the enrolled speaker's embedding for each."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.profile import Profile
from streamguard.encoders.config import load_catalog
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import EncoderSource, load_encoders, select_encoders
from streamguard.errors import EncoderUnavailableError, ProfileError


def load_profile_encoders(
    profile: Profile, requested: Sequence[EncoderSource], exclude: Sequence[str]
) -> tuple[list[Encoder], dict[str, str]]:
    """Call `load_encoders` for `requested`, or for the encoders of `profile` if that is empty, without `exclude`.

    An encoder of the profile whose path no longer exists is reported as unavailable.
    """
    sources = select_encoders([entry.source for entry in profile.encoders], requested, exclude)
    if requested:
        return load_encoders(sources)
    missing_files = {
        entry.name: f"{entry.source} no longer exists: pass its new path with --encoder"
        for entry in profile.encoders
        if entry.source in sources and entry.source not in load_catalog() and not Path(entry.source).exists()
    }
    existing_sources = [source for source in sources if Path(str(source)).name not in missing_files]
    if missing_files and not existing_sources:
        raise EncoderUnavailableError("; ".join(missing_files.values()))
    encoders, unavailable = load_encoders(existing_sources)
    return encoders, missing_files | unavailable


def get_enrollment_embeddings(profile: Profile, encoders: Iterable[Encoder]) -> dict[Encoder, Floats]:
    """Return the speaker centroid for each of `encoders` whose weights were used to enroll `profile`.

    Raises:
        ProfileError: A stored embedding has the wrong size.
    """
    stored = {entry.weights_digest: np.array(entry.embedding, np.float32) for entry in profile.encoders}
    centroids = {encoder: stored[encoder.weights_digest] for encoder in encoders if encoder.weights_digest in stored}
    for encoder, centroid in centroids.items():
        expected_size = encoder.embed(np.zeros(1, np.float32)).size
        if centroid.size != expected_size:
            raise ProfileError(
                f"the profile is corrupt: the {encoder.name} embedding must be a unit vector of size {expected_size}, "
                f"but has size {centroid.size}"
            )
    return centroids
