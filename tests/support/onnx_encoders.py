"""Minimal ONNX encoders, for tests of user-supplied files."""

import onnx
import torch

from streamguard.encoders.onnx_io.export import trace_encoder


class MeanSquarePooling(torch.nn.Module):
    """Apply `transform` to the features, then take the mean square along `time_axis`."""

    def __init__(self, time_axis, transform=torch.tanh):
        super().__init__()
        self.time_axis, self.transform = time_axis, transform

    def forward(self, features):
        return self.transform(features).square().mean(self.time_axis)


def save_onnx_encoder(path, module, input_shape, dynamic_axes, opset=17):
    """Export `module` to `path` and return `path`."""
    onnx.save(trace_encoder(module, torch.rand(input_shape), ("x", "y"), opset, dynamic_axes), path)
    return path
