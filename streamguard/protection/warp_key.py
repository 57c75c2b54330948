"""The secret warp of a user without a shifted profile. It follows from a key, so it is the same in every file."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np

from streamguard.config.constants import MAX_WARP_SIZE
from streamguard.config.preset import OptimizerPreset
from streamguard.config.profile import get_default_profile_path
from streamguard.engine.warp import sample_warp_shape, scale_warp
from streamguard.errors import ProfileError
from streamguard.runtime.atomic_write import write_atomically

_KEY_BYTES = 32


def get_warp_key_path() -> Path:
    return get_default_profile_path(shifted=True).with_suffix(".key")


def resolve_secret_warp(preset: OptimizerPreset) -> OptimizerPreset:
    """Return `preset` with the user's warp, if it needs one. The first call creates the key.

    Raises:
        ProfileError: The key cannot be read or written, or is damaged.
    """
    if not preset.optimizer.needs_warp:
        return preset
    shape = sample_warp_shape(np.random.default_rng(int.from_bytes(_read_or_create_key(get_warp_key_path()))))
    return preset.model_copy(update={"optimizer": preset.optimizer.with_warp(scale_warp(shape, MAX_WARP_SIZE))})


def _read_or_create_key(path: Path) -> bytes:
    try:
        if not path.exists():
            # A link fails if the key exists, so concurrent processes agree on one.
            with suppress(FileExistsError), write_atomically(path, private=True, commit=os.link) as temporary_path:
                temporary_path.write_bytes(secrets.token_bytes(_KEY_BYTES))
        key = path.read_bytes()
    except OSError as error:
        raise ProfileError(
            f"cannot use the key {path}: {error.strerror}. Set STREAMGUARD_PROFILE to a path in a writable directory"
        ) from error
    if len(key) != _KEY_BYTES:
        raise ProfileError(f"the key {path} has {len(key)} bytes, expected {_KEY_BYTES}: restore it, or delete it")
    return key
