import pytest

import streamguard


@pytest.fixture(scope="session")
def protector(profile_path, ge2e_encoder):
    return streamguard.Protector(profile=profile_path.read_bytes())


@pytest.fixture(scope="session")
def clip(speech):
    return speech[:56_000]


@pytest.fixture(scope="session")
def protected_clip(protector, clip):
    return protector.protect(clip, 16_000)
