"""The Muon optimizer (Jordan et al., 2024), which converges further than Adam in a few hundred steps.

`torch.optim.Muon` always computes in bfloat16, which is many times slower on a CPU without native support for it.
"""

from collections.abc import Callable
from typing import overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from streamguard.runtime.torch_device import autocast_bf16

_NEWTON_SCHULZ_STEPS = 5
_UPDATE_RMS = 0.2  # Typical of AdamW, so that the two can share a learning rate.


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates for matrices, and L2-normalized updates for vectors.

    Args:
        params: Parameters or parameter groups. A tensor with more than two dimensions is flattened to a matrix.
        lr: Learning rate.
        momentum: Decay of the gradient's moving average, in [0, 1).
        weight_decay: Decoupled weight decay, applied before each update.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        if lr < 0:
            raise ValueError(f"lr must not be negative, got {lr}")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be in [0, 1), got {momentum}")
        if weight_decay < 0:
            raise ValueError(f"weight_decay must not be negative, got {weight_decay}")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def get_momentum_buffer(self, parameter: Tensor) -> Tensor:
        """Return the moving average of `parameter`'s gradient, which is created as zeros on first use."""
        state: dict[str, Tensor] = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. Return the result of `closure`, which is called first."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                self._update_parameter(parameter, group["lr"], group["momentum"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update_parameter(self, parameter: Tensor, lr: float, momentum: float, weight_decay: float) -> None:
        if parameter.grad is None:
            return
        if weight_decay:
            parameter *= 1 - lr * weight_decay
        momentum_buffer = self.get_momentum_buffer(parameter)
        momentum_buffer.lerp_(parameter.grad, 1 - momentum)
        update = parameter.grad.lerp(momentum_buffer, momentum)
        update = update / (update.norm() + 1e-20)
        if update.ndim > 1:
            update = _orthogonalize_matrix(update.flatten(1))
        step_size = lr * _UPDATE_RMS * max(update.shape) ** 0.5
        parameter -= step_size * update.reshape(parameter.shape)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Bring every singular value of `matrix`, whose norm is at most 1, near 1 by Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if is_tall else matrix  # Keeps the Gram matrix small.
    with autocast_bf16(matrix.device):
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = matrix @ matrix.T
            matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix.T if is_tall else matrix
