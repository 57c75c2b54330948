"""2-D convolution with constant weights, which selects the fastest algorithm for the layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def convolve_2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    group_count: int,
) -> Tensor:
    """Return `functional.conv2d` of the arguments in channels-last format."""
    x = x.contiguous(memory_format=torch.channels_last)
    is_plain_cpu_layer = x.is_cpu and group_count == 1 and strides == dilations == [1, 1] and not weight.requires_grad
    if is_plain_cpu_layer and x.shape[1] == 1 and (bias is None or not bias.requires_grad):
        return _SingleChannelConv.apply(x, weight, bias, pads)  # type: ignore[no-any-return, no-untyped-call]
    return functional.conv2d(x, weight, bias, strides, pads, dilations, group_count)


class _SingleChannelConv(torch.autograd.Function):
    """oneDNN vectorizes the input gradient over the input channels, which is slow if there is only one."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pads: list[int]) -> Tensor:
        context.save_for_backward(weight)
        context.input_size, context.pads = x.shape[2:], pads
        # With one channel both formats have the same layout, and the strides select the output's format.
        x = x[:, 0].contiguous().unsqueeze(3).permute(0, 3, 1, 2)
        return functional.conv2d(x, weight, bias, padding=pads)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,) = context.saved_tensors
        taps = weight.flatten(1).T.to(gradient.dtype).expand(gradient.shape[0], -1, -1)
        patches = torch.bmm(taps, gradient.flatten(2))
        return functional.fold(patches, context.input_size, weight.shape[2:], padding=context.pads), None, None, None
