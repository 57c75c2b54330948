"""The conditions for capturing `Encoder.module` as a CUDA graph, checked on the `meta` device.

A `meta` tensor has no values, so any operation that reads one back raises an error.
"""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from streamguard.encoders.loading import load_encoder
from tests.encoders.layers import ContextMask, make_preactivated_convs
from tests.support.onnx_encoders import save_onnx_encoder


class OperationRecorder(TorchDispatchMode):
    """Records the operations on the device, and fails on one that involves a host tensor other than a scalar."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = list(filter(torch.is_tensor, tree_leaves([args, kwargs, result])))
        if any(tensor.is_meta for tensor in tensors):
            is_copy = "copy" in operation.__name__
            assert all(tensor.is_meta for tensor in tensors if tensor.ndim or is_copy), operation
            self.operations.append((operation, [tensor.shape for tensor in tensors]))
        return result


class SmallEncoder(nn.Module):
    """Has every fused operator, reflection padding, and a value that depends on the input's shape."""

    def __init__(self):
        super().__init__()
        input_conv = nn.Conv1d(80, 6, 3, padding=1, padding_mode="reflect")
        self.layers = nn.Sequential(input_conv, ContextMask(), make_preactivated_convs())

    def forward(self, features):
        return self.layers(features.transpose(1, 2)).sum(2) / features.shape[1]


@pytest.mark.parametrize("source", [pytest.param("ge2e", marks=pytest.mark.model_download), "vqmivc", "custom"])
def test_module_repeats_same_device_operations_after_warm_up(source, tmp_path, request, monkeypatch):
    if source == "custom":
        request.getfixturevalue("empty_models_directory")
        source = save_onnx_encoder(
            tmp_path / "custom.onnx", SmallEncoder().eval(), (2, 17, 80), {0: "batch", 1: "time"}
        )
    module = load_encoder(source).module.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # `meta` has no autocast.
    # GE2E's LSTM is slow on `meta`, so it gets two frames.
    waveforms = torch.zeros(2, 320 if source == "ge2e" else 8000, device="meta", requires_grad=True)
    module(waveforms)
    traces = []
    for _ in range(2):
        with OperationRecorder() as recorder:
            torch.autograd.grad(module(waveforms).sum(), waveforms)
        traces.append(recorder.operations)
    assert traces[0] and traces[0] == traces[1]
