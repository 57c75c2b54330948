"""The operators that `rewrites` introduces. Sequences are (batch, channels, frames), stored as channels-last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from streamguard.encoders.onnx_torch.operators import OPERATORS, run_scale_shift


def _to_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _from_rows(rows: Tensor, batch_size: int) -> Tensor:
    return rows.view(batch_size, -1, rows.shape[1]).transpose(1, 2)


def _run_pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor, *, relu: bool = False) -> Tensor:
    """`weight` is (input_channels, output_channels). torch's convolution would run one small product per sequence."""
    rows = torch.addmm(bias, _to_rows(x), weight)
    return _from_rows(rows.relu_() if relu else rows, x.shape[0])


class _PreactivatedConv(torch.autograd.Function):
    """Scale, shift, ReLU and a pointwise convolution. `backward_weight` includes the scale, which saves a pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, *parameters: Any) -> Tensor:
        scale, shift, weight, bias, backward_weight, relu = parameters
        activations = run_scale_shift(_to_rows(x), scale, shift, relu=True)
        rows = torch.addmm(bias, activations, weight)
        context.save_for_backward(activations, backward_weight, rows.relu_() if relu else None)
        return _from_rows(rows, x.shape[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        activations, backward_weight, outputs = context.saved_tensors
        rows = _to_rows(gradient)
        if outputs is not None:
            rows = torch.ops.aten.threshold_backward(rows, outputs, 0)
        rows = (rows @ backward_weight.to(rows.dtype)).to(activations.dtype)  # The dtypes differ under autocast.
        torch.ops.aten.threshold_backward.grad_input(rows, activations, 0, grad_input=rows)
        return _from_rows(rows, gradient.shape[0]), *[None] * 6


def _run_preactivated_conv(*inputs: Tensor, relu: bool = False) -> Tensor:
    return _PreactivatedConv.apply(*inputs, relu)  # type: ignore[no-any-return, no-untyped-call]


def _factor_repeat(x: Tensor, expanded_shape: Tensor, output_shape: Tensor) -> tuple[Tensor, Tensor]:
    """Return (frames, count), such that repeating each frame `count` times equals Unsqueeze, Expand and Reshape."""
    if len(output_shape) != 3:
        raise NotImplementedError(f"repeated frames must have 3 axes, got the shape {output_shape.tolist()}")
    expanded: Any = OPERATORS["Expand"](x.unsqueeze(3), expanded_shape)
    if expanded.shape[:-1] == x.shape and output_shape.tolist()[:2] == list(x.shape[:2]):
        return x, torch.tensor(expanded.shape[-1])
    reshaped: Any = OPERATORS["Reshape"](expanded, output_shape)
    return reshaped, torch.tensor(1)


def _repeat_frames(x: Tensor, count: Tensor, start: Tensor, end: Tensor) -> Tensor:
    frames = x.transpose(-2, -1).repeat_interleave(int(count), dim=-2)
    return frames[..., int(start) : int(end), :].transpose(-2, -1)


FUSED_OPERATORS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "FactorRepeat": _factor_repeat,
    "PointwiseConv": _run_pointwise_conv,
    "PreactivatedConv": _run_preactivated_conv,
    "RepeatFrames": _repeat_frames,
    "ScaleShift": run_scale_shift,
}
