"""Reuse of loaded models, and the changes that must invalidate it."""

import runpy
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from streamguard.encoders import loading, torch_modules
from streamguard.encoders.config import Calibration
from streamguard.encoders.conv_bank import converter_encoder
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.loading import load_encoder
from streamguard.encoders.onnx_io import export
from streamguard.runtime import model_store
from tests.support.onnx_encoders import MeanSquarePooling, save_onnx_encoder


def save_linear_encoder(path, seed, *, external_data=False):
    torch.manual_seed(seed)
    save_onnx_encoder(path, MeanSquarePooling(1, torch.nn.Linear(80, 80, bias=False)), (1, 50, 80), {1: "time"})
    if external_data:
        data_path = path.with_suffix(".data")
        data_path.unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=data_path.name)
    return path


def embed_with_module(encoder, speech):
    return l2_normalize(encoder.module(torch.from_numpy(speech[None, :16_000]))[0].numpy())


@pytest.fixture
def custom_encoder_path(tmp_path, empty_models_directory):
    return save_linear_encoder(tmp_path / "custom.onnx", seed=0)


@pytest.fixture(params=[pytest.param("ge2e", marks=pytest.mark.model_download), "vqmivc", "custom"])
def encoder_source(request):
    """One encoder of each architecture."""
    return request.getfixturevalue("custom_encoder_path") if request.param == "custom" else request.param


def test_second_load_reads_no_model(encoder_source, speech, monkeypatch):
    expected = embed_with_module(load_encoder(encoder_source), speech)
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(onnx, "load", None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    monkeypatch.setattr(converter_encoder, "read_converter_checkpoint", None)
    np.testing.assert_array_equal(embed_with_module(load_encoder(encoder_source), speech), expected)


def test_moving_module_does_not_affect_other_encoders(encoder_source, speech):
    earlier_encoder = load_encoder(encoder_source)
    expected = embed_with_module(earlier_encoder, speech)
    load_encoder(encoder_source).module.to(torch.float64).to("meta")
    for encoder in (earlier_encoder, load_encoder(encoder_source)):
        np.testing.assert_array_equal(embed_with_module(encoder, speech), expected)


def test_module_first_loaded_in_inference_mode_has_gradient(custom_encoder_path, speech):
    with torch.inference_mode():
        embed_with_module(load_encoder(custom_encoder_path), speech)
    waveforms = torch.tensor(speech[None, :16_000], requires_grad=True)
    load_encoder(custom_encoder_path).module(waveforms).sum().backward()
    assert waveforms.grad.any()


@pytest.mark.parametrize("external_data", [False, True])
def test_changed_weights_are_reloaded(tmp_path, speech, empty_models_directory, external_data):
    onnx_embeddings, torch_embeddings = [], []
    for seed in (0, 1):
        encoder = load_encoder(save_linear_encoder(tmp_path / "custom.onnx", seed, external_data=external_data))
        onnx_embeddings.append(encoder.embed(speech))
        torch_embeddings.append(embed_with_module(encoder, speech))
    assert onnx_embeddings[0] @ onnx_embeddings[1] < 0.99
    assert torch_embeddings[0] @ torch_embeddings[1] < 0.99


def test_changed_sidecar_is_reloaded(custom_encoder_path, speech):
    default_embedding = embed_with_module(load_encoder(custom_encoder_path), speech)
    custom_encoder_path.with_suffix(".yaml").write_text("front_end: {kind: fbank, subtract_mean: false}")
    assert embed_with_module(load_encoder(custom_encoder_path), speech) @ default_embedding < 0.99


def test_changed_calibration_is_reloaded(custom_encoder_path):
    calibration_path = load_encoder(custom_encoder_path).onnx_path.with_suffix(".json")
    for threshold in (0.5, 0.6):
        expected = Calibration(nontarget_mean=0.1, threshold=threshold, source="test")
        calibration_path.write_text(expected.model_dump_json())
        assert load_encoder(custom_encoder_path).calibration == expected


def test_removed_export_is_recreated(custom_encoder_path):
    onnx_path = load_encoder(custom_encoder_path).onnx_path
    model_store.remove_model(model_store.USER_EXPORTS_DIRECTORY_NAME)
    assert not onnx_path.exists()
    assert load_encoder(custom_encoder_path).onnx_path.exists()


def test_changed_models_directory_is_used(custom_encoder_path, tmp_path, monkeypatch):
    load_encoder(custom_encoder_path)
    monkeypatch.setenv("STREAMGUARD_MODELS", str(tmp_path / "other"))
    assert load_encoder(custom_encoder_path).onnx_path.is_relative_to(tmp_path / "other")


@pytest.mark.parametrize("module", [loading, torch_modules, export], ids=lambda module: module.__name__)
def test_converter_checkpoint_reader_is_not_imported_at_module_level(module, monkeypatch):
    for name in ("checkpoints", "converter_encoder"):
        monkeypatch.setitem(sys.modules, f"streamguard.encoders.conv_bank.{name}", None)  # Makes its import fail.
    runpy.run_path(module.__file__)


@pytest.mark.parametrize("layer_class", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_of_user_module_are_in_training_mode_without_dropout(layer_class):
    class RecurrentEncoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent, self.dropout = layer_class(8, 8, 2, batch_first=True, dropout=0.5), torch.nn.Dropout()

        def forward(self, waveforms):
            return self.dropout(self.recurrent(waveforms.unflatten(1, (-1, 8)))[0][:, -1])

    user_module, waveforms = RecurrentEncoder().eval(), torch.randn(2, 80)
    module = load_encoder(user_module).module
    assert module.recurrent.training  # cuDNN's backward pass requires it.
    torch.testing.assert_close(module(waveforms), user_module(waveforms))
    assert (user_module.recurrent.training, user_module.recurrent.dropout) == (False, 0.5)
