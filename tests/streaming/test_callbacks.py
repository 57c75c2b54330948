"""`DuplexCallbacks` and its jitter buffer, on simulated devices."""

import numpy as np
import pytest

from streamguard.engine.guard import Guard
from streamguard.engine.limiter import Limiter
from streamguard.errors import DeviceError
from tests.support.signals import make_noise
from tests.support.simulated_devices import SimulatedDevices
from tests.support.tones import DEEP_ATTENUATION_PRESET_YAML, count_blocks, load_attenuating_profile, make_two_tones

TONES = make_two_tones(1)
SILENCE = np.zeros(1, np.float32)


@pytest.fixture
def attenuating_guard(profile_path, tmp_path):
    preset_path = tmp_path / "deep-attenuation.yaml"
    preset_path.write_text(DEEP_ATTENUATION_PRESET_YAML)
    return Guard(load_attenuating_profile(profile_path), preset=preset_path)


def start_devices(processor, waveform, **options):
    devices = SimulatedDevices(processor, **options)
    assert not devices.stream_audio(waveform, 1).any()  # The output is silent until the gate opens.
    devices.control.gate_open = True
    return devices


def test_count_blocks_distinguishes_protected_from_unprotected_output(attenuating_guard):
    assert count_blocks(start_devices(Limiter(), TONES).stream_audio(TONES, 1)).unprotected > 80
    counts = count_blocks(start_devices(attenuating_guard, TONES).stream_audio(TONES, 1))
    assert (counts.protected > 80, counts.unprotected) == (True, 0)


@pytest.mark.parametrize(
    ("input_rate", "output_rate"), [(48_000, 48_000), (44_100, 48_000), (96_000, 44_100), (16_000, 48_000)]
)
def test_tone_is_resampled_without_distortion(input_rate, output_rate):
    tone = np.float32(0.5 * np.sin(2 * np.pi * 1000 * np.arange(input_rate) / input_rate))
    devices = start_devices(Limiter(), tone, sample_rates=(input_rate, output_rate), drift=1e-4)
    output = devices.stream_audio(tone, 2)[-output_rate // 2 :]
    power = np.abs(np.fft.rfft(output * np.kaiser(len(output), 14))) ** 2
    assert output.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.01)
    assert np.delete(power, slice(480, 520)).sum() < 1e-6 * power.sum()


@pytest.mark.parametrize(("drift", "burst_size"), [(5e-4, 1), (-5e-4, 1), (-2e-4, 4)])
def test_clock_drift_adds_no_latency_or_dropouts(drift, burst_size):
    noise = make_noise(8000)[:, 0]
    devices = start_devices(Limiter(), noise, sample_rates=(8000, 8000), drift=drift, burst_size=burst_size)
    devices.stream_audio(noise, 100)
    settled_latency_s = devices.control.latency_s
    devices.stream_audio(noise, 200)  # Without correction, the latency would change by 40 to 100 ms.
    assert devices.control.latency_s == pytest.approx(settled_latency_s, abs=0.005)
    assert (devices.control.dropout_count, devices.callbacks.error) == (0, None)


@pytest.mark.parametrize("keep_backlog", [True, False])
@pytest.mark.parametrize("stall_s", [0.1, 0.4, 5])
def test_stall_counts_as_dropout_and_adds_no_latency(attenuating_guard, stall_s, keep_backlog):
    devices = start_devices(attenuating_guard, TONES)
    devices.stream_audio(TONES, 2)
    initial_latency_s = devices.control.latency_s
    devices.simulate_stall(stall_s, keep_backlog=keep_backlog)
    counts = count_blocks(devices.stream_audio(TONES, 4))
    assert (counts.protected > 380, counts.unprotected, devices.callbacks.error) == (True, 0, None)
    assert 1 <= devices.control.dropout_count <= 2  # A short backlog may be skipped later, as a second dropout.
    assert devices.control.latency_s == pytest.approx(initial_latency_s, abs=0.012)


def test_invalid_input_samples_are_silenced_and_stream_continues(attenuating_guard):
    devices = start_devices(attenuating_guard, TONES)
    corrupted = TONES.copy()
    corrupted[4800:14_400] = np.resize([np.nan, np.inf, -1e30], 9600)
    counts = count_blocks(devices.stream_audio(corrupted, 3))
    assert (200 < counts.protected < 260, counts.unprotected, devices.callbacks.error) == (True, 0, None)
    assert devices.control.input_peak < 1


def test_nan_network_state_silences_output_until_recovery(attenuating_guard):
    devices = start_devices(attenuating_guard, TONES)
    attenuating_guard._states["cell"] = np.nan
    output = devices.stream_audio(TONES, 4)
    assert not output[9600:24_000].any()
    counts = count_blocks(output)
    assert (counts.protected > 150, counts.unprotected) == (True, 0)


def test_callback_exception_is_recorded_and_silences_output(attenuating_guard, monkeypatch):
    devices = start_devices(attenuating_guard, TONES)
    monkeypatch.setattr(attenuating_guard, "_process", lambda _: 1 / 0)
    assert not devices.stream_audio(TONES, 1)[480:].any()
    assert isinstance(devices.callbacks.error, ZeroDivisionError)


def test_input_rate_change_is_device_error(attenuating_guard):
    devices = start_devices(attenuating_guard, TONES)
    devices.drift = 44_100 / 48_000 - 1
    devices.stream_audio(TONES, 4)
    assert isinstance(devices.callbacks.error, DeviceError)
    assert not devices.stream_audio(TONES, 1).any()


def test_irregular_loss_of_input_is_not_a_rate_change():
    devices = start_devices(Limiter(), TONES)
    for stall_s in (0.1, 0.2, 0.3, 0.1, 0.2):
        devices.simulate_stall(stall_s, keep_backlog=False)
        devices.stream_audio(TONES, 1 - stall_s)
    assert devices.callbacks.error is None


def test_closed_gate_silences_output_immediately_and_discards_input(attenuating_guard):
    devices = start_devices(attenuating_guard, TONES)
    devices.stream_audio(TONES, 1)
    devices.control.gate_open = False
    assert not devices.stream_audio(TONES, 1)[480:].any()
    devices.control.gate_open = True
    assert not devices.stream_audio(SILENCE, 1).any()


def test_digital_silence_and_quiet_input_pass_through(attenuating_guard):
    fading_noise = make_noise(48_000)[:, 0] * np.float32(np.logspace(0, -3.5, 48_000))
    silence = np.zeros_like(fading_noise)
    devices = start_devices(attenuating_guard, SILENCE)
    output = devices.stream_audio(np.concatenate([silence, fading_noise, silence]), 2)
    assert output[45_000:48_000].std() > 0.3 * fading_noise[-3000:].std()
    assert devices.callbacks.error is None


def test_strength_is_ramped_and_clamped_to_preset_maximum(profile_path):
    audio, perturbations = make_noise(16_000), {}
    for strength in (1, 1.4, 100):
        guard = Guard(profile_path)
        guard.prepare(16_000, len(audio))
        guard.strength = strength
        perturbations[strength] = guard.process(audio)[guard.latency_samples :] - audio[: -guard.latency_samples]
    assert perturbations[1.4][8000:].std() > 1.2 * perturbations[1][8000:].std()
    assert perturbations[1.4][:200].std() < 1.15 * perturbations[1][:200].std()
    np.testing.assert_array_equal(perturbations[100], perturbations[1.4])
