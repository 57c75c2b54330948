"""Evaluation of a frozen `nn.LSTM`. torch's CPU backward pass always computes the weight gradients too."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from streamguard.encoders.lstm_kernels import run_backward, run_forward


def compute_final_state(lstm: nn.LSTM, sequences: Tensor) -> Tensor:
    """Return the last layer's output (batch, hidden_size) for the last step of `sequences` (batch, steps, features).

    Args:
        lstm: Unidirectional and batch-first, with biases, without dropout, and with a multiple of 4 as hidden size.
    """
    if not _can_use_kernels(lstm, sequences):
        return lstm(sequences)[1][0][-1]  # type: ignore[no-any-return]
    outputs = sequences.transpose(0, 1)
    for weights in lstm.all_weights:
        outputs = _FrozenLayer.apply(outputs, *weights)  # type: ignore[no-untyped-call]
    return outputs[-1]


def _can_use_kernels(lstm: nn.LSTM, sequences: Tensor) -> bool:
    """The kernels use one thread and float32. With more threads or bfloat16, torch has more arithmetic throughput."""
    is_single_core = sequences.is_cpu and torch.get_num_threads() == 1
    is_float32 = sequences.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_frozen = not any(parameter.requires_grad for parameter in lstm.parameters())
    return is_single_core and is_float32 and is_frozen and sequences.requires_grad


class _FrozenLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, *weights: Tensor) -> Tensor:
        input_weight, recurrent_weight, input_bias, recurrent_bias = weights
        step_count, batch_size, _ = inputs.shape
        gates = nn.functional.linear(inputs.contiguous(), input_weight, input_bias + recurrent_bias)
        cells = inputs.new_zeros(step_count + 1, batch_size, recurrent_weight.shape[1])
        hidden = torch.empty_like(cells[1:])
        run_forward(gates.numpy(), recurrent_weight.numpy(), cells.numpy(), hidden.numpy())
        context.save_for_backward(gates, cells, input_weight, recurrent_weight)
        return hidden

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gates, cells, input_weight, recurrent_weight = context.saved_tensors
        hidden_gradient = gradient.clone(memory_format=torch.contiguous_format)
        gate_gradient = torch.empty_like(gates)
        arguments = (gates, recurrent_weight.T.contiguous(), cells, hidden_gradient, gate_gradient)
        run_backward(*(tensor.numpy() for tensor in arguments))
        return gate_gradient @ input_weight, None, None, None, None
