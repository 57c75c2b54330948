import subprocess
import sys

import numpy as np
import pytest
import scipy.signal

import streamguard
from streamguard.audio.pitch import estimate_f0
from streamguard.engine.disguise import Disguise, PitchShifter
from streamguard.engine.processor import render
from streamguard.streaming.config import build_stream_config
from tests.support.signals import make_noise


def synthesize_vowel(sample_rate, f0_hz, formant_hz):
    times_s = np.arange(sample_rate) / sample_rate
    harmonics_hz = np.arange(f0_hz, 3900, f0_hz)[:, None]
    amplitudes = 0.02 / (1 + ((harmonics_hz - formant_hz) / 150) ** 2)
    return np.float32((amplitudes * np.cos(2 * np.pi * harmonics_hz * times_s)).sum(axis=0))[:, None]


def estimate_median_f0(waveform):
    f0_hz = estimate_f0(waveform, 160)
    return np.median(f0_hz[f0_hz > 0])


@pytest.mark.parametrize("ratio", [0.6, 0.75, 1.3, 1.7])
@pytest.mark.parametrize("sample_rate", [8000, 44_100])
def test_pitch_shifter_maps_pure_tone_to_pure_tone(ratio, sample_rate):
    tone = np.float32(0.5 * np.sin(2 * np.pi * 210 * np.arange(sample_rate) / sample_rate))[:, None]
    output = render(PitchShifter(ratio), tone, sample_rate)[800:-800, 0]
    frequency_hz, power = scipy.signal.welch(output, sample_rate, "hann", sample_rate // 4)
    assert power[abs(frequency_hz - 210 * ratio) < 15].sum() > 0.995 * power.sum()


@pytest.mark.parametrize(("pitch_ratio", "formant_ratio"), [(1.5, 1.2), (0.7, 0.85)])
def test_pitch_and_formants_shift_independently(pitch_ratio, formant_ratio, tmp_path):
    section = f"colour_db: 0, pitch: {[pitch_ratio] * 2}, formants: {[formant_ratio] * 2}"
    preset_path = tmp_path / "fixed.yaml"
    preset_path.write_text(f"extends: disguise\ndisguise: {{{section}}}")
    output = render(Disguise(preset=preset_path), synthesize_vowel(16_000, 120, 1500), 16_000)[:, 0]
    assert np.median(estimate_f0(output, 160)) == pytest.approx(120 * pitch_ratio, rel=0.01)
    frequency_hz, power = scipy.signal.welch(output, 16_000)
    assert frequency_hz @ power / power.sum() == pytest.approx(1500 * formant_ratio, rel=0.06)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("sample_rate", [8000, 16_000, 48_000, 192_000])
def test_delay_is_below_40_ms_and_averages_latency_samples(seed, sample_rate):
    disguise, period = Disguise(seed=seed), round(0.1537 * sample_rate)
    burst_mask = np.arange(12 * period) % period < 0.03 * sample_rate
    bursts = make_noise(12 * period) * burst_mask[:, None]
    disguise.prepare(sample_rate, len(bursts))
    power = disguise.process(bursts).reshape(12, period) ** 2
    delays_s = power @ np.arange(period) / power.sum(axis=1) / sample_rate - 0.015
    assert delays_s.max() < 0.04
    assert abs(delays_s.mean() - disguise.latency_samples / sample_rate) < 0.005


def test_ratios_differ_between_runs_and_persist_across_restarts():
    assert Disguise().pitch != Disguise().pitch
    config, other_config = (build_stream_config("disguise", None, preload_encoders=False) for _ in range(2))
    with config.open_processor(blocking=False) as original, config.open_processor(blocking=False) as restarted:
        assert original.pitch == restarted.pitch != Disguise(seed=other_config.seed).pitch


def test_disguise_chains_with_guard(profile_path, speech, ge2e_encoder):
    disguise, guard = streamguard.Disguise(seed=0), streamguard.Guard(profile_path)
    chain = streamguard.Chain(disguise, guard)
    output = render(chain, speech[:, None], 16_000)[:, 0]
    assert chain.latency_samples == disguise.latency_samples + guard.latency_samples
    assert ge2e_encoder.embed(output) @ ge2e_encoder.embed(speech) < ge2e_encoder.calibration.threshold
    assert output.std() > speech.std() / 2


def test_pipe_disguises_without_profile_or_torch(speech):
    arguments = ["pipe", "--rate", "16000", "--preset", "disguise", "--format", "f32le"]
    command = [sys.executable, "-X", "importtime", "-m", "streamguard", *arguments]
    result = subprocess.run(command, input=speech.tobytes(), capture_output=True, check=True)
    output = np.frombuffer(result.stdout, np.float32)
    assert len(output) == len(speech)
    assert abs(np.log(estimate_median_f0(output) / estimate_median_f0(speech))) > 0.2
    assert not any(line.endswith(b" torch") for line in result.stderr.splitlines())


def test_disguise_preset_is_rejected_for_files_and_with_profile(run_cli, speech_wav_path, profile_path):
    assert "streamguard anonymize" in run_cli("protect", speech_wav_path, "--preset", "disguise")[2]
    assert "uses no profile" in run_cli("pipe", "--rate", 8000, "--preset", "disguise", "--profile", profile_path)[2]
