import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import streamguard
from streamguard.adversarial.losses import asr_features
from streamguard.adversarial.losses.asr_features import AsrFeatureLoss, WhisperFeatureExtractor, load_whisper_features
from streamguard.config.preset import load_preset
from streamguard.encoders.features.spectra import frame_signal
from streamguard.errors import EncoderUnavailableError
from streamguard.runtime import model_store
from streamguard.runtime.asr_weights import ASR_MODEL_NAME, ASR_MODEL_SOURCE
from tests.support.signals import make_noise

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def whisper_path():
    return model_store.fetch_weights(ASR_MODEL_NAME, ASR_MODEL_SOURCE)


def make_asr_loss(whisper_path, clips):
    return AsrFeatureLoss(load_whisper_features(whisper_path, CPU), clips)


@pytest.mark.model_download
def test_features_match_transformers_whisper(whisper_path, speech, monkeypatch):
    monkeypatch.setattr(asr_features, "get_autocast_dtype", lambda _: torch.float32)
    clip = np.pad(speech, (400, 480_000 - len(speech) - 400))
    reference_encoder = WhisperEncoder(transformers.WhisperConfig(encoder_layers=2)).eval()
    state = {key.removeprefix("model.encoder."): tensor for key, tensor in load_file(whisper_path).items()}
    reference_encoder.load_state_dict(state, strict=False)
    reference_encoder.layer_norm.reset_parameters()
    for parameter in reference_encoder.layers[1].fc2.parameters():
        torch.nn.init.zeros_(parameter)
    log_mels = transformers.WhisperFeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt").input_features
    expected = reference_encoder(log_mels).last_hidden_state

    extractor = WhisperFeatureExtractor(whisper_path, CPU)
    mel_power = extractor.mel(torch.from_numpy(clip)[None])[:, :-1]
    actual = extractor(mel_power.clamp(min=1e-8 * mel_power.max()))
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)


@pytest.mark.model_download
def test_extractor_is_cached_by_device_and_usable_after_inference_mode(whisper_path):
    asr_features._load_cached_extractor.cache_clear()
    with torch.inference_mode():
        extractor = load_whisper_features(whisper_path, CPU)
    assert load_whisper_features(whisper_path, CPU) is extractor
    assert load_whisper_features(whisper_path, torch.device("meta")) is not extractor
    mel_power = torch.ones(1, 4, 80, requires_grad=True)
    extractor(mel_power).sum().backward()
    assert mel_power.grad is not None


def test_asr_loss_weight_reduces_feature_distance(whisper_path, speech, ge2e_encoder):
    clip, balanced = speech[:64_000], load_preset()
    asr_loss = make_asr_loss(whisper_path, torch.from_numpy(clip)[None])

    def measure_distance(preset):
        protected = streamguard.protect(clip, 16_000, preset=preset, encoders=[ge2e_encoder])
        return asr_loss(torch.from_numpy(protected)[None])

    config_without_loss = balanced.optimizer.model_copy(update={"asr_loss_weight": 0})
    preset_without_loss = balanced.model_copy(update={"optimizer": config_without_loss})
    assert measure_distance(balanced) < 0.8 * measure_distance(preset_without_loss)


@pytest.mark.model_download
def test_protect_warns_and_succeeds_when_whisper_is_unavailable(run_cli, speech_wav_path, monkeypatch):
    fetch_weights = model_store.fetch_weights

    def fetch_all_but_whisper(name, source):
        if name == ASR_MODEL_NAME:
            raise EncoderUnavailableError("no network")
        return fetch_weights(name, source)

    monkeypatch.setattr(model_store, "fetch_weights", fetch_all_but_whisper)
    exit_code, _, stderr = run_cli("protect", speech_wav_path, "--encoder", "ge2e")
    assert exit_code == 0
    assert "less intelligible" in stderr


@pytest.mark.parametrize(
    ("sample_count", "frame_length", "hop_length"), [(400, 400, 160), (1234, 400, 160), (999, 512, 256)]
)
def test_frame_signal_matches_unfold(sample_count, frame_length, hop_length):
    signal = torch.arange(2.0 * sample_count).view(2, -1)
    assert torch.equal(frame_signal(signal, frame_length, hop_length), signal.unfold(1, frame_length, hop_length))


@pytest.mark.model_download
@pytest.mark.parametrize("sample_count", [320, 32_000, 40_961])
def test_loss_accepts_noncontiguous_clips_of_any_length(whisper_path, sample_count):
    clips = torch.from_numpy(make_noise(sample_count, 3)).T
    assert make_asr_loss(whisper_path, clips)(clips).max() < 0.002
