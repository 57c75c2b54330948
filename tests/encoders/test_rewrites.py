"""Rewritten graphs against the torch modules from which they were exported."""

import io
import warnings
from collections import Counter

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from streamguard.encoders.onnx_io.export import trace_encoder
from streamguard.encoders.onnx_torch.executor import OnnxModule
from streamguard.encoders.onnx_torch.fused_operators import FUSED_OPERATORS
from streamguard.encoders.onnx_torch.operators import OPERATORS
from tests.encoders.layers import ContextMask, make_batch_norm, make_preactivated_convs


class SharedConvOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(6, 6, 3), make_batch_norm(6)

    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y) + y.relu()).relu() * y


def make_other_convs():
    return nn.Sequential(nn.Conv1d(6, 6, 1, groups=2), nn.Conv1d(6, 6, 1, stride=2), nn.Conv1d(6, 6, 1, padding=1))


def make_single_channel_conv():
    return nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv2d(1, 8, (3, 5), padding=(0, 2)), nn.ReLU())


def export_to_executor(module):
    model = trace_encoder(module, torch.randn(2, 6, 17), ("x", "y"), 14, {0: "batch", 2: "time"})
    return OnnxModule(model, "x", "y")


def compute_output_and_gradient(module, x):
    output = module(x)
    return output, torch.autograd.grad(output.sin().sum(), x)[0]


@pytest.mark.parametrize(
    ("make_module", "expected_counts"),
    [
        (make_preactivated_convs, {"PreactivatedConv": 2, "ScaleShift": 0, "Relu": 0}),
        (make_other_convs, {"Conv": 3}),
        (make_single_channel_conv, {"Conv": 1, "Relu": 0}),
        (SharedConvOutput, {"ScaleShift": 1, "Relu": 1}),
        (ContextMask, {"RepeatFrames": 1, "Expand": 0, "PointwiseConv": 2}),
        (lambda: ContextMask(3), {"RepeatFrames": 1, "Conv": 1}),
    ],
)
def test_rewritten_graph_has_same_output_and_gradient(make_module, expected_counts):
    torch.manual_seed(0)
    module = make_module().eval()
    executor = export_to_executor(module)
    operator_counts = Counter(node.op_type for node in executor._plan.dynamic_nodes)
    assert {name: operator_counts[name] for name in expected_counts} == expected_counts
    for shape in [(3, 6, 23), (1, 6, 10), (3, 6, 23)]:
        x = torch.randn(shape, requires_grad=True)
        expected = compute_output_and_gradient(module, x)
        torch.testing.assert_close(compute_output_and_gradient(executor, x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        _, gradient = compute_output_and_gradient(executor, x)
    assert functional.cosine_similarity(gradient.flatten(), expected[1].flatten(), dim=0) > 0.98


def test_batch_norm_is_folded_into_conv():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(6, 4, 3, 2, 1, groups=2), make_batch_norm(4)).eval()
    buffer = io.BytesIO()
    x = torch.randn(2, 6, 17)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), buffer, dynamo=False, do_constant_folding=False)
    model = onnx.load_from_string(buffer.getvalue())
    assert "BatchNormalization" in [node.op_type for node in model.graph.node]
    executor = OnnxModule(model, model.graph.input[0].name, model.graph.output[0].name)
    assert [node.op_type for node in executor._plan.nodes] == ["Conv"]
    torch.testing.assert_close(executor(x), module(x))


@pytest.mark.parametrize("output_shape", [(2, 3, -1), (2, 6, -1), (0, 0, -1)])
def test_factored_repeat_equals_expand_and_reshape(output_shape):
    x, expanded_shape, output_shape = torch.randn(2, 3, 4), torch.tensor([1, 1, 1, 5]), torch.tensor(output_shape)
    expected = OPERATORS["Reshape"](OPERATORS["Expand"](x[..., None], expanded_shape), output_shape)[..., 1:-2]
    frames, count = FUSED_OPERATORS["FactorRepeat"](x, expanded_shape, output_shape)
    torch.testing.assert_close(FUSED_OPERATORS["RepeatFrames"](frames, count, *torch.tensor([1, -2])), expected)
