import pytest

from tests.support.mock_hub import MockHub


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """`MockHub` that HF_ENDPOINT points to, with an empty hub cache and no digests for the files in that cache."""
    from huggingface_hub import constants

    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # It would contact the default endpoint.
        monkeypatch.setattr("streamguard.runtime.hub_models.WEIGHTS_DIGESTS", {})
        yield server
