import json
import zipfile
from dataclasses import replace

import pytest

from streamguard.config.profile import GuardSettings, load_profile
from streamguard.errors import ProfileError


def test_corrupt_and_newer_profiles_are_rejected(profile_path, tmp_path):
    content, path = profile_path.read_bytes(), tmp_path / "invalid.sgp"
    for corrupt_content in (b"", content[:-100], content[:500_000] + bytes(9) + content[500_009:]):
        path.write_bytes(corrupt_content)
        with pytest.raises(ProfileError, match="damaged"):
            load_profile(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("profile.json", '{"format": 3}')
    with pytest.raises(ProfileError, match="newer streamguard"):
        load_profile(path)


def test_format_1_opens_with_its_own_bounds_and_no_warp(profile_path):
    profile = load_profile(profile_path)
    assert profile.settings.model_dump() == {"extra_margin_db": 0, "file_gain_scale": 1, "warp": None}
    assert (profile.lookahead_graph, profile.serialize_guard()) == (None, profile.guard_graph)


def test_format_2_round_trips_with_documented_keys(profile_path, tmp_path):
    settings = GuardSettings(extra_margin_db=6, file_gain_scale=0.8, warp=(1.1,) * 7)
    profile = replace(load_profile(profile_path), lookahead_graph=b"graph", settings=settings)
    profile.save(tmp_path / "new.sgp")
    assert load_profile(tmp_path / "new.sgp") == profile
    with zipfile.ZipFile(tmp_path / "new.sgp") as archive:
        manifest = json.loads(archive.read("profile.json"))
    assert manifest["format"] == 2
    assert manifest["guard"] == {"extra_margin_db": 6, "file_gain_scale": 0.8, "warp": [1.1] * 7}


@pytest.mark.parametrize("values", [{"warp": (1.1,)}, {"warp": (0,) * 7}, {"file_gain_scale": 0}])
def test_invalid_guard_settings_are_rejected(profile_path, tmp_path, values):
    with zipfile.ZipFile(profile_path) as archive:
        manifest = json.loads(archive.read("profile.json")) | {"format": 2, "guard": values}
    with zipfile.ZipFile(tmp_path / "invalid.sgp", "w") as archive:
        archive.writestr("profile.json", json.dumps(manifest))
    with pytest.raises(ProfileError, match=f"damaged.*guard.{next(iter(values))}"):
        load_profile(tmp_path / "invalid.sgp")
