"""Encoders as frozen torch modules that map waveforms (batch, samples) to embeddings (batch, embedding_size)."""

import copy
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from streamguard.encoders.chatterbox import ChatterboxWindows
from streamguard.encoders.config import EncoderConfig
from streamguard.encoders.features.front_ends import build_front_end
from streamguard.encoders.ge2e import GE2EWindows

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _OnnxEncoder(nn.Module):
    """A front end followed by an ONNX graph that is executed in torch."""

    def __init__(self, front_end: nn.Module, path: Path, output_name: str | None) -> None:
        # Deferred because onnx is slow to import and GE2E does not need it.
        from streamguard.encoders.onnx_io.graph_reader import read_graph
        from streamguard.encoders.onnx_torch.executor import OnnxModule

        super().__init__()
        graph = read_graph(path, output_name)
        self.front_end = front_end
        self.graph = OnnxModule(graph.model, graph.input_name, graph.output_name)
        self.requires_batch_size_one = graph.requires_batch_size_one

    def forward(self, waveforms: Tensor) -> Tensor:
        features = self.front_end(waveforms)
        batches = features.split(1) if self.requires_batch_size_one else [features]
        return torch.cat([self.graph(batch) for batch in batches]).reshape(len(waveforms), -1)


@torch.inference_mode(False)  # The result is cached, and inference tensors would break later gradient computations.
def load_module(config: EncoderConfig, weights_path: Path) -> nn.Module:
    """Read the weights at `weights_path` and return the frozen encoder on the CPU."""
    if config.architecture in ("ge2e", "chatterbox"):
        module_class = GE2EWindows if config.architecture == "ge2e" else ChatterboxWindows
        return enable_rnn_backward(module_class.from_checkpoint(weights_path).requires_grad_(False))
    if config.architecture == "converter":
        from streamguard.encoders.conv_bank.converter_encoder import ConverterEncoder

        return ConverterEncoder(weights_path)
    assert config.front_end
    return _OnnxEncoder(build_front_end(config.front_end), weights_path, config.output)


def enable_rnn_backward(module: nn.Module) -> nn.Module:
    """Set the recurrent layers of `module` to training mode with zero dropout, in place, and return `module`.

    cuDNN computes their gradient only in training mode. The output does not change.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = True, 0.0
    return module


def clone_module(module: ModuleT) -> ModuleT:
    """Return a copy of the frozen `module` that shares the storage of its parameters and buffers.

    Changing the copy's device, dtype or mode leaves `module` unchanged. In-place writes to a weight affect both.
    """
    # `nn.Module.to` replaces a buffer but rebinds a parameter's data, so only the parameters need new objects.
    memo: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
    return copy.deepcopy(module, memo)
