"""The presets whose perturbation transfers to held-out encoders, through surrogates and a formant shift."""

import numpy as np
import pytest
import soundfile
import torch

import streamguard
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.arrays import resample
from streamguard.config.preset import load_preset
from streamguard.encoders.loading import load_encoder
from streamguard.protection.warp_key import get_warp_key_path
from streamguard.scoring.quality import compute_pesq
from tests.support.cli import parse_json_lines

CPU = torch.device("cpu")


def make_two_step_preset(name, **overrides):
    preset = load_preset(name)
    config = preset.optimizer.model_copy(update={"steps": 2, "max_extra_rounds": 0, "asr_loss_weight": 0} | overrides)
    return preset.model_copy(update={"optimizer": config})


def protect_audio(audio, sample_rate, encoder, preset, seed=0):
    return streamguard.protect_and_report(audio, sample_rate, encoders=[encoder], preset=preset, seed=seed)[0]


def test_stronger_presets_lower_held_out_encoder_score(ge2e_encoder, campplus_path, real_speaker_clips):
    get_warp_key_path().write_bytes(bytes(32))  # Seeds the warp of `shifted`.
    held_out_encoder = load_encoder(campplus_path)
    clips = [speaker_clips[5][:67_000] for speaker_clips in real_speaker_clips]  # Under 4 s, quality counts less.
    outputs, mean_scores = {}, {}
    for preset in ("balanced", "max", "shifted"):
        outputs[preset] = [protect_audio(clip, 16_000, ge2e_encoder, preset) for clip in clips]
        pairs = zip(clips, outputs[preset], strict=True)
        scores = [held_out_encoder.embed(clip) @ held_out_encoder.embed(output) for clip, output in pairs]
        mean_scores[preset] = np.mean(scores)
    assert mean_scores["max"] < mean_scores["balanced"] - 0.1
    assert mean_scores["shifted"] < mean_scores["max"] - 0.05
    assert np.mean(list(map(compute_pesq, clips, outputs["max"]))) > 3.3


def test_surrogates_separate_target_and_nontarget_trials(real_speaker_clips):
    surrogates = load_surrogates(CPU)
    first, second = (np.array([surrogates.embed(clip) for clip in clips]) for clips in real_speaker_clips)
    min_target_score = min((first @ first.T).min(), (second @ second.T).min())
    assert min_target_score > (first @ second.T).max()


def test_surrogates_are_loaded_once():
    assert load_surrogates(CPU) is load_surrogates(torch.device("cpu"))


def test_seed_determines_surrogate_augmentation(ge2e_encoder, speech):
    preset = make_two_step_preset("max")
    first, same_seed, other_seed = (
        protect_audio(speech[:24_000], 16_000, ge2e_encoder, preset, seed) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, same_seed)
    assert np.abs(first - other_seed).max() > 1e-3


@pytest.mark.model_download
def test_surrogates_are_absent_from_report(run_cli, speech, tmp_path):
    input_path = tmp_path / "speech.wav"
    soundfile.write(input_path, speech[:56_000], 16_000)  # A verdict requires 2.75 s of speech.
    exit_code, stdout, _ = run_cli("protect", input_path, "--preset", "max", "--without", "campplus", "--json")
    assert exit_code == 0
    assert "ge2e" in str(parse_json_lines(stdout))
    assert f'"{load_surrogates(CPU).name}"' not in stdout


@pytest.mark.parametrize(("sample_rate", "channel_count"), [(8000, 1), (44_100, 2)])
def test_formant_shift_changes_only_speech(ge2e_encoder, speech, sample_rate, channel_count):
    tone = np.sin(np.arange(48_000, dtype=np.float32) / 5) / 20
    mono = resample(np.concatenate([speech[:48_000], tone]), 16_000, sample_rate)
    audio = np.tile(mono[:, None], channel_count)

    def measure_spectral_centroid_hz(ratio):
        preset = make_two_step_preset("shifted", formant_shift_ratio=ratio)
        output = protect_audio(audio, sample_rate, ge2e_encoder, preset)
        assert output.shape == audio.shape
        np.testing.assert_array_equal(output[-sample_rate:], audio[-sample_rate:])
        power = np.abs(np.fft.rfft(output[: 3 * sample_rate, 0])[300:9000]) ** 2
        return np.exp(np.average(np.log(np.arange(300, 9000) / 3), weights=power))

    assert measure_spectral_centroid_hz(1.2) > 1.08 * measure_spectral_centroid_hz(1)
