"""The weights of the Whisper model that computes the ASR feature loss."""

import logging
from pathlib import Path

from streamguard.errors import EncoderUnavailableError
from streamguard.runtime import model_store
from streamguard.runtime.model_store import ModelSource

logger = logging.getLogger(__name__)

ASR_MODEL_NAME = "whisper-tiny"
ASR_MODEL_SOURCE = ModelSource(
    repository="openai/whisper-tiny",
    revision="169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    file="model.safetensors",
    sha256="7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
    megabytes=151,
)


def fetch_asr_weights() -> Path | None:
    """Return the path of the weights, downloading them if necessary.

    If they are unavailable, log a warning and return None: that reduces intelligibility, but not protection.
    """
    try:
        return model_store.fetch_weights(ASR_MODEL_NAME, ASR_MODEL_SOURCE)
    except EncoderUnavailableError as error:
        logger.warning("The ASR feature loss is disabled, so speech may be less intelligible: %s", error)
        return None
