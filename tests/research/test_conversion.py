import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import streamguard
from streamguard.audio.arrays import resample
from streamguard.encoders.conv_bank.checkpoints import read_converter_checkpoint
from streamguard.encoders.conv_bank.config import CONVERTER_PATHS, PUBLISHED_ADAIN_VC, PUBLISHED_VQMIVC
from streamguard.encoders.loading import load_encoder
from streamguard.errors import EncoderError, UsageError
from streamguard.research.conversion.factory import load_cloner
from streamguard.research.conversion.network import ConverterNetwork
from streamguard.scoring.quality import compute_stoi
from tests.support.encoder_assertions import assert_torch_and_onnx_agree

CPU = torch.device("cpu")
CLONER_NAMES = [*CONVERTER_PATHS, "knn"]

# State dict key prefixes: ours -> those of the published checkpoints. "/" separates VQMIVC's nested dicts.
BACKBONE_KEYS = {
    "backbone.conv_bank": "conv_bank",
    "backbone.input_conv": "in_conv_layer",
    "backbone.first_convs": "first_conv_layers",
    "backbone.second_convs": "second_conv_layers",
}
SPEAKER_ENCODER_KEYS = {
    **BACKBONE_KEYS,
    "first_linears": "first_dense_layers",
    "second_linears": "second_dense_layers",
    "output_layer": "output_layer",
}
ADAIN_VC_KEYS = {
    **{f"speaker_encoder.{key}": f"speaker_encoder.{published}" for key, published in SPEAKER_ENCODER_KEYS.items()},
    **{f"content_encoder.{key}": f"content_encoder.{published}" for key, published in BACKBONE_KEYS.items()},
    "content_encoder.mean": "content_encoder.mean_layer",
    "content_encoder.log_variance": "content_encoder.std_layer",
    "decoder.input_conv": "decoder.in_conv_layer",
    "decoder.first_convs": "decoder.first_conv_layers",
    "decoder.second_convs": "decoder.second_conv_layers",
    "decoder.adain_projections": "decoder.conv_affine_layers",
    "decoder.output_layer": "decoder.out_conv_layer",
}
VQMIVC_KEYS = {
    **{f"speaker_encoder.{key}": f"encoder_spk/{published}" for key, published in SPEAKER_ENCODER_KEYS.items()},
    "content_encoder.downsample": "encoder/conv",
    "content_encoder.layers": "encoder/encoder",
    "content_encoder.codebook": "encoder/codebook.embedding",
    "decoder.first_lstm": "decoder/decoder.lstm1",
    "decoder.second_lstm": "decoder/decoder.lstm2",
    "decoder.output_layer": "decoder/decoder.linear_projection.linear_layer",
    **{
        f"decoder.{blocks}.{index}.{layer}": f"decoder/{published_blocks}.convolutions.{index}.{published_layer}"
        for blocks, published_blocks in {"conv_blocks": "decoder", "postnet": "postnet"}.items()
        for layer, published_layer in {"convolution": "0.conv", "norm": "1"}.items()
        for index in range(5)
    },
}


def write_published_checkpoint(directory, config):
    """Save random weights in the authors' file format, and return them as a state dict with our keys."""
    network = ConverterNetwork(config)
    state_dict = {key: value for key, value in network.state_dict().items() if not key.startswith("mel.")}
    prefixes = VQMIVC_KEYS if config.quantizer else ADAIN_VC_KEYS

    def translate_key(key):
        prefix = next(prefix for prefix in prefixes if key.startswith(prefix))
        return key.replace(prefix, prefixes[prefix], 1)

    mel_statistics = np.full((2, config.mel.bins), [[0.4], [0.2]], np.float32)
    if config.quantizer:
        checkpoint = {"scheduler": {"milestones": Counter([300, 400])}, "amp": None}
        for key, value in state_dict.items():
            section, published_key = translate_key(key).split("/")
            checkpoint.setdefault(section, {})[published_key] = value
        np.save(directory / "stats.npy", mel_statistics)
    else:
        checkpoint = {translate_key(key): value for key, value in state_dict.items()}
        (directory / "attr.pkl").write_bytes(pickle.dumps({"mean": mel_statistics[0], "std": mel_statistics[1]}, 3))
    torch.save(checkpoint, directory / "model.ckpt", _use_new_zipfile_serialization=False)
    return state_dict


@pytest.mark.parametrize("name", CLONER_NAMES)
def test_clone_has_reference_speaker_and_source_content(name, real_speaker_clips, ge2e_encoder):
    cloner = load_cloner(name, CPU)
    for reference_clips, source_clips in (real_speaker_clips, real_speaker_clips[::-1]):
        source = source_clips[0][:64_000]
        clone = cloner.convert(reference_clips[0][:96_000], source)
        embedding = ge2e_encoder.embed(clone)
        reference_cosine = embedding @ ge2e_encoder.embed(reference_clips[1])
        source_cosine = embedding @ ge2e_encoder.embed(source_clips[1])
        assert reference_cosine > source_cosine + 0.1
        assert clone.shape == source.shape
        assert compute_stoi(source, clone) > 0.35


@pytest.mark.parametrize("name", CLONER_NAMES)
def test_cloner_accepts_short_and_silent_clips(name, speech):
    clone = load_cloner(name, CPU).convert(np.zeros(300, np.float32), speech[9000:9500])
    assert clone.shape == (500,)
    assert np.isfinite(clone).all()


def test_targeting_converter_lowers_clone_similarity(real_speaker_clips, ge2e_encoder):
    reference_clips, source_clips = real_speaker_clips
    cloner = load_cloner("vqmivc", CPU)
    reference, source = reference_clips[0][:64_000], source_clips[0][:64_000]
    enrollment_embedding = ge2e_encoder.embed(reference_clips[1])
    protected = streamguard.protect(reference, 16_000, encoders=["vqmivc"])
    clean_cosine = ge2e_encoder.embed(cloner.convert(reference, source)) @ enrollment_embedding
    protected_cosine = ge2e_encoder.embed(cloner.convert(protected, source)) @ enrollment_embedding
    assert protected_cosine < clean_cosine - 0.1


@pytest.mark.usefixtures("empty_models_directory")
@pytest.mark.parametrize("config", [PUBLISHED_ADAIN_VC, PUBLISHED_VQMIVC], ids=lambda config: config.family)
def test_published_checkpoint_loads_as_cloner_and_encoder(config, tmp_path, speech):
    expected_weights = write_published_checkpoint(tmp_path, config)
    loaded_config, loaded_weights = read_converter_checkpoint(tmp_path)
    assert loaded_config == config
    assert all(loaded_weights[key].equal(value) for key, value in expected_weights.items())
    assert loaded_weights["mel.mean"][0] == pytest.approx(0.4 if config.quantizer else -2)
    assert load_cloner(str(tmp_path), CPU).convert(speech[:20_000], speech[:17_001]).shape == (17_001,)
    assert_torch_and_onnx_agree(load_encoder(tmp_path), speech)


def test_24_khz_mels_match_librosa_on_resampled_speech(speech):
    import librosa

    clip = speech[:16_000]
    emphasized = librosa.effects.preemphasis(resample(clip, 16_000, 24_000), coef=0.97, zi=0)
    options = {"sr": 24_000, "n_fft": 2048, "hop_length": 300, "win_length": 1200, "n_mels": 512, "power": 1}
    expected = np.log10(librosa.feature.melspectrogram(y=emphasized, pad_mode="reflect", **options).T.clip(1e-4))
    actual = ConverterNetwork(PUBLISHED_ADAIN_VC).mel(torch.from_numpy(clip)[None])[0].numpy()
    assert np.abs(actual[:80] - expected[:80])[:, :420].mean() < 0.005


@pytest.mark.parametrize("file_name", ["model.ckpt", "attr.pkl"])
def test_pickled_code_in_checkpoint_is_not_executed(tmp_path, file_name):
    marker_path = tmp_path / "executed"

    class ExecutablePayload:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save({}, tmp_path / "model.ckpt")
    (tmp_path / "attr.pkl").touch()
    (tmp_path / file_name).write_bytes(pickle.dumps({"mean": ExecutablePayload(), "std": ExecutablePayload()}, 2))
    with pytest.raises(EncoderError, match="tensor-only"):
        load_cloner(str(tmp_path), CPU)
    assert not marker_path.exists()


def test_directory_without_checkpoint_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match="one checkpoint"):
        load_encoder(tmp_path)
