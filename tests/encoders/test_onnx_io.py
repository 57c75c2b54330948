"""User-supplied ONNX encoders: front-end inference, export and execution in torch."""

import pytest
import torch

from streamguard.encoders.config import load_catalog
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.loading import load_encoder
from streamguard.errors import EncoderError, PresetError
from tests.support.architectures import ARCHITECTURES, export_random_graph
from tests.support.encoder_assertions import assert_torch_and_onnx_agree
from tests.support.kaldi_reference import compute_kaldi_fbank
from tests.support.onnx_encoders import MeanSquarePooling, save_onnx_encoder
from tests.support.reference_models import load_reference_campplus


def test_campplus_matches_reference_implementation(campplus_path, speech):
    encoder, reference_model = load_encoder(campplus_path), load_reference_campplus()
    assert_torch_and_onnx_agree(encoder, speech)
    for sample_count in (48_240, 70_001):
        features = torch.from_numpy(compute_kaldi_fbank(speech[:sample_count])).float()
        expected = reference_model((features - features.mean(0))[None])[0].detach().numpy()
        assert encoder.embed(speech[:sample_count]) @ l2_normalize(expected) > 0.999


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_catalog_architecture_loads_without_sidecar(name, tmp_path, speech, empty_models_directory):
    path = tmp_path / "custom.onnx"
    path.write_bytes(export_random_graph(name))
    encoder = load_encoder(path)
    assert encoder.config.front_end == load_catalog()[name].front_end
    assert_torch_and_onnx_agree(encoder, speech)


def test_exported_encoder_loads_as_user_file(run_cli, ge2e_encoder, tmp_path, speech):
    assert run_cli("models", "export", "ge2e", "-o", tmp_path / "exported.onnx")[0] == 0
    reloaded_encoder = load_encoder(tmp_path / "exported.onnx")
    assert reloaded_encoder.embed(speech) @ ge2e_encoder.embed(speech) > 0.9999
    assert reloaded_encoder.calibration == ge2e_encoder.calibration
    assert_torch_and_onnx_agree(reloaded_encoder, speech)


@pytest.mark.parametrize("opset", [11, 20])
def test_bins_first_and_fixed_batch_size_are_inferred(tmp_path, speech, empty_models_directory, opset):
    path = save_onnx_encoder(tmp_path / "custom.onnx", MeanSquarePooling(2), (1, 80, 50), {2: "time"}, opset)
    encoder = load_encoder(path)
    assert encoder.config.front_end.bins_first
    assert_torch_and_onnx_agree(encoder, speech)


def test_sidecar_yaml_sets_front_end(tmp_path, speech, empty_models_directory):
    path = save_onnx_encoder(tmp_path / "custom.onnx", MeanSquarePooling(1), (1, 50, 64), {0: "batch", 1: "time"})
    with pytest.raises(EncoderError, match=r"set front_end in custom\.yaml"):
        load_encoder(path)
    path.with_suffix(".yaml").write_text("front_end: {kind: fbank, bins: 64, widow: hamming}")
    with pytest.raises(PresetError, match=r"front_end\.widow: unknown key"):
        load_encoder(path)
    path.with_suffix(".yaml").write_text("front_end: {kind: fbank, bins: 64}")
    assert load_encoder(path).embed(speech).shape == (64,)


def test_error_names_unsupported_operator(run_cli, speech_wav_path, tmp_path, empty_models_directory):
    module = MeanSquarePooling(1, torch.atan)
    path = save_onnx_encoder(tmp_path / "atan.onnx", module, (1, 50, 80), {0: "batch", 1: "time"})
    exit_code, _, stderr = run_cli("protect", speech_wav_path, "--encoder", path)
    assert exit_code == 1
    assert "Front end of atan.onnx: 80 Kaldi filter banks" in stderr
    assert "atan.onnx: no gradient through the ONNX operator Atan" in stderr
    assert not speech_wav_path.with_suffix(".protected.wav").exists()


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_invalid_onnx_file_is_rejected(tmp_path, content):
    (tmp_path / "invalid.onnx").write_bytes(content)
    with pytest.raises(EncoderError, match=r"invalid\.onnx"):
        load_encoder(tmp_path / "invalid.onnx")
