import shutil

import pytest

from streamguard.engine.guard import Guard
from streamguard.plugin.bundle import install_bundle


@pytest.fixture(scope="session")
def bundle_path(profile_path, tmp_path_factory):
    """The installed bundle of the stored profile, with the preset `live`."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    return install_bundle(Guard(profile_path), tmp_path_factory.mktemp("lv2"))
