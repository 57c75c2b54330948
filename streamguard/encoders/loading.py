"""Creation of an `Encoder` from a catalog name, an ONNX file, a checkpoint directory or a torch module.

Every call returns a new `Encoder`, and resolves the models directory, the sidecar YAML file and the calibration again.
The expensive parts (ONNX Runtime sessions, graph inspection and torch modules) are cached by file, so loading an
unchanged encoder again reads no model.
"""

import copy
import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from streamguard_kernels.jit import Floats

from streamguard.config.yaml_loader import read_yaml_mapping, validate_settings
from streamguard.encoders.calibration import calibrate_on_cohort, load_calibration
from streamguard.encoders.config import EncoderConfig, load_catalog
from streamguard.encoders.conv_bank.config import CONVERTER_PATHS, find_published_files
from streamguard.encoders.encoder import Encoder
from streamguard.errors import EncoderError, EncoderUnavailableError, UsageError
from streamguard.runtime import model_store
from streamguard.runtime.atomic_write import write_atomically
from streamguard.runtime.onnx_sessions import make_graph_runner

if TYPE_CHECKING:
    from torch import nn

logger = logging.getLogger(__name__)

EncoderSource: TypeAlias = "str | os.PathLike[str] | nn.Module | Encoder"
_EXPORT_VERSION = 1  # Increment it when a front end or the export changes, to invalidate the cached graphs.
_MODEL_CACHE_SIZE = 8


class _Weights(NamedTuple):
    path: Path  # A weight file or a checkpoint directory.
    file_paths: Sequence[Path]  # Every file that is read to load `path`.
    digest: str  # The value of `Encoder.weights_digest`.


def get_encoder_name(source: EncoderSource) -> str:
    """Return the name under which `source` is reported, without loading it.

    Raises:
        UsageError: `source` is not a catalog name, a directory or an .onnx path.
    """
    if isinstance(source, Encoder):
        return source.name
    if not isinstance(source, str | os.PathLike):
        return type(source).__name__
    if source in load_catalog():
        return str(source)
    path = Path(source)
    if path.is_dir():
        return path.resolve().name
    if path.suffix.lower() != ".onnx":
        raise UsageError(
            f"unknown encoder {str(source)!r}: expected an .onnx file, a converter's checkpoint directory "
            f"or one of {', '.join(load_catalog())}"
        )
    return path.name


def select_encoders(
    default: Sequence[str], requested: Sequence[EncoderSource], exclude: Sequence[str]
) -> list[EncoderSource]:
    """Return `requested`, or `default` if that is empty, without the encoders named in `exclude`."""
    for argument in (requested, exclude):
        if isinstance(argument, str):
            raise UsageError(f"encoders and without must be lists, such as ['ge2e'], got {argument!r}")
    excluded_names = {get_encoder_name(name) for name in exclude}
    return [source for source in requested or default if get_encoder_name(source) not in excluded_names]


def load_encoder(source: EncoderSource) -> Encoder:
    """Load an encoder. Download its weights and export it to ONNX if necessary.

    Args:
        source: A catalog name, the path of an .onnx file or of a converter's checkpoint directory, a torch module that
            maps 16 kHz waveforms (batch, samples) to (batch, embedding_size), or an `Encoder`, which is returned as is.

    Raises:
        UsageError: `source` is unknown or does not exist.
        EncoderUnavailableError: The weights could not be downloaded.
        EncoderError: The model is invalid or incompatible with its front end.
    """
    if isinstance(source, Encoder):
        return source
    name = get_encoder_name(source)
    if not isinstance(source, str | os.PathLike):
        return _load_from_module(name, source)
    if source in load_catalog():
        return _load_from_catalog(name)
    return _load_from_path(name, Path(source))


def load_encoders(sources: Iterable[EncoderSource]) -> tuple[list[Encoder], dict[str, str]]:
    """Load the encoders that are available.

    Returns:
        The loaded encoders, and the error message of each unavailable encoder by name.

    Raises:
        UsageError: `sources` is empty, or two different sources have the same name.
        EncoderUnavailableError: No encoder is available.
    """
    unique_sources = list(dict.fromkeys(sources))
    names = [get_encoder_name(source) for source in unique_sources]
    if not names:
        raise UsageError("no target encoder is left: the list of encoders is empty after exclusions")
    if len(set(names)) < len(names):
        raise UsageError(f"encoder names must be unique, got {', '.join(names)}")
    encoders, unavailable = [], {}
    for name, source in zip(names, unique_sources, strict=True):
        try:
            encoder = load_encoder(source)
        except EncoderUnavailableError as error:
            unavailable[name] = str(error)
            continue
        encoders.append(encoder)
        front_end = encoder.config.front_end
        if front_end and name not in load_catalog():
            logger.info("Front end of %s: %s. Set it in %s.yaml beside the file", name, front_end, Path(name).stem)
    if not encoders:
        raise EncoderUnavailableError("; ".join(unavailable.values()))
    return encoders, unavailable


def load_required_encoders(sources: Sequence[EncoderSource]) -> list[Encoder]:
    """Load all of `sources` or raise `EncoderUnavailableError`, so that a measurement is never silently partial."""
    encoders, unavailable = load_encoders(sources)
    if unavailable:
        raise EncoderUnavailableError("; ".join(unavailable.values()))
    return encoders


def _load_from_catalog(name: str) -> Encoder:
    config = load_catalog()[name]
    if config.source:
        path = model_store.fetch_weights(name, config.source)
        digest = config.source.sha256 or str(config.source.revision)
    else:
        path = CONVERTER_PATHS[name]
        digest = model_store.compute_file_digest(path)
    export_directory = model_store.get_models_directory() / name
    return _create_encoder(name, name, config, _Weights(path, [path], digest), export_directory)


def _load_from_path(name: str, path: Path) -> Encoder:
    if path.is_dir():
        file_paths = list(find_published_files(path))
        config = EncoderConfig(architecture="converter", window_s=load_catalog()["adain-vc"].window_s)
    elif path.is_file():
        config = _read_onnx_config(path)
        file_paths = [path, *_find_external_data(path, model_store.compute_file_digest(path))]
    else:
        raise UsageError(f"{path}: no such file")
    weights = _Weights(path, file_paths, _compute_digest(file_paths))
    export_directory = model_store.get_models_directory() / model_store.USER_EXPORTS_DIRECTORY_NAME
    return _create_encoder(name, str(path.resolve()), config, weights, export_directory)


def _compute_digest(file_paths: Sequence[Path]) -> str:
    return "+".join(map(model_store.compute_file_digest, file_paths))


def _read_onnx_config(path: Path) -> EncoderConfig:
    """Return the settings of the sidecar YAML file. If it has no front end, infer the missing ones from the graph."""
    sidecar_path = next(filter(Path.is_file, [path.with_suffix(".yaml"), path.with_suffix(".yml")]), None)
    sidecar_values = read_yaml_mapping(sidecar_path) if sidecar_path else {}
    config = validate_settings(EncoderConfig, sidecar_values, sidecar_path)
    if config.front_end:
        return config
    inferred_config = _infer_config(path, config.output, model_store.compute_file_digest(path))
    return validate_settings(EncoderConfig, inferred_config.model_dump() | sidecar_values, sidecar_path)


# In the next three functions the last parameter is only a cache key, which changes with the content of the files.
# Their imports are deferred because onnx and torch are slow to import.


@lru_cache(_MODEL_CACHE_SIZE)
def _find_external_data(path: Path, _digest: str) -> tuple[Path, ...]:
    from streamguard.encoders.onnx_io.graph_reader import find_external_data

    return tuple(find_external_data(path))


@lru_cache(_MODEL_CACHE_SIZE)
def _infer_config(path: Path, output_name: str | None, _digest: str) -> EncoderConfig:
    from streamguard.encoders.onnx_io.graph_reader import infer_encoder_config, read_graph

    return infer_encoder_config(read_graph(path, output_name), path)


@lru_cache(_MODEL_CACHE_SIZE)
def _load_shared_module(config: EncoderConfig, path: Path, _digest: str) -> "nn.Module":
    from streamguard.encoders.torch_modules import load_module

    return load_module(config, path)


def _create_encoder(
    name: str, source: str, config: EncoderConfig, weights: _Weights, export_directory: Path
) -> Encoder:
    onnx_path = export_directory / _get_export_file_name(config, weights.digest)
    if not onnx_path.exists():
        _write_export(name, config, weights.path, onnx_path)
    return Encoder(
        name=name,
        config=config,
        run_model=make_graph_runner(name, onnx_path),
        build_module=partial(_build_private_module, name, config, weights),
        load_calibration=load_calibration,
        onnx_path=onnx_path,
        source=source,
        weights_digest=weights.digest,
    )


def _get_export_file_name(config: EncoderConfig, weights_digest: str) -> str:
    """Saved calibrations are stored under the same stem, so a change to this name discards them."""
    field_names = {"front_end", "output", "trims_silence", "calibration", "trim_db"}
    settings = config.model_dump_json(include=field_names - config.unset_later_fields)
    export_digest = hashlib.sha256(f"{_EXPORT_VERSION} {weights_digest} {settings}".encode()).hexdigest()
    return f"{export_digest[:16]}.onnx"


def _write_export(name: str, config: EncoderConfig, weights_path: Path, onnx_path: Path) -> None:
    from streamguard.encoders.onnx_io.export import export_model

    try:
        model = export_model(config, weights_path)
    except (RuntimeError, ValueError) as error:
        raise EncoderError(f"cannot export {name} with its front end: {error}") from error
    with write_atomically(onnx_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _build_private_module(name: str, config: EncoderConfig, weights: _Weights) -> "nn.Module":
    """Return a clone of the cached module, because `nn.Module.to` modifies a module in place."""
    from streamguard.encoders.torch_modules import clone_module

    try:
        # `weights.digest` is not a safe key: it may be a revision, and the files may have changed since loading.
        return clone_module(_load_shared_module(config, weights.path, _compute_digest(weights.file_paths)))
    except EncoderError as error:
        raise EncoderError(f"{name}: {error}") from error


def _load_from_module(name: str, module: "nn.Module") -> Encoder:
    """Copy `module`, so that the caller's instance keeps its device, mode and gradients."""
    import torch

    from streamguard.encoders.torch_modules import enable_rnn_backward

    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"an encoder must be a name, a path or a torch module, got {name}")
    frozen_module = copy.deepcopy(module).cpu().eval().requires_grad_(False)

    def run_model(waveforms: Floats) -> Floats:
        embeddings: Floats = frozen_module(torch.tensor(waveforms)).float().numpy()
        return embeddings

    def build_module() -> "nn.Module":
        return enable_rnn_backward(copy.deepcopy(frozen_module))

    return Encoder(name, EncoderConfig(), run_model, build_module, calibrate_on_cohort)
