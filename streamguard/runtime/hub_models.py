"""Downloads of the models that `transformers` runs, into the Hugging Face hub's own cache."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from streamguard.errors import EncoderUnavailableError
from streamguard.runtime import downloads
from streamguard.runtime.model_store import matches_digest, validate_download

logger = logging.getLogger(__name__)

_CONFIG_PATTERNS = ["*.json", "merges.txt", "*.model"]  # The last are SentencePiece tokenizers.
_WEIGHTS_FILE_NAME = "model.safetensors"
_SHARD_PATTERNS = (r"model(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")  # in order of preference


class HubModel(NamedTuple):
    repository: str
    revision: str


WHISPER = HubModel("openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb")
WAV2VEC2 = HubModel("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156")
WEIGHTS_DIGESTS = {  # SHA-256
    WHISPER: "07cadb9f25677c8d50df603e66a98fbd842cce45047139baeb16e6219a1e807b",
    WAV2VEC2: "8aa76ab2243c81747a1f832954586bc566090c83a0ac167df6f31f0fa917d74a",
}


def silence_transformers() -> None:
    """Disable the progress bars of `transformers`, and its warnings about weights that are deliberately unused."""
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    with disable_progress_bars():  # The call also disables the hub's download progress, which this restores.
        transformers_logging.disable_progress_bar()


def fetch_model_directory(model: HubModel) -> str:
    """Return the local directory of `model`, downloading it if it is not cached or does not match its digest.

    Pass the directory to `from_pretrained`: given a repository name, it queries the hub on every run.

    Raises:
        EncoderUnavailableError: The download failed.
    """
    from huggingface_hub import try_to_load_from_cache

    silence_transformers()
    cached_path = try_to_load_from_cache(model.repository, _WEIGHTS_FILE_NAME, revision=model.revision)
    digest = WEIGHTS_DIGESTS.get(model)
    if isinstance(cached_path, str) and matches_digest(Path(cached_path), digest):
        return os.fspath(Path(cached_path).parent)
    logger.info("Fetching %s", model.repository)
    with downloads.start_download(model.repository, downloads.get_hub_url(*model, _WEIGHTS_FILE_NAME)):
        # The weights are downloaded last, so that their presence implies a complete download.
        downloads.download_hub_files(*model, _CONFIG_PATTERNS)
        if isinstance(cached_path, str):
            _remove_cached_file(Path(cached_path))
        path = downloads.download_hub_file(*model, _WEIGHTS_FILE_NAME)
        try:
            validate_download(path, digest)
        except ValueError:
            _remove_cached_file(path)  # Other programs share the cache, and verify nothing.
            raise
    return os.fspath(path.parent)


def fetch_latest_model_directory(repository: str) -> str:
    """Return the local directory of a user's model at its latest revision, or at the cached one if that fails.

    Raises:
        EncoderUnavailableError: The download failed, and the model is not cached.
        ValueError: `repository` is not a valid name.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        with downloads.start_download(repository, downloads.get_hub_url(repository, None, "config.json")):
            file_names = downloads.list_hub_files(repository)
            shards = ([name for name in file_names if re.fullmatch(pattern, name)] for pattern in _SHARD_PATTERNS)
            for file_name in next(filter(None, shards), []):
                downloads.download_hub_file(repository, None, file_name)
            return os.fspath(downloads.download_hub_files(repository, "main", _CONFIG_PATTERNS))
    except EncoderUnavailableError as error:
        cached_path = try_to_load_from_cache(repository, "config.json")
        if not isinstance(cached_path, str):
            raise
        logger.warning("Using the cached copy: %s", error)
        return os.fspath(Path(cached_path).parent)


def _remove_cached_file(path: Path) -> None:
    """`path` is a link to a blob, from which the hub would restore it."""
    path.resolve().unlink(missing_ok=True)
    path.unlink(missing_ok=True)
