"""torch implementations of the ONNX operators that speaker encoders use.

Each function takes the node's inputs by position and its attributes by keyword. Where an attribute became
an input in a later opset, one parameter serves both. `relu` is not an ONNX attribute: `rewrites` sets it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from streamguard.encoders.onnx_torch.convolution import convolve_2d

Integers = Tensor | Sequence[int]


def _to_int_list(values: Integers | None) -> list[int]:
    if values is None:
        return []
    return [int(value) for value in (values.reshape(-1).tolist() if isinstance(values, Tensor) else values)]


def _to_torch_padding(pads: Sequence[int]) -> list[int]:
    """Convert from ONNX's order (all starts, then all ends) to torch's (start and end pairs, last axis first)."""
    rank = len(pads) // 2
    return [pad for axis in reversed(range(rank)) for pad in (pads[axis], pads[axis + rank])]


def _resolve_padding(
    x: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sequence[int] | None, auto_pad: str
) -> list[int]:
    """Return explicit ONNX `pads` for a convolution or pooling window with the extents `spans`."""
    if not auto_pad.startswith("SAME"):
        return list(pads or [0, 0] * len(spans))
    total_pads = [
        max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(x.shape[2:], spans, strides, strict=True)
    ]
    floor_halves, ceil_halves = [total // 2 for total in total_pads], [total - total // 2 for total in total_pads]
    return floor_halves + ceil_halves if auto_pad == "SAME_UPPER" else ceil_halves + floor_halves


def _run_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    relu: bool = False,
) -> Tensor:
    spatial_rank = weight.ndim - 2
    strides, dilations = strides or [1] * spatial_rank, dilations or [1] * spatial_rank
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    pads = _resolve_padding(x, spans, strides, pads, auto_pad)
    if pads[:spatial_rank] != pads[spatial_rank:]:
        x, pads = functional.pad(x, _to_torch_padding(pads)), [0] * spatial_rank
    pads = pads[:spatial_rank]
    if spatial_rank == 1:
        # The fast kernels need no copy in channels-last format, which torch does not have for 1-D convolutions.
        x, weight = _insert_height_axis(x), _insert_height_axis(weight)
        strides, pads, dilations = [1, *strides], [0, *pads], [1, *dilations]
    y = convolve_2d(x, weight, bias, strides, pads, dilations, group)
    y = y.relu_() if relu else y  # Before the view: autograd copies the gradient of a view that is modified in place.
    return y.permute(0, 2, 3, 1).squeeze(1).transpose(1, 2) if spatial_rank == 1 else y


def _insert_height_axis(x: Tensor) -> Tensor:
    """Like `x.unsqueeze(2)`, whose stride for the new axis would prevent torch from detecting channels-last."""
    return x.transpose(1, 2).unsqueeze(1).permute(0, 3, 1, 2)


def _make_pool_operator(average: bool) -> Callable[..., Tensor]:
    def run_pool(
        x: Tensor,
        *,
        kernel_shape: list[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: list[int] | None = None,
        pads: list[int] | None = None,
        storage_order: int = 0,
        strides: list[int] | None = None,
    ) -> Tensor:
        spatial_rank = len(kernel_shape)
        strides = strides or [1] * spatial_rank
        pads = _resolve_padding(x, kernel_shape, strides, pads, auto_pad)
        if pads[:spatial_rank] != pads[spatial_rank:] or set(dilations or [1]) != {1}:
            raise NotImplementedError(f"asymmetric padding and dilation are unsupported: {pads=}, {dilations=}")
        options = {"count_include_pad": bool(count_include_pad)} if average else {}
        function = getattr(functional, f"{'avg' if average else 'max'}_pool{spatial_rank}d")
        pooled: Tensor = function(x, kernel_shape, strides, pads[:spatial_rank], ceil_mode=bool(ceil_mode), **options)
        return pooled

    return run_pool


def _make_reduce_operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_reduction(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if noop_with_empty_axes and not _to_int_list(axes):
            return x
        return function(x, dim=_to_int_list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return run_reduction


def _compute_product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _run_slice(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    for entry, (start, end) in enumerate(zip(_to_int_list(starts), _to_int_list(ends), strict=True)):
        axis = (entry if axes is None else _to_int_list(axes)[entry]) % x.ndim
        step = 1 if steps is None else _to_int_list(steps)[entry]
        indices = range(x.shape[axis])[start:end:step]
        ascending = indices if step > 0 else indices[::-1]  # torch does not support a negative step.
        x = x[(slice(None),) * axis + (slice(ascending.start, ascending.stop, ascending.step),)]
        if step < 0:
            x = x.flip(axis)
    return x


# By Pad's mode: maps positions on an axis of length `size`, which may be out of range, to valid indices.
_PADDING_INDEX_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "edge": lambda positions, size: positions.clamp(0, size - 1),
    "reflect": lambda positions, size: ((positions + size - 1) % max(2 * size - 2, 1) - size + 1).abs(),
    "wrap": lambda positions, size: positions % size,
}


def _run_pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    padded_axes = _to_int_list(axes) or list(range(x.ndim))
    all_pads = [0, 0] * x.ndim
    for entry, axis in enumerate(padded_axes):
        all_pads[axis % x.ndim], all_pads[axis % x.ndim + x.ndim] = _to_int_list(pads)[entry :: len(padded_axes)]
    if mode == "constant":
        return functional.pad(x, _to_torch_padding(all_pads), value=0.0 if value is None else float(value))
    for axis in range(x.ndim):
        if all_pads[axis] or all_pads[axis + x.ndim]:
            size = x.shape[axis]
            positions = torch.arange(-all_pads[axis], size + all_pads[axis + x.ndim], device=x.device)
            x = x.index_select(axis, _PADDING_INDEX_FUNCTIONS[mode](positions, size))
    return x


def _run_concat(*xs: Tensor, axis: int) -> Tensor:
    if xs[0].ndim == 3 and axis == 1 and xs[0].stride(1) == 1:  # Preserve the channels-last format of _run_conv.
        return torch.cat([x.transpose(1, 2) for x in xs], 2).transpose(1, 2)
    return torch.cat(xs, axis)


def _run_gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """The indices get an extra axis, because torch copies a scalar index to the host, which synchronizes a GPU."""
    return x[(slice(None),) * (axis % x.ndim) + (indices.long()[None],)].squeeze(axis % x.ndim)


def _run_unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    rank = x.ndim + len(_to_int_list(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _to_int_list(axes)), x)


def _run_reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(_to_int_list(shape))]
    return x.reshape(sizes)


def _run_split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    return torch.split(x, _to_int_list(split) or -(-x.shape[axis] // (num_outputs or 1)), axis)


def _run_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def compute_scale_and_shift(
    scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: Any
) -> tuple[Tensor, Tensor]:
    """Return the per-channel affine map that equals a BatchNormalization with these inputs and attributes."""
    factor = scale * (variance + epsilon).rsqrt()
    return factor, bias - mean * factor


def run_scale_shift(x: Tensor, scale: Tensor, shift: Tensor, *, relu: bool = False) -> Tensor:
    """Apply `scale` and `shift`, both (channels,), to `x` (batch, channels, ...)."""
    shape = (-1,) + (1,) * (x.ndim - 2)
    y = torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape))
    return y.relu_() if relu else y


def _run_batch_norm(x: Tensor, *parameters: Tensor, **attributes: Any) -> Tensor:
    return run_scale_shift(x, *compute_scale_and_shift(*parameters, **attributes))


def _reorder_recurrent_weights(
    weight: Tensor, recurrence: Tensor, bias: Tensor | None, gate_order: list[int]
) -> list[Tensor]:
    """Return the weights in torch's order. `gate_order` holds the ONNX index of each of torch's gates."""
    bias = weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias
    tensors: list[Tensor] = []
    for direction in range(len(weight)):
        tensors += [weight[direction], recurrence[direction], *bias[direction].chunk(2)]
    return [torch.cat([tensor.chunk(len(gate_order))[gate] for gate in gate_order]) for tensor in tensors]


def _run_lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
) -> tuple[Tensor, Tensor, Tensor]:
    if direction == "reverse" or lengths is not None:
        raise NotImplementedError("direction='reverse' and sequence_lens are unsupported")
    direction_count = len(weight)
    weights = _reorder_recurrent_weights(weight, recurrence, bias, gate_order=[0, 2, 3, 1])
    zeros = x.new_zeros(direction_count, x.shape[1], hidden_size)
    state = [zeros if initial is None else initial for initial in (hidden, cell)]
    # cuDNN saves the activations for the backward pass only in training mode. Dropout is 0.
    y, hidden, cell = torch.lstm(x, state, weights, True, 1, 0.0, True, direction_count == 2, False)
    return y.unflatten(2, (direction_count, hidden_size)).transpose(1, 2), hidden, cell


def _run_gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: None = None,
    hidden: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
    linear_before_reset: int = 0,
) -> tuple[Tensor, Tensor]:
    if direction == "reverse" or lengths is not None or not linear_before_reset:
        raise NotImplementedError("direction='reverse', sequence_lens and linear_before_reset=0 are unsupported")
    weights = _reorder_recurrent_weights(weight, recurrence, bias, gate_order=[1, 0, 2])
    hidden = x.new_zeros(len(weight), x.shape[1], hidden_size) if hidden is None else hidden
    y, hidden = torch.gru(x, hidden, weights, True, 1, 0.0, True, len(weight) == 2, False)
    return y.unflatten(2, (len(weight), hidden_size)).transpose(1, 2), hidden


def _run_stft(
    x: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    frame_length = _to_int_list(length)[0] if window is None else len(window)
    frames = x.reshape(x.shape[:2]).float().unfold(1, frame_length, int(hop))
    if window is not None:
        frames = frames * window
    transform = torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(frames))


def _run_cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    numpy_dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    return x.to(torch.from_numpy(np.zeros(0, numpy_dtype)).dtype)


def _run_constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(_to_int_list(shape))


def _get_spatial_axes(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


# Operators that torch implements under the lowercase name.
_DIRECT_OPERATORS = "Abs Ceil Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Pow Reciprocal Relu"
_DIRECT_OPERATORS += " Sigmoid Sign Sin Sqrt Sub Tanh Where"

OPERATORS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    **{name: getattr(torch, name.lower()) for name in _DIRECT_OPERATORS.split()},
    "Add": lambda a, b, relu=False: torch.add(a, b).relu_() if relu else torch.add(a, b),
    "And": operator.and_,
    "AveragePool": _make_pool_operator(average=True),
    "BatchNormalization": _run_batch_norm,
    "Cast": _run_cast,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Clip": lambda x, min=None, max=None: x if min is None and max is None else x.clamp(min, max),
    "Concat": _run_concat,
    "ConstantOfShape": _run_constant_of_shape,
    "Conv": _run_conv,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Dropout": lambda x, *_, **__: x,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, _to_int_list(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _run_gather,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _run_gemm,
    "GlobalAveragePool": lambda x: x.mean(_get_spatial_axes(x), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(_get_spatial_axes(x), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "GRU": _run_gru,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "IsNaN": torch.isnan,
    "LayerNormalization": lambda x, scale, bias=None, axis=-1, epsilon=1e-5, stash_type=1: functional.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "LSTM": _run_lstm,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "MaxPool": _make_pool_operator(average=False),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": functional.mish,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Not": torch.logical_not,
    "Or": operator.or_,
    "Pad": _run_pad,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item(), dtype=start.dtype),
    "ReduceL2": _make_reduce_operator(torch.linalg.vector_norm),
    "ReduceMax": _make_reduce_operator(torch.amax),
    "ReduceMean": _make_reduce_operator(torch.mean),
    "ReduceMin": _make_reduce_operator(torch.amin),
    "ReduceProd": _make_reduce_operator(_compute_product),
    "ReduceSum": _make_reduce_operator(torch.sum),
    "ReduceSumSquare": _make_reduce_operator(lambda x, **axes: x.square().sum(**axes)),
    "Reshape": _run_reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _run_slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _run_split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_to_int_list(axes)),
    "STFT": _run_stft,
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tile": lambda x, repeats: x.repeat(_to_int_list(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _run_unsqueeze,
}
