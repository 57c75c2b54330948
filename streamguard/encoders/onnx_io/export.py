"""Export of encoders as ONNX graphs from waveforms (batch, samples) to embeddings."""

import io
import threading
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.chatterbox import ChatterboxGE2E
from streamguard.encoders.config import EncoderConfig, FrontEndConfig
from streamguard.encoders.features.front_ends import PowerSpectrogram, build_front_end
from streamguard.encoders.ge2e import GE2E
from streamguard.encoders.onnx_io.graph_reader import CONFIG_METADATA_KEY, EncoderGraph, read_graph

_OPSET = 17

_EXPORT_LOCK = threading.Lock()  # torch's exporter keeps its state in global variables.


def trace_module(
    module: nn.Module,
    example_inputs: tuple[Tensor, ...],
    input_names: list[str],
    output_names: list[str],
    opset: int,
    dynamic_axes: dict[str, dict[int, str]],
) -> onnx.ModelProto:
    """Export `module` in memory by tracing it. The arguments are those of `torch.onnx.export`."""
    buffer: Any = io.BytesIO()
    # The tracing exporter is deprecated, but much faster. pyproject.toml limits torch to releases that have it.
    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example_inputs,
            buffer,
            dynamo=False,
            opset_version=opset,
            input_names=input_names,
            output_names=output_names,
            dynamic_axes=dynamic_axes,
        )
    return onnx.load_from_string(buffer.getvalue())


def trace_encoder(
    module: nn.Module, example_input: Tensor, tensor_names: tuple[str, str], opset: int, dynamic_axes: dict[int, str]
) -> onnx.ModelProto:
    """Export a module with one input and one output. Its spectrogram layers are converted to convolutions in place.

    Args:
        tensor_names: Names of the input and the output.
        dynamic_axes: Names of the input's variable-size axes, by index.
    """
    for submodule in module.modules():
        if isinstance(submodule, PowerSpectrogram):
            submodule.convert_to_convolution()
    input_name, output_name = tensor_names
    axes_by_tensor = {input_name: dynamic_axes, output_name: {0: "batch"}}
    return trace_module(module, (example_input,), [input_name], [output_name], opset, axes_by_tensor)


def export_model(config: EncoderConfig, weights_path: Path) -> onnx.ModelProto:
    """Return the encoder and its front end as one graph.

    The metadata holds the config of the exported graph, so that it can be loaded as a user-supplied file.
    """
    if config.architecture == "ge2e":
        model = _trace_waveform_module(GE2E.from_checkpoint(weights_path), "embeddings", _OPSET)
    elif config.architecture == "chatterbox":
        model = _trace_waveform_module(ChatterboxGE2E.from_checkpoint(weights_path), "embeddings", _OPSET)
    elif config.architecture == "converter":
        from streamguard.encoders.conv_bank.converter_encoder import ConverterEncoder

        model = _trace_waveform_module(ConverterEncoder(weights_path), "embeddings", _OPSET)
    else:
        assert config.front_end
        graph = read_graph(weights_path, config.output)
        opset = next(entry.version for entry in graph.model.opset_import if entry.domain in ("", "ai.onnx"))
        front_end = _trace_waveform_module(build_front_end(config.front_end), "features", min(opset, _OPSET))
        if opset > _OPSET:
            front_end = onnx.version_converter.convert_version(front_end, opset)
        model = _prepend_front_end(front_end, graph)
    exported_config = config.model_copy(
        update={
            "architecture": "onnx",
            "front_end": FrontEndConfig(kind="waveform"),
            "source": None,
            "output": None,
            "window_s": max(config.window_s, 1.6),
        }
    )
    metadata = exported_config.model_dump_json(exclude=config.unset_later_fields)
    onnx.helper.set_model_props(model, {CONFIG_METADATA_KEY: metadata})
    return model


def _trace_waveform_module(module: nn.Module, output_name: str, opset: int) -> onnx.ModelProto:
    example_input = torch.rand(1, 3 * ENCODER_SAMPLE_RATE)
    return trace_encoder(module, example_input, ("waveforms", output_name), opset, {0: "batch", 1: "samples"})


def _prepend_front_end(front_end: onnx.ModelProto, graph: EncoderGraph) -> onnx.ModelProto:
    """Return `graph` with `front_end` connected to its input and the embedding as its only output."""
    front_end_graph = onnx.compose.add_prefix_graph(front_end.graph, f"{graph.input_name}.front_end/")
    batch_axis = front_end_graph.input[0].type.tensor_type.shape.dim[0]
    if graph.requires_batch_size_one:
        batch_axis.dim_value = 1
    else:
        batch_axis.dim_param = "batch"
    encoder_graph = graph.model.graph
    connecting_node = onnx.helper.make_node("Identity", [front_end_graph.output[0].name], [graph.input_name])
    merged_graph = onnx.helper.make_graph(
        [*front_end_graph.node, connecting_node, *encoder_graph.node],
        "speaker encoder",
        front_end_graph.input,
        [value for value in encoder_graph.output if value.name == graph.output_name],
        [*front_end_graph.initializer, *encoder_graph.initializer],
    )
    return onnx.helper.make_model(
        merged_graph,
        ir_version=max(graph.model.ir_version, front_end.ir_version),
        opset_imports=graph.model.opset_import,
        functions=graph.model.functions,
    )
