"""Differentiable execution of ONNX graphs in torch."""
