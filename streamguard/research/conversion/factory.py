"""Resolves a `--cloner` value to a voice conversion model."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import convert_to_audio, resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.conv_bank.config import CONVERTER_PATHS, compute_converter_digest, is_published_checkpoint
from streamguard.errors import StreamGuardError, UsageError
from streamguard.research.conversion.converter import Converter
from streamguard.research.conversion.knn_vc import KnnConverter
from streamguard.runtime.hub_models import WAV2VEC2
from streamguard.runtime.model_store import compute_file_digest

KNN_CLONER_NAME = "knn"


@dataclass(frozen=True)
class Cloner:
    """A voice conversion model, or a directory of its precomputed outputs."""

    name: str
    weights_digest: str  # SHA-256 or hub revision of the weights, or SHA-256 of a user's module
    convert: Callable[[Floats, Floats], Floats] | None  # (reference, source) -> clone, all mono at 16 kHz
    clone_directory: Path | None = None  # precomputed clones; set when `convert` is None
    thread_safe: bool = True


def load_cloner(source: str, device: torch.device) -> Cloner:
    """Load the cloner that `source` identifies.

    Args:
        source: A built-in name, a checkpoint directory, a directory of precomputed clones, or `module:callable`.
        device: The device for built-in models and checkpoints.

    Raises:
        UsageError: If `source` has none of these forms, or the callable cannot be imported.
    """
    if source == KNN_CLONER_NAME:
        return Cloner(source, WAV2VEC2.revision, KnnConverter(device))
    path = CONVERTER_PATHS.get(source, Path(source))
    if source in CONVERTER_PATHS or is_published_checkpoint(path):
        name = source if source in CONVERTER_PATHS else path.resolve().name
        return Cloner(name, compute_converter_digest(path), Converter(path, device))
    if path.is_dir():
        return Cloner(path.resolve().name, "", convert=None, clone_directory=path)
    if re.fullmatch(r"[\w.]+:\w+", source):
        return _import_user_cloner(source)
    builtin_names = ", ".join([*CONVERTER_PATHS, KNN_CLONER_NAME])
    raise UsageError(f"unknown cloner {source!r}: expected a directory, module:callable, or one of {builtin_names}")


def _import_user_cloner(source: str) -> Cloner:
    module_name, function_name = source.split(":")
    sys.path.append(str(Path.cwd()))  # Console scripts do not have the working directory on sys.path.
    try:
        module = importlib.import_module(module_name)
        function = getattr(module, function_name)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"cannot import cloner {source}: {error}") from error
    module_digest = compute_file_digest(Path(inspect.getfile(module)))
    return Cloner(source, module_digest, partial(_call_user_cloner, source, function), thread_safe=False)


def _call_user_cloner(
    name: str, function: Callable[..., tuple[np.ndarray, int]], reference: Floats, source: Floats
) -> Floats:
    try:
        samples, sample_rate = function(reference.copy(), source.copy(), ENCODER_SAMPLE_RATE)
        waveform = convert_to_audio(samples, sample_rate).mean(axis=1)
        return resample(waveform, sample_rate, ENCODER_SAMPLE_RATE)
    except Exception as error:
        raise StreamGuardError(f"cloner {name} failed or did not return (audio, sample_rate): {error!r}") from error
