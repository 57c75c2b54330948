"""The models directory and the commands that fill it, against a mock hub."""

import hashlib
import shutil

import pytest

import streamguard
from streamguard.anonymize import piper_vits
from streamguard.audio.vad import VAD_MODELS, VoiceDetector
from streamguard.encoders.config import load_catalog
from streamguard.runtime import model_store
from streamguard.runtime.asr_weights import ASR_MODEL_NAME, fetch_asr_weights
from streamguard.runtime.hub_models import WAV2VEC2, WHISPER, fetch_model_directory
from tests.support.architectures import export_random_graph


@pytest.fixture(scope="module")
def ecapa_graph():
    return export_random_graph("ecapa")


@pytest.fixture(scope="module")
def installed_asr_weights():
    VoiceDetector()  # Downloads the VAD models if necessary, before `hub_server` replaces the hub.
    return fetch_asr_weights()


@pytest.fixture
def mock_hub(ecapa_graph, ge2e_encoder, installed_asr_weights, hub_server, tmp_path, monkeypatch):
    """A server for `ecapa_graph`, with a models directory that contains only GE2E, the VAD and the ASR model."""
    models_directory = tmp_path / "models"
    for name in ("ge2e", *VAD_MODELS):
        shutil.copytree(model_store.get_models_directory() / name, models_directory / name)
    (models_directory / ASR_MODEL_NAME).symlink_to(installed_asr_weights.parent)

    hub_server.content = ecapa_graph
    monkeypatch.setenv("STREAMGUARD_MODELS", str(models_directory))

    config = load_catalog()["ecapa"]
    source = config.source.model_copy(update={"sha256": hashlib.sha256(ecapa_graph).hexdigest()})
    monkeypatch.setitem(load_catalog(), "ecapa", config.model_copy(update={"source": source}))
    return hub_server


def test_every_catalog_entry_is_pinned():
    for config in load_catalog().values():
        assert config.architecture == "converter" or config.source.sha256 or len(config.source.revision) == 40
        assert config.license and config.used_by


def test_models_are_fetched_listed_repaired_and_removed(mock_hub, run_cli):
    source = load_catalog()["ecapa"].source
    exit_code, stdout, _ = run_cli("models", "fetch", "ecapa")
    assert exit_code == 0
    assert "from synthetic voices" in stdout
    (download,) = mock_hub.list_downloads()
    assert download.path == f"/{source.repository}/resolve/{source.revision}/{source.file}"
    assert "ecapa yes" in " ".join(run_cli("models")[1].split())

    mock_hub.requests.clear()
    run_cli("models", "fetch", "ecapa")
    assert mock_hub.requests == []
    model_store.get_weights_path("ecapa", source).write_bytes(b"corrupt")
    assert model_store.fetch_weights("ecapa", source).read_bytes() == mock_hub.content

    assert run_cli("models", "remove", "..")[0] == 2
    assert run_cli("models", "remove", "ecapa")[0] == 0
    assert not (model_store.get_models_directory() / "ecapa").exists()


@pytest.mark.parametrize(("names", "hub_models"), [((), [WAV2VEC2]), (("cascade",), [WAV2VEC2, WHISPER])])
def test_fetch_downloads_models_of_anonymization_system(mock_hub, run_cli, monkeypatch, names, hub_models):
    source = piper_vits.VITS_SOURCE.model_copy(update={"sha256": None})
    monkeypatch.setattr("streamguard.anonymize.model_downloads.VITS_SOURCE", source)
    monkeypatch.setitem(load_catalog(), "campplus", load_catalog()["ge2e"])
    shutil.copytree(model_store.get_models_directory() / "ge2e", model_store.get_models_directory() / "campplus")
    assert run_cli("models", "fetch", *names)[0] == 0
    assert model_store.get_weights_path(piper_vits.VITS_NAME, source).exists()

    mock_hub.requests.clear()
    model_store.fetch_weights(piper_vits.VITS_NAME, piper_vits.VITS_CONFIG_SOURCE)
    for model in hub_models:
        fetch_model_directory(model)
    assert mock_hub.requests == []


def test_protect_reports_unavailable_encoder_and_fails_if_none_is_available(mock_hub, run_cli, speech_wav_path):
    mock_hub.fault = "forbidden"
    output_path = speech_wav_path.with_suffix(".protected.wav")
    exit_code, _, stderr = run_cli("protect", speech_wav_path, "--without", "ge2e")
    assert (exit_code, output_path.exists()) == (1, False)
    assert "could not fetch campplus" in stderr

    exit_code, summary, _ = run_cli("protect", speech_wav_path)
    assert (exit_code, output_path.exists()) == (3, True)
    assert "NOT COVERED: campplus" in summary
    assert "Not recognised by ge2e." in summary
    assert "models fetch campplus" in summary and "--without campplus" in summary


def test_python_api_warns_of_unavailable_encoder(mock_hub, speech):
    mock_hub.fault = "forbidden"
    with pytest.warns(streamguard.NotCoveredWarning, match="campplus"):
        streamguard.protect(speech[:48_000], 16_000)
