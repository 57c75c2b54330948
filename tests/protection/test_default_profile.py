from dataclasses import replace

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BENCHMARK_SPEECH_PATH
from streamguard.config.profile import GuardSettings, load_profile
from tests.support.guards import make_constant_guard
from tests.support.paths import STORED_PROFILE_PATH

pytestmark = pytest.mark.model_download
WARP = (1, 1.05, 1.1, 1.3, 1.35, 1.2, 1.1)


@pytest.fixture
def profile():
    return replace(load_profile(STORED_PROFILE_PATH), lookahead_graph=make_constant_guard(0))


def protect_clip(speech, **options):
    """Return the name of the preset that protects 3 s of `speech`."""
    return streamguard.protect_and_report(speech[:48_000], 16_000, encoders=["ge2e"], **options)[1].method


def test_default_profile_protects_only_files_of_its_speaker(run_cli, profile, default_profile_path, speech, tmp_path):
    profile.save(default_profile_path)
    other_speech, inputs = read_mono(BENCHMARK_SPEECH_PATH), tmp_path / "inputs"
    inputs.mkdir()
    soundfile.write(inputs / "a-enrolled.wav", speech[:64_000], 16_000)
    (inputs / "b-damaged.wav").write_bytes(b"RIFF")
    soundfile.write(inputs / "c-both.wav", np.concatenate([speech[:64_000], other_speech[:64_000]]), 16_000)
    _, stdout, stderr = run_cli("protect", inputs, "-o", tmp_path / "outputs", "--encoder", "ge2e")
    titles = [line for line in stdout.splitlines() if " -> " in line]
    assert [title.rpartition("preset ")[2] for title in titles] == ["live)", "balanced)"]
    assert stderr.count("so its guard is used") == 1
    assert "1 failed" in stderr


def test_explicit_preset_ignores_default_profile(profile, default_profile_path, speech):
    profile.save(default_profile_path)
    assert (protect_clip(speech), protect_clip(speech, preset="balanced")) == ("live", "balanced")


@pytest.mark.parametrize("defect", ["format 1", "not protected", "damaged", "shifted"])
def test_unsuitable_default_profile_is_not_used(profile, default_profile_path, defect):
    failed_encoders = tuple(entry.model_copy(update={"protected": False}) for entry in profile.encoders)
    changes = {
        "format 1": {"lookahead_graph": None},
        "not protected": {"encoders": failed_encoders},
        "shifted": {"settings": GuardSettings(warp=WARP)},
    }
    replace(profile, **changes.get(defect, {})).save(default_profile_path)
    if defect == "damaged":
        default_profile_path.write_bytes(b"PK")
    assert streamguard.Protector(encoders=["ge2e"], preload=False)._load_default_profile() is None


def test_shifted_uses_shifted_profile_for_files_and_streams(profile, default_profile_path, speech):
    replace(profile, settings=GuardSettings(warp=WARP)).save(default_profile_path.with_name("default.shifted.sgp"))
    assert protect_clip(speech, preset="shifted") == "live-shifted"
    guard = streamguard.Guard(preset="shifted")
    for sample_rate in (8000, 22_050, 44_100, 48_000):
        guard.prepare(sample_rate, 480)
        assert guard.profile.settings.warp == WARP
        assert guard.latency_samples / sample_rate < 0.025
