"""Weight files of the voice conversion models: this project's safetensors files and published checkpoints.

Reading never executes code from a file.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn

from streamguard.encoders.conv_bank.config import (
    PUBLISHED_ADAIN_VC,
    PUBLISHED_VQMIVC,
    ConverterConfig,
    find_published_files,
)
from streamguard.encoders.torch_checkpoint import load_checkpoint
from streamguard.errors import EncoderError

StateDict = dict[str, Tensor]

_CONFIG_METADATA_KEY = "design"

# Key prefixes in the released weight files, and the module attributes that they belong to. Other keys are the same
# in both. The modules other than the speaker encoder and `mel` are in streamguard.research.conversion.
_STORED_TO_MODULE_NAMES = {
    "mel.deviation": "mel.std",
    "speaker.trunk.bank": "speaker_encoder.backbone.conv_bank",
    "speaker.trunk.merge": "speaker_encoder.backbone.input_conv",
    "speaker.trunk.firsts": "speaker_encoder.backbone.first_convs",
    "speaker.trunk.seconds": "speaker_encoder.backbone.second_convs",
    "speaker.firsts": "speaker_encoder.first_linears",
    "speaker.seconds": "speaker_encoder.second_linears",
    "speaker.hidden": "speaker_encoder.hidden_layer",
    "speaker.out": "speaker_encoder.output_layer",
    "content.trunk.bank": "content_encoder.backbone.conv_bank",
    "content.trunk.merge": "content_encoder.backbone.input_conv",
    "content.trunk.firsts": "content_encoder.backbone.first_convs",
    "content.trunk.seconds": "content_encoder.backbone.second_convs",
    "content.mean": "content_encoder.mean",
    "content.log_variance": "content_encoder.log_variance",
    "content.halve": "content_encoder.downsample",
    "content.layers": "content_encoder.layers",
    "content.codebook": "content_encoder.codebook",
    "decoder.widen": "decoder.input_conv",
    "decoder.firsts": "decoder.first_convs",
    "decoder.seconds": "decoder.second_convs",
    "decoder.styles": "decoder.adain_projections",
    "decoder.first": "decoder.first_lstm",
    "decoder.middle": "decoder.conv_blocks",
    "decoder.second": "decoder.second_lstm",
    "decoder.post": "decoder.postnet",
    "decoder.out": "decoder.output_layer",
    "harmonics.range": "harmonics.pitch_projection",
    "harmonics.colour": "harmonics.eq_projection",
    "harmonics.listen": "harmonics.input_conv",
    "harmonics.voice": "harmonics.speaker_projection",
    "harmonics.draw": "harmonics.output_layer",
}
_MODULE_TO_STORED_NAMES = {module_name: stored_name for stored_name, module_name in _STORED_TO_MODULE_NAMES.items()}

# Substitutions from the keys of the authors' checkpoints to the stored keys above. They are applied in order.
_PUBLISHED_TO_STORED_RULES = [
    (r"^(speaker_encoder|encoder_spk)\.", "speaker."),
    (r"^(content_encoder|encoder)\.", "content."),
    (r"^(speaker|content)\.(conv_bank|\w+_conv_layers?)\.", r"\1.trunk.\2."),
    (r"conv_bank", "bank"),
    (r"trunk\.in_conv_layer", "trunk.merge"),
    (r"(first|second)_(conv|dense)_layers", r"\1s"),
    (r"output_layer|out_conv_layer|decoder\.linear_projection\.linear_layer", "out"),
    (r"mean_layer", "mean"),
    (r"std_layer", "log_variance"),
    (r"in_conv_layer", "widen"),
    (r"conv_affine_layers", "styles"),
    (r"^content\.conv\.", "content.halve."),
    (r"^content\.encoder\.", "content.layers."),
    (r"codebook\.embedding", "codebook"),
    (r"decoder\.lstm1", "first"),
    (r"decoder\.lstm2", "second"),
    (r"decoder\.convolutions", "middle"),
    (r"postnet\.convolutions", "post"),
    (r"(middle|post)\.(\d)\.0\.conv", r"\1.\2.convolution"),
    (r"(middle|post)\.(\d)\.1", r"\1.\2.norm"),
]


def read_converter_checkpoint(path: Path) -> tuple[ConverterConfig, StateDict]:
    """Return a converter's config and its weights, keyed by module attribute names.

    Args:
        path: A safetensors file of this project, or a directory with a published AdaIN-VC or VQMIVC checkpoint.

    Raises:
        UsageError: The directory does not contain the expected files.
        EncoderError: The published checkpoint cannot be read without executing code.
    """
    config, stored_weights = _read_published_checkpoint(path) if path.is_dir() else _read_safetensors(path)
    return config, {_replace_prefix(key, _STORED_TO_MODULE_NAMES): value for key, value in stored_weights.items()}


def serialize_converter_checkpoint(config: ConverterConfig, state_dict: StateDict) -> bytes:
    """Return the content of a safetensors file that `read_converter_checkpoint` reads."""
    stored_weights = {_replace_prefix(key, _MODULE_TO_STORED_NAMES): value for key, value in state_dict.items()}
    return safetensors.torch.save(stored_weights, {_CONFIG_METADATA_KEY: config.model_dump_json()})


def load_frozen_weights(module: nn.Module, state_dict: StateDict) -> None:
    """Load the entries of `state_dict` that `module` has, and set it to evaluation mode without gradients.

    Raises:
        EncoderError: An entry is missing or has the wrong shape.
    """
    try:
        module.load_state_dict({key: state_dict[key] for key in module.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise EncoderError(f"the checkpoint does not have the published sizes: {error}") from error
    module.eval().requires_grad_(False)


def _replace_prefix(key: str, replacements: dict[str, str]) -> str:
    """Replace the leading dot-separated components of `key` if they are in `replacements`."""
    for prefix, replacement in replacements.items():
        if key == prefix or key.startswith(f"{prefix}."):
            return replacement + key.removeprefix(prefix)
    return key


def _read_safetensors(path: Path) -> tuple[ConverterConfig, StateDict]:
    with safe_open(path, "pt") as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return ConverterConfig.model_validate_json(file.metadata()[_CONFIG_METADATA_KEY]), weights


def _read_published_checkpoint(directory: Path) -> tuple[ConverterConfig, StateDict]:
    checkpoint_path, statistics_path = find_published_files(directory)
    try:
        checkpoint = load_checkpoint(checkpoint_path)
        if statistics_path.suffix == ".pkl":
            config = PUBLISHED_ADAIN_VC
            mean, std = _read_pickled_statistics(statistics_path)
            mean, std = 5 * mean - 4, 5 * std  # From AdaIN-VC's scale, (dB + 80) / 100, to log10 magnitude.
        else:
            config = PUBLISHED_VQMIVC
            mean, std = np.load(statistics_path, allow_pickle=False)
            submodules = ("encoder", "encoder_spk", "decoder")
            checkpoint = {f"{name}.{key}": value for name in submodules for key, value in checkpoint[name].items()}
        weights = {_translate_published_key(key): value for key, value in checkpoint.items()}
    except Exception as error:  # Parsing an arbitrary file can raise any exception type.
        raise EncoderError(f"{directory} is not a tensor-only checkpoint of AdaIN-VC or VQMIVC") from error
    return config, weights | {"mel.mean": torch.tensor(mean), "mel.deviation": torch.tensor(std)}


def _translate_published_key(key: str) -> str:
    for pattern, replacement in _PUBLISHED_TO_STORED_RULES:
        key = re.sub(pattern, replacement, key)
    return key


class _PickleStub:
    """Replaces every class and function that a pickle refers to, and only records the arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Stub", (_PickleStub,), {})  # A new subclass, because a pickle can also modify the class.


def _read_pickled_statistics(path: Path) -> list[np.ndarray]:
    """Return the mean and standard deviation arrays of AdaIN-VC's attr.pkl."""
    with path.open("rb") as file:
        array_stubs = _StubUnpickler(file).load()
    statistics = []
    for key in ("mean", "std"):
        _version, _shape, dtype_stub, _is_fortran_order, data = array_stubs[key].state
        dtype = {"f4": "<f4", "f8": "<f8"}[dtype_stub.arguments[0]]
        statistics.append(np.frombuffer(data, dtype))
    return statistics
