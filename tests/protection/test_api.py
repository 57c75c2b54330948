import sys

import numpy as np
import onnxruntime
import pytest
import safetensors
import torch

import streamguard
from streamguard.audio.arrays import resample
from streamguard.config.preset import load_preset
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.loading import load_encoder
from streamguard.errors import AudioError, UsageError
from streamguard.research.evaluation import channels
from streamguard.scoring import quality
from tests.support.signals import make_noise


def make_short_preset(steps, name="balanced"):
    preset = load_preset(name)
    optimizer = preset.optimizer.model_copy(update={"steps": steps, "max_extra_rounds": 0})
    return preset.model_copy(update={"optimizer": optimizer})


def compute_centroid(encoder, clips):
    return l2_normalize(np.mean([encoder.embed(clip) for clip in clips], axis=0))


def test_real_speech_is_protected_as_clips_excerpts_and_concatenation(ge2e_encoder, campplus_path, real_speaker_clips):
    encoders, clips = [ge2e_encoder, load_encoder(campplus_path)], real_speaker_clips[0]
    trials = [clip[:64_000] for clip in clips[5:] if len(clip) >= 48_000]
    protected = [streamguard.protect(trial, 16_000, encoders=encoders) for trial in trials]
    for encoder in encoders:
        centroid, threshold = compute_centroid(encoder, clips[:5]), encoder.calibration.threshold
        assert min(encoder.embed(trial) @ centroid for trial in trials) > threshold
        variants = [*protected, *map(channels.apply_opus, protected), protected[0][7001:55_001]]
        assert max(encoder.embed(clip) @ centroid for clip in variants) < threshold
        # Non-target speakers also score higher on concatenated clips; 0.8 is GE2E's threshold for those.
        assert encoder.embed(np.concatenate(protected)) @ centroid < (0.8 if encoder is ge2e_encoder else threshold)
    assert np.mean(list(map(quality.compute_pesq, trials, protected))) > 4.1
    assert np.mean(list(map(quality.compute_stoi, trials, protected))) > 0.93


def test_both_stereo_channels_and_downmix_are_protected(ge2e_encoder, real_speaker_clips):
    stereo = np.stack([clips[5][:48_000] for clips in real_speaker_clips], axis=1)
    protected = streamguard.protect(stereo, 16_000, encoders=[ge2e_encoder])
    for channel, clips in zip(protected.T, real_speaker_clips, strict=True):
        assert (
            ge2e_encoder.embed(channel.copy()) @ compute_centroid(ge2e_encoder, clips[:5])
            < ge2e_encoder.calibration.threshold
        )
    assert (
        ge2e_encoder.embed(protected.mean(axis=1)) @ ge2e_encoder.embed(stereo.mean(axis=1))
        < ge2e_encoder.calibration.threshold
    )


def test_long_recording_is_protected_at_ends_chunk_boundary_and_low_level(ge2e_encoder, real_speaker_clips):
    loud, quiet = (np.concatenate(clips[5:])[:256_000] for clips in real_speaker_clips)
    audio = np.concatenate([loud[:100_000], quiet[:100_000] / 30, loud[100_000:], quiet[100_000:]])
    protected, report = streamguard.protect_and_report(audio, 16_000, encoders=[ge2e_encoder])
    assert report.fully_protected
    for start in (0, 120_000, 232_000, 464_000):
        segment = slice(start, start + 48_000)
        assert (
            ge2e_encoder.embed(protected[segment]) @ ge2e_encoder.embed(audio[segment])
            < ge2e_encoder.calibration.threshold
        )


@pytest.mark.parametrize(("sample_rate", "channel_count"), [(8000, 1), (44_100, 2), (96_000, 1)])
def test_length_loudness_and_high_band_are_preserved_at_any_sample_rate(
    ge2e_encoder, speech, sample_rate, channel_count
):
    audio = np.tile(resample(speech[:48_001], 16_000, sample_rate)[:, None], channel_count)
    audio += make_noise(len(audio)) / 200
    protected = streamguard.protect(audio, sample_rate, encoders=[ge2e_encoder])
    assert (protected.shape, protected.dtype) == (audio.shape, np.float32)
    original, output = (resample(signal.mean(axis=1), sample_rate, 16_000) for signal in (audio, protected))
    assert ge2e_encoder.embed(original) @ ge2e_encoder.embed(output) < ge2e_encoder.calibration.threshold
    assert abs(quality.compute_loudness_lufs(output) - quality.compute_loudness_lufs(original)) < 0.5
    is_high_band = np.fft.rfftfreq(len(audio), 1 / sample_rate) > 12_000
    perturbation_spectrum, input_spectrum = (
        np.abs(np.fft.rfft(signal[:, 0]))[is_high_band] for signal in (protected - audio, audio)
    )
    assert np.linalg.norm(perturbation_spectrum) <= 0.1 * np.linalg.norm(input_spectrum)


def test_full_scale_input_does_not_clip_and_silence_stays_silent(ge2e_encoder, speech):
    loud = np.clip(speech[:32_000] * 6, -1, 1)
    protected, _ = streamguard.protect_and_report(
        np.pad(loud, 16_000), 16_000, encoders=[ge2e_encoder], preset=make_short_preset(4)
    )
    assert np.abs(protected).max() < 1
    assert not protected[:15_000].any() and not protected[-15_000:].any()


@pytest.mark.parametrize("audio", [np.zeros(0), np.zeros(1), np.zeros((30_000, 2)), np.sin(np.arange(40_000) / 5) / 4])
def test_audio_without_speech_is_returned_unchanged(ge2e_encoder, audio):
    protected, report = streamguard.protect_and_report(audio, 16_000, encoders=[ge2e_encoder])
    np.testing.assert_array_equal(protected, np.float32(audio))
    assert report.verdict() == ["No speech was found, so nothing was scored."]
    assert (report.status, report.fully_protected) == ("no_voice", False)


def test_seed_determines_output(ge2e_encoder, speech):
    first, repeated, other_seed = (
        streamguard.protect_and_report(
            speech[:24_000], 16_000, encoders=[ge2e_encoder], preset=make_short_preset(3), seed=seed
        )[0]
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert np.abs(first - other_seed).max() > 1e-3


def test_recognized_output_raises_instead_of_returning(ge2e_encoder, speech):
    with pytest.raises(streamguard.StillRecognisedError, match="ge2e recognises the speaker at 0:00") as raised:
        streamguard.protect(speech[:48_000], 16_000, encoders=[ge2e_encoder], preset=make_short_preset(1))
    assert raised.value.audio.shape == (48_000,)


def record_model_loads(monkeypatch):
    """Return a list that receives the name of every later call that loads a model."""
    calls = []

    def wrap_loader(name, loader):
        def record_call(*args, **kwargs):
            calls.append(name)
            return loader(*args, **kwargs)

        return record_call

    create_session = onnxruntime.InferenceSession.__init__
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", wrap_loader("InferenceSession", create_session))
    monkeypatch.setattr(torch, "load", wrap_loader("torch.load", torch.load))
    # Modules import `safe_open` by name, and safetensors' own `load_file` functions call it.
    safe_open = safetensors.safe_open
    for name, module in list(sys.modules.items()):
        if name.startswith(("streamguard", "safetensors")) and vars(module).get("safe_open") is safe_open:
            monkeypatch.setattr(module, "safe_open", wrap_loader("safe_open", safe_open))
    return calls


@pytest.mark.model_download
@pytest.mark.parametrize("method", ["optimizer", "guard"])
def test_second_call_loads_no_model(speech, campplus_path, profile_path, monkeypatch, method):
    options = {"profile": profile_path}
    if method == "optimizer":  # `max` also uses the ASR model and the surrogates.
        options = {"preset": make_short_preset(1, "max"), "encoders": ["ge2e", campplus_path]}

    def protect_clip():
        with pytest.raises(streamguard.StillRecognisedError) as raised:  # One second is too short to be verified.
            streamguard.protect(speech[16_000:32_000], 16_000, **options)
        assert raised.value.report.speakers and not raised.value.report.unavailable_encoders

    protect_clip()
    model_loads = record_model_loads(monkeypatch)
    protect_clip()
    assert model_loads == []


def test_torch_module_is_accepted_as_encoder(ge2e_encoder, speech):
    _, report = streamguard.protect_and_report(speech[:40_000], 16_000, encoders=[ge2e_encoder.module])
    (scores,) = report.scores
    assert (scores.encoder, scores.calibration_source) == ("GE2EWindows", "synthetic voices")
    assert scores.output_mean < scores.clean_mean - 0.2


@pytest.mark.parametrize(
    ("audio", "sample_rate", "expected_message"),
    [
        (np.zeros((2, 999)), 16_000, "transpose"),
        (np.zeros(999, np.int64), 16_000, "int64"),
        (np.full(999, np.nan), 16_000, "NaN"),
        (np.full(999, 32_000.0), 16_000, "full scale is 1"),
        (np.zeros(999), 100, "100 Hz"),
    ],
)
def test_invalid_audio_raises_error_naming_the_cause(audio, sample_rate, expected_message):
    with pytest.raises(AudioError, match=expected_message):
        streamguard.protect(audio, sample_rate)


def test_invalid_option_raises_error_naming_the_value():
    for options, expected_message in [
        ({"encoders": ["g2e"]}, "unknown encoder 'g2e'"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ]:
        with pytest.raises(UsageError, match=expected_message):
            streamguard.protect(np.zeros(9), 16_000, **options)
