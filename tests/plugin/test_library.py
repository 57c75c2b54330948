"""The compiled library, called through its LV2 entry points."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from streamguard.audio.arrays import resample
from streamguard.engine.guard import Guard
from streamguard.plugin.host import PluginProcessor
from streamguard.plugin.library import LIBRARY_NAME
from streamguard.plugin.ports import FIRST_AUDIO_PORT, STRENGTH_PORT
from tests.support.signals import make_noise


@pytest.fixture
def plugin(bundle_path):
    return PluginProcessor(bundle_path / LIBRARY_NAME)


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("sample_rate", [8000, 11_025, 16_000, 22_050, 37_801, 44_100, 48_000, 96_000, 192_000])
def test_plugin_matches_guard_with_any_block_sizes(plugin, profile_path, speech, sample_rate, channel_count):
    audio = resample(np.stack([speech[8000:16_000], speech[32_000:40_000]][:channel_count], 1), 16_000, sample_rate)
    guard = Guard(profile_path)
    for processor in (guard, plugin):
        processor.prepare(sample_rate, len(audio), channel_count)
    assert plugin.latency_samples == guard.latency_samples
    split_indices = np.sort([0, 1, 2, *np.random.default_rng(0).integers(len(audio), size=20)])
    output = np.concatenate([plugin.process(block) for block in np.split(audio, split_indices)])
    np.testing.assert_allclose(output, guard.process(audio), atol=1e-4)
    plugin.reset()
    np.testing.assert_array_equal(plugin.process(audio), output)


@pytest.mark.parametrize(("requested", "effective"), [(1.2, 1.2), (9, 1.4), (0, 1), (np.nan, 1)])
def test_strength_control_is_clamped_and_ramped_like_guard(plugin, profile_path, requested, effective):
    guard, audio = Guard(profile_path), make_noise(4000)
    guard.strength = 1.3
    for processor in (guard, plugin):
        processor.prepare(16_000, len(audio))
    plugin._controls[STRENGTH_PORT] = guard.strength
    np.testing.assert_allclose(plugin.process(audio), guard.process(audio), atol=1e-4)
    plugin._controls[STRENGTH_PORT], guard.strength = requested, effective
    np.testing.assert_allclose(plugin.process(audio), guard.process(audio), atol=1e-4)


def test_invalid_samples_produce_silence_and_stream_continues(plugin):
    plugin.prepare(16_000, 4000, 2)
    assert not plugin._process(np.resize(np.float32([np.nan, np.inf, -1e30]), (4000, 2))).any()
    assert plugin.process(make_noise(4000, 2))[300:].all()


@pytest.mark.parametrize("sample_rate", [0, 7999, 192_001, float("nan")])
def test_unsupported_sample_rate_produces_silence(plugin, capfd, sample_rate):
    plugin._prepare(sample_rate, 4000, 2)
    assert not plugin._process(make_noise(4000, 2)).any()
    assert "unsupported; the output is silent" in capfd.readouterr().err


def test_unconnected_port_produces_silence(plugin):
    plugin.prepare(16_000, 4000, 2)
    plugin._descriptor.connect_port(plugin._handle, FIRST_AUDIO_PORT, None)
    assert not plugin.process(make_noise(4000, 2)).any()


def test_run_does_not_allocate_or_lock_in_a_host_without_python(bundle_path, tmp_path):
    if not Path("/usr/include/lv2/core/lv2.h").exists():
        pytest.skip("lv2-dev is not installed")
    host_path = tmp_path / "allocation_counter"
    subprocess.run(["cc", "-rdynamic", Path(__file__).with_name("allocation_counter.c"), "-o", host_path], check=True)
    for channel_count in ("1", "2"):
        output = subprocess.check_output([host_path, bundle_path / LIBRARY_NAME, channel_count], env={})
        instantiate_count, run_count, energy = map(int, output.split())
        assert (instantiate_count > 0, run_count, energy > 1000) == (True, 0, True)
