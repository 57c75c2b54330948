"""Small layers with random weights that trigger the graph rewrites."""

from torch import nn
from torch.nn import functional


def make_batch_norm(channel_count):
    """Return a batch norm with a zero scale and scales of both signs."""
    layer = nn.BatchNorm1d(channel_count).requires_grad_(False)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        tensor.normal_()
    layer.running_var.uniform_(0.5, 2)
    layer.weight[0] = 0
    return layer


class ContextMask(nn.Module):
    """CAM++'s context-aware mask. `kernel_size` > 1 makes the gate depend on adjacent frames."""

    def __init__(self, kernel_size=1):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv1d(6, 4, kernel_size, padding="same"), nn.ReLU(), nn.Conv1d(4, 6, 1))

    def forward(self, x):
        pooled = functional.avg_pool1d(x, 5, ceil_mode=True)
        repeated = pooled.unsqueeze(-1).expand(*pooled.shape, 5).reshape(*pooled.shape[:2], -1)[..., : x.shape[-1]]
        return x * self.gate(x.mean(-1, keepdim=True) + repeated).sigmoid()


def make_preactivated_convs():
    return nn.Sequential(
        *(make_batch_norm(6), nn.ReLU(), nn.Conv1d(6, 8, 1), nn.ReLU()),
        *(make_batch_norm(8), nn.ReLU(), nn.Conv1d(8, 4, 1, bias=False)),
    )
