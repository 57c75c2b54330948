"""Inspection of a speaker encoder's ONNX file: its input, its embedding output and its front end."""

from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from streamguard.encoders.config import EncoderConfig, FrontEndConfig
from streamguard.errors import EncoderError

CONFIG_METADATA_KEY = "streamguard.spec"  # Holds the EncoderConfig in the metadata of this project's exports.


class EncoderGraph(NamedTuple):
    model: onnx.ModelProto
    input_name: str
    output_name: str
    input_shape: list[int | None]  # None for a dynamic axis.

    @property
    def requires_batch_size_one(self) -> bool:
        return self.input_shape[:1] == [1]


def _load_model(path: Path, *, load_external_data: bool) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=load_external_data)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise EncoderError(f"{path} cannot be read as ONNX: {error}") from error


def read_graph(path: Path, output_name: str | None) -> EncoderGraph:
    """Read an ONNX file with its weights.

    Args:
        output_name: The embedding output. None selects the only output, or the only one with "emb" in its name.

    Raises:
        EncoderError: The file is invalid, or does not have exactly one input and one matching output.
    """
    model = _load_model(path, load_external_data=True)
    initializer_names = {initializer.name for initializer in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    if len(inputs) != 1:
        raise EncoderError(f"{path} has {len(inputs)} inputs, expected one for the audio or its features")
    output_names = [value.name for value in model.graph.output]
    if output_name:
        candidates = [name for name in output_names if name == output_name]
    else:
        candidates = [name for name in output_names if "emb" in name or len(output_names) == 1]
    if len(candidates) != 1:
        raise EncoderError(
            f"{path} has the outputs {', '.join(output_names)}: set 'output' in {path.stem}.yaml to the embedding"
        )
    input_shape = [axis.dim_value if axis.dim_value > 0 else None for axis in inputs[0].type.tensor_type.shape.dim]
    return EncoderGraph(model, inputs[0].name, candidates[0], input_shape)


def find_external_data(path: Path) -> list[Path]:
    """Return the paths of the external data files that hold weights of the ONNX file at `path`."""
    initializers = _load_model(path, load_external_data=False).graph.initializer
    locations = {entry.value for tensor in initializers for entry in tensor.external_data if entry.key == "location"}
    return [path.parent / location for location in sorted(locations)]


def infer_encoder_config(graph: EncoderGraph, path: Path) -> EncoderConfig:
    """Return the config in the graph's metadata, or else one with the most likely front end for its input shape.

    Raises:
        EncoderError: No default front end matches the input shape. The message names `path`.
    """
    for entry in graph.model.metadata_props:
        if entry.key == CONFIG_METADATA_KEY:
            return EncoderConfig.model_validate_json(entry.value)
    match graph.input_shape[1:]:
        case [None]:
            front_end = FrontEndConfig(kind="waveform")
        case [1, None]:
            front_end = FrontEndConfig(kind="waveform", channel_axis=True)
        case [None, 80] if graph.input_name == "feats":  # WeSpeaker's exports
            front_end = FrontEndConfig(kind="fbank", window="hamming", scale=32768)
        case [None, 80] | [80, None] as feature_shape:
            front_end = FrontEndConfig(kind="fbank", bins_first=feature_shape[0] is not None)
        case _:
            raise EncoderError(
                f"{path} has the input shape {graph.input_shape}, which is neither a waveform nor 80 filter banks of "
                f"variable length: set front_end in {path.stem}.yaml"
            )
    return EncoderConfig(front_end=front_end)
