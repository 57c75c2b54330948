from dataclasses import replace

import numpy as np
import pytest

import streamguard
from streamguard.config.constants import MAX_WARP_SIZE, WARP_FREQUENCIES_HZ
from streamguard.config.preset import load_preset
from streamguard.config.profile import GuardSettings, Profile, load_profile
from streamguard.engine.processor import render
from streamguard.engine.warp import sample_warp_shape, scale_warp
from streamguard.errors import ProfileError
from streamguard.protection.warp_key import get_warp_key_path, resolve_secret_warp
from tests.support.guards import make_constant_guard


@pytest.mark.parametrize("seed", range(10))
def test_random_warp_is_invertible_and_no_single_ratio(seed):
    warp = scale_warp(sample_warp_shape(np.random.default_rng(seed)), MAX_WARP_SIZE)
    assert (np.diff(np.divide(WARP_FREQUENCIES_HZ, warp)) > 0).all()
    assert np.log(warp).std() > 0.08


@pytest.mark.parametrize("sample_rate", [16_000, 44_100])
def test_shifted_guard_moves_each_formant_by_its_own_ratio(sample_rate):
    frequency_hz = np.fft.rfftfreq(2 * sample_rate, 1 / sample_rate)
    envelope = 0.15 + sum(np.exp(-0.5 * ((frequency_hz - center_hz) / 120) ** 2) for center_hz in (800, 3000))
    noise = np.fft.irfft(envelope * np.fft.rfft(np.random.default_rng(0).normal(0, 0.05, 2 * sample_rate)))
    profile = Profile((), make_constant_guard(0), settings=GuardSettings(warp=(1, 1, 1, 1.2, 1.2, 1.2, 1.2)))
    output = render(streamguard.Guard(profile, preset="shifted"), np.float32(noise[:, None]), sample_rate)[:, 0]
    power = np.convolve(np.abs(np.fft.rfft(output)) ** 2, np.ones(400), "same")
    peaks_hz = [frequency_hz[(power * mask).argmax()] for mask in (frequency_hz < 2000, frequency_hz > 2000)]
    assert peaks_hz == pytest.approx([800, 3600], abs=100)


def test_shifted_preset_refuses_missing_or_plain_profile(profile_path):
    for source in (None, profile_path):
        with pytest.raises(ProfileError, match="enroll --preset shifted"):
            streamguard.Guard(source, preset="shifted")


def test_plugin_refuses_shifted_profile(run_cli, profile_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    replace(load_profile(profile_path), settings=GuardSettings(warp=(1.1,) * 7)).save(tmp_path / "shifted.sgp")
    exit_code, _, stderr = run_cli("plugin", "install", "--profile", tmp_path / "shifted.sgp")
    assert (exit_code, "cannot use a shifted profile" in stderr) == (1, True)


def test_warp_without_profile_follows_a_private_key():
    def resolve_warp():
        return resolve_secret_warp(load_preset("shifted")).optimizer.formant_shift

    warp, key_path = resolve_warp(), get_warp_key_path()
    assert (resolve_warp(), key_path.stat().st_mode & 0o077) == (warp, 0)
    assert str(warp[3])[:6] not in resolve_secret_warp(load_preset("shifted")).model_dump_json()
    key_path.write_bytes(b"truncated")
    with pytest.raises(ProfileError, match="has 9 bytes, expected 32"):
        resolve_warp()
    key_path.unlink()
    assert resolve_warp() != warp
