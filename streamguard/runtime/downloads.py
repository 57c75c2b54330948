"""Every model download. huggingface_hub streams it to disk, shows progress, retries on HTTP 429 and resumes it.

It resumes only within one call, because each call writes to a temporary file with a random name.
That library is imported only when a file is missing, because importing it slows start-up.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamguard.errors import EncoderUnavailableError

CONNECTION_TIMEOUT_S = 15.0
_MAX_TIMEOUT_S = 600


def limit_hub_timeouts() -> None:
    """Cap the hub's timeouts at `_MAX_TIMEOUT_S`, because a very large one overflows in its HTTP client.

    `HF_HUB_ETAG_TIMEOUT` overrides the `etag_timeout` argument, so the cap is set on the hub's constants.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)


def get_hub_url(repository: str, revision: str | None, file_name: str) -> str:
    """Return the URL of a file on the hub, or on the mirror in $HF_ENDPOINT."""
    from huggingface_hub import hf_hub_url

    return hf_hub_url(repository, file_name, revision=revision, endpoint=_get_endpoint())


@contextmanager
def start_download(name: str, url: str, advice: str = "Try again") -> Iterator[None]:
    """Check that the server of `url` responds, then run the block that downloads the model `name`.

    Raises:
        EncoderUnavailableError: The server did not respond, or the block failed. The message ends with `advice`.
    """
    from huggingface_hub import get_session

    limit_hub_timeouts()
    try:
        # Any HTTP status will do. Without this request, the library retries an unreachable server for up to minutes.
        get_session().head(url, timeout=CONNECTION_TIMEOUT_S, follow_redirects=False)
        yield
    except Exception as error:  # The hub's HTTP library, and so its exception types, vary between releases.
        # The hub wraps an HTTP error in a generic one about its cache.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise EncoderUnavailableError(f"could not fetch {name} ({reason}). {advice}") from error


def download_hub_file(repository: str, revision: str | None, file_name: str, directory: Path | None = None) -> Path:
    """Download a file into `directory`, or by default into the hub's cache, and return its path."""
    from huggingface_hub import hf_hub_download

    # With the default `cache_dir`, a corrupt copy in the hub's cache would be copied to `directory` on every attempt.
    path = hf_hub_download(
        repository, file_name, revision=revision, endpoint=_get_endpoint(), local_dir=directory, cache_dir=directory
    )
    return Path(path)


def download_hub_files(repository: str, revision: str, patterns: list[str]) -> Path:
    """Download the small files that match the glob `patterns` into the hub's cache, and return their directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():  # Its count of files is drawn even if standard error is not a terminal.
        return Path(snapshot_download(repository, revision=revision, endpoint=_get_endpoint(), allow_patterns=patterns))


def list_hub_files(repository: str) -> list[str]:
    """Return the paths of the files in the latest revision of `repository`."""
    from huggingface_hub import HfApi

    return HfApi(endpoint=_get_endpoint()).list_repo_files(repository)


def download_url(url: str, path: Path) -> None:
    """Download a file that is not on the hub to `path`. The request has no access token."""
    from huggingface_hub.file_download import http_get

    with path.open("wb") as file:
        http_get(url, file)


def _get_endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
