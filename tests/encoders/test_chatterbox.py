"""The catalog entry `chatterbox`, with random weights in the layout of ve.safetensors."""

import librosa
import numpy as np
import pytest
import safetensors.torch
import torch

from streamguard.audio.preprocessing import trim_ends
from streamguard.encoders.config import load_catalog
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.loading import load_encoder
from streamguard.runtime import model_store


@pytest.fixture(scope="module")
def random_layers():
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3), "proj": torch.nn.Linear(256, 256)})
    for name, parameter in layers.requires_grad_(False).named_parameters():
        if "bias" in name:
            parameter.zero_()  # With random biases, the embedding barely depends on the input.
    return layers


@pytest.fixture(scope="module")
def chatterbox_encoder(random_layers, tmp_path_factory):
    config = load_catalog()["chatterbox"]
    source = config.source.model_copy(update={"sha256": None})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("STREAMGUARD_MODELS", str(tmp_path_factory.mktemp("models")))
        monkeypatch.setitem(load_catalog(), "chatterbox", config.model_copy(update={"source": source}))
        weights_path = model_store.get_weights_path("chatterbox", source)
        weights_path.parent.mkdir()
        safetensors.torch.save_file(random_layers.state_dict() | {"similarity_bias": torch.ones(1)}, weights_path)
        return load_encoder("chatterbox")


def embed_with_librosa(layers, waveform):
    """Average 160-frame partials, 77 frames apart. All but the first must hold at least 128 frames of audio."""
    mels = librosa.feature.melspectrogram(
        y=waveform, sr=16_000, n_fft=400, hop_length=160, n_mels=40, pad_mode="reflect"
    )
    starts = [0, *range(77, mels.shape[1] - 127, 77)]
    partials = np.stack([librosa.util.fix_length(mels[:, start:], size=160).T for start in starts], axis=1)
    embeddings = layers["proj"](layers["lstm"](torch.from_numpy(partials))[0][-1]).relu()
    return l2_normalize(l2_normalize(embeddings.numpy()).mean(axis=0))


@pytest.mark.parametrize("sample_count", [8000, 25_600, 32_639, 32_640, 70_001])  # 32,640 gives a second partial.
def test_export_matches_reference_procedure(chatterbox_encoder, random_layers, speech, sample_count):
    waveform = speech[8000:][:sample_count]
    actual = l2_normalize(chatterbox_encoder.run_model(waveform[None]))[0]
    np.testing.assert_allclose(actual, embed_with_librosa(random_layers, waveform), atol=1e-3)


def test_silent_ends_are_trimmed_also_by_exported_file(
    chatterbox_encoder, random_layers, speech, empty_models_directory
):
    waveform = np.pad(speech[:50_000], 20_000)
    trimmed = librosa.effects.trim(waveform, top_db=20)[0]
    np.testing.assert_array_equal(trim_ends(waveform, 20), trimmed)
    for encoder in (chatterbox_encoder, load_encoder(chatterbox_encoder.onnx_path)):
        np.testing.assert_allclose(encoder.embed(waveform), embed_with_librosa(random_layers, trimmed), atol=1e-3)


def test_module_matches_export_on_one_partial_and_has_gradient(chatterbox_encoder, speech):
    waveforms = torch.tensor(speech[None, 8000:33_600], requires_grad=True)
    embedding = chatterbox_encoder.module(waveforms)[0]
    expected = l2_normalize(chatterbox_encoder.run_model(speech[None, 8000:33_600]))[0]
    np.testing.assert_allclose(embedding.detach(), expected, atol=1e-3)
    embedding.sum().backward()
    assert waveforms.grad.any()
