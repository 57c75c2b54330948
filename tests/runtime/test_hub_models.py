import hashlib
from pathlib import Path

import pytest
from huggingface_hub import constants

from streamguard.errors import EncoderUnavailableError
from streamguard.runtime import hub_models
from streamguard.runtime.hub_models import WHISPER, fetch_latest_model_directory, fetch_model_directory


@pytest.mark.parametrize("timeout_name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_oversized_hub_timeout_does_not_fail_download(timeout_name, hub_server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, timeout_name, 1_500_000_000)
    assert Path(fetch_model_directory(WHISPER), "config.json").is_relative_to(tmp_path)
    assert getattr(constants, timeout_name) == 600


def test_model_directory_holds_only_needed_files_and_needs_no_later_request(hub_server):
    directory = fetch_model_directory(WHISPER)
    assert {path.name for path in Path(directory).iterdir()} == {"config.json", "model.safetensors"}
    hub_server.requests.clear()
    assert (fetch_model_directory(WHISPER), hub_server.requests) == (directory, [])


@pytest.mark.parametrize("fault_count", [1, 3])
def test_rate_limited_file_listing_is_retried(hub_server, monkeypatch, fault_count):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub_server.next_faults["GET"] = ["rate_limited"] * fault_count
    assert Path(fetch_model_directory(WHISPER), "config.json").exists()


def test_weights_that_do_not_match_digest_are_rejected_and_replaced(hub_server):
    hub_models.WEIGHTS_DIGESTS[WHISPER] = hashlib.sha256(hub_server.content).hexdigest()
    hub_server.fault = "corrupt"
    with pytest.raises(EncoderUnavailableError, match="pinned SHA-256"):
        fetch_model_directory(WHISPER)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("model.safetensors"))
    hub_server.fault = None
    Path(fetch_model_directory(WHISPER), "model.safetensors").write_bytes(b"corrupt in the cache")
    assert Path(fetch_model_directory(WHISPER), "model.safetensors").read_bytes() == hub_server.content


@pytest.mark.parametrize("weights_name", ["model-00001-of-00002.safetensors", "pytorch_model.bin"])
def test_latest_model_has_weights_in_one_format_and_stays_available_offline(hub_server, weights_name):
    hub_server.file_names = list({"config.json", "modeling.py", "pytorch_model.bin", weights_name})
    directory = fetch_latest_model_directory("mock/model")
    assert {path.name for path in Path(directory).iterdir()} == {"config.json", weights_name}
    hub_server.__exit__()
    assert fetch_latest_model_directory("mock/model") == directory
