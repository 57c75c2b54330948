"""Smoke runs of bench/recipes/. Each recipe must write a file that the product loads."""

import runpy
import shutil

import numpy as np
import pytest
import soundfile
import torch

from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.surrogates.ensemble import SURROGATE_DIRECTORY, SURROGATE_NAMES
from streamguard.adversarial.surrogates.network import MEL_BIN_COUNT, SurrogateEncoder
from streamguard.anonymize.f0_controller import F0Controller
from streamguard.anonymize.prior import PriorEncoder
from streamguard.config.profile import Profile
from streamguard.config.system import load_system
from streamguard.encoders.conv_bank.checkpoints import read_converter_checkpoint
from streamguard.encoders.conv_bank.config import CONVERTER_PATHS
from streamguard.encoders.loading import load_encoder
from streamguard.engine.guard import Guard
from streamguard.engine.processor import render
from streamguard.research.conversion.converter import Converter
from streamguard.runtime.hub_models import WAV2VEC2
from tests.support.synthetic_corpus import read_voice, write_wav

pytestmark = pytest.mark.model_download
requires_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


@requires_espeak
def test_anonymizer_recipe_writes_loadable_weights(run_script, training_corpus, tmp_path):
    system_path = tmp_path / "small.yaml"
    system_path.write_text(
        f"""
        description: A small system with units
        bottleneck:
          model: {{repository: {WAV2VEC2.repository}, revision: {WAV2VEC2.revision}}}
          layers: [8]
          units: 4
          width: 16
          blocks: 1
        weights: small.safetensors
        """
    )
    system = load_system(system_path)
    options = ("--steps", 1, "--clips", 1, "--syntheses", 1, "--f0-controller", "f0.npz")
    for variant in ((), ("--extended",)):
        system.weights_path.unlink(missing_ok=True)
        assert "step 1 of 1" in run_script("bench.recipes.anonymizers.train", system_path, *options, *variant)
        encoder = PriorEncoder.from_weights(system.bottleneck, system.weights_path)
        assert encoder.codebook.any()
        assert encoder(encoder.codebook[None]).isfinite().all()
    fitted, shipped = F0Controller.from_weights(tmp_path / "f0.npz"), F0Controller.from_weights()
    assert fitted.predictor_weights.shape == shipped.predictor_weights.shape
    assert fitted.correction_weights.shape == shipped.correction_weights.shape


def test_guard_recipes_write_working_guards(run_script, training_corpus, tmp_path, speech):
    training_corpus.add_speaker("train", "ljspeech", read_voice("ljspeech"), [4])
    assert run_script("bench.recipes.guards.warm_start", "--steps", 1, "--output", tmp_path) == "step 1 of 1\n"
    GuardNetwork.from_weights(tmp_path / "warm-start-guard.npz")
    assert "step 1 of 1" in run_script("bench.recipes.guards.base", "--steps", 1, "--output", tmp_path)
    guard = Guard(Profile((), (tmp_path / "base-guard.onnx").read_bytes()))
    assert render(guard, speech[:8000, None], 16_000).any()


def test_cohort_recipe_embeds_each_speaker(run_script, training_corpus, tmp_path):
    training_corpus.add_speaker("train", "ljspeech", read_voice("ljspeech"), [4])
    output = run_script("bench.recipes.cohort_embeddings", "--encoders", "adain-vc", "--output", "cohort.npz")
    assert output.startswith("adain-vc threshold")
    with np.load(tmp_path / "cohort.npz") as embeddings:
        assert embeddings[load_encoder("adain-vc").weights_digest].shape == (3, 96)


def test_converter_recipe_writes_shipped_architectures_and_resumes(run_script, corpus, tmp_path, speech):
    for index in range(100):  # The change of basis needs more speakers than the embedding has dimensions.
        corpus.add_speaker("train", f"speaker{index}", read_voice("cori")[2000 * index :], [0.6])
    sizes = ("--steps", 1, "--fine-tuning-steps", 1, "--batch-size", 4, "--clips", 2)
    for name in ("adain-vc", "vqmivc", "ge2e-vc"):
        path = tmp_path / f"{name}.safetensors"
        assert "consistency" in run_script("bench.recipes.converters.train", name, *sizes, "--output", path)
        assert read_converter_checkpoint(path)[0] == read_converter_checkpoint(CONVERTER_PATHS[name])[0]
        assert Converter(path, torch.device("cpu")).embed_speaker(speech[:16_000]).isfinite().all()

    assert run_script("bench.recipes.converters.train", "ge2e-vc", *sizes, "--output", "resumed.safetensors") == ""
    assert (tmp_path / "resumed.safetensors").read_bytes() == (tmp_path / "ge2e-vc.safetensors").read_bytes()


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_surrogate_dataset_has_one_file_per_speaker(run_script, corpus, tmp_path):
    clip = read_voice("cori")[:112_000]
    corpus.add_speaker("train", "long", clip, [7])
    corpus.add_speaker("train", "short", clip, [2])
    write_wav(tmp_path / "common-voice" / "clips" / "a.wav", clip)
    (tmp_path / "common-voice" / "validated.tsv").write_text("client_id\tpath\nx\ta.wav\ny\tmissing.wav\n")
    write_wav(tmp_path / "speechocean" / "WAVE" / "SPEAKER0001" / "a.wav", clip)
    inputs = ("--common-voice", "common-voice", "--speechocean", "speechocean")
    run_script("bench.recipes.surrogates.dataset", *inputs, "--output", "dataset")
    paths = sorted(path.relative_to(tmp_path / "dataset").as_posix() for path in tmp_path.glob("dataset/*/*"))
    assert paths == ["common-voice/0000.opus", "librispeech/0000.opus", "speechocean/0000.opus"]


def test_surrogate_recipe_writes_loadable_weights(run_script, training_corpus, tmp_path):
    sizes = ("--only", "tdnn-robust", "--steps", 3, "--batch-size", 5, "--device", "cpu")
    run_script("bench.recipes.surrogates.train", training_corpus.directory, *sizes, "--output", "weights")
    network = SurrogateEncoder.from_weights(tmp_path / "weights" / "tdnn-robust.safetensors")
    assert network(torch.ones(1, 50, MEL_BIN_COUNT)).isfinite().all()


@pytest.mark.parametrize("name", SURROGATE_NAMES)
def test_shipped_surrogate_matches_recipe_architecture(name):
    recipes = runpy.run_module("bench.recipes.surrogates.train")["RECIPES"]
    path = SURROGATE_DIRECTORY / f"{name}.safetensors"
    unfused = SurrogateEncoder(recipes[name].config).eval()
    unfused.load_weights(path)
    features = 2 * torch.randn(2, 120, MEL_BIN_COUNT, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(SurrogateEncoder.from_weights(path)(features), unfused(features), atol=2e-3, rtol=1e-3)


@requires_espeak
def test_synthetic_speech_writes_sample_and_cohort(run_script, tmp_path):
    outputs = ("--sample", "sample.flac", "--cohort", "cohort")
    run_script("bench.recipes.synthetic_speech", *outputs, "--voices", "ljspeech", "--sentences", 1)
    for path in (tmp_path / "sample.flac", tmp_path / "cohort" / "ljspeech.opus"):
        waveform, sample_rate = soundfile.read(path)
        assert len(waveform) > 2 * sample_rate
        assert waveform.std() == pytest.approx(0.06, abs=0.01)
