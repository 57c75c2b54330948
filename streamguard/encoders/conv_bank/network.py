"""The speaker encoder that AdaIN-VC (Chou et al., 2019) and VQMIVC (Wang et al., 2021) share, and its layers.

All features have the shape (batch, frames, channels), the layout in which CPU convolutions are fastest.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from streamguard.encoders.conv_bank.config import ConvBankConfig

KERNEL_SIZE = 5
_MAX_BANK_KERNEL_SIZE = 8
_DENSE_BLOCK_COUNT = 6


def to_channels_last_2d(features: Tensor) -> Tensor:
    """Return a (batch, channels, 1, frames) view. torch has no channels-last format for 1-D operations."""
    return features.transpose(1, 2).unsqueeze(2)


def from_channels_last_2d(features: Tensor) -> Tensor:
    """Return a (batch, frames, channels) view of `features` (batch, channels, 1, frames)."""
    return features.squeeze(2).transpose(1, 2)


def apply_instance_norm(features: Tensor) -> Tensor:
    """Normalize each channel to zero mean and unit variance over time."""
    centered = features - features.mean(dim=1, keepdim=True)  # torch's instance_norm is 10x slower in this layout.
    variance = (centered * centered).mean(dim=1, keepdim=True)
    return centered * (variance + 1e-5).rsqrt()


class ChannelsLastConv1d(nn.Conv1d):
    """`nn.Conv1d` with zero padding for features of shape (batch, frames, channels)."""

    def forward(self, features: Tensor) -> Tensor:
        stride, padding = (1, self.stride[0]), (0, int(self.padding[0]))
        output = functional.conv2d(to_channels_last_2d(features), self.weight.unsqueeze(2), self.bias, stride, padding)
        return from_channels_last_2d(output)


class ReflectionPaddedConv1d(ChannelsLastConv1d):
    """Pads by reflection, so that a stride of 1 preserves the frame count."""

    def forward(self, features: Tensor) -> Tensor:
        left_length, right_length = self.kernel_size[0] // 2, (self.kernel_size[0] - 1) // 2
        if left_length:
            left_padding = features[:, 1 : left_length + 1].flip(1)
            right_padding = [features[:, -right_length - 1 : -1].flip(1)] if right_length else []
            features = torch.cat([left_padding, features, *right_padding], dim=1)
        return super().forward(features)


class ConvBankBackbone(nn.Module):
    """The convolution bank and the residual blocks, from mels (batch, frames, bins) to `config.width` channels.

    With `instance_norm`, which removes speaker information, this is the backbone of AdaIN-VC's content encoder.
    """

    def __init__(self, bins: int, config: ConvBankConfig, *, instance_norm: bool) -> None:
        super().__init__()
        self._strides, self._instance_norm = config.strides, instance_norm
        width = config.width
        self.conv_bank = nn.ModuleList(
            ReflectionPaddedConv1d(bins, config.bank_width, kernel_size)
            for kernel_size in range(1, _MAX_BANK_KERNEL_SIZE + 1)
        )
        self.input_conv = ChannelsLastConv1d(bins + _MAX_BANK_KERNEL_SIZE * config.bank_width, width, 1)
        self.first_convs = nn.ModuleList(ReflectionPaddedConv1d(width, width, KERNEL_SIZE) for _ in config.strides)
        self.second_convs = nn.ModuleList(
            ReflectionPaddedConv1d(width, width, KERNEL_SIZE, stride) for stride in config.strides
        )

    def forward(self, mels: Tensor) -> Tensor:
        bank_outputs = [conv(mels).relu() for conv in self.conv_bank]
        features = torch.cat([*bank_outputs, mels.to(bank_outputs[0].dtype)], dim=2)
        features = self._apply_activation(self.input_conv(features))
        for first_conv, second_conv, stride in zip(self.first_convs, self.second_convs, self._strides, strict=True):
            residual = self._apply_activation(first_conv(features))
            residual = self._apply_activation(second_conv(residual))
            if stride > 1:
                pooled = functional.avg_pool2d(to_channels_last_2d(features), (1, stride), ceil_mode=True)
                features = from_channels_last_2d(pooled)
            features = features + residual
        return features

    def _apply_activation(self, features: Tensor) -> Tensor:
        return (apply_instance_norm(features) if self._instance_norm else features).relu()


class ConvBankEncoder(nn.Module):
    """Maps standardized log mels (batch, frames, bins) to embeddings (batch, `config.output_size`)."""

    def __init__(self, bins: int, config: ConvBankConfig) -> None:
        super().__init__()
        self.backbone = ConvBankBackbone(bins, config, instance_norm=False)
        self.first_linears = nn.ModuleList(nn.Linear(config.width, config.width) for _ in range(_DENSE_BLOCK_COUNT))
        self.second_linears = nn.ModuleList(nn.Linear(config.width, config.width) for _ in range(_DENSE_BLOCK_COUNT))
        self.output_layer = nn.Linear(config.width, config.output_size)

    def forward(self, mels: Tensor) -> Tensor:
        pooled = self.backbone(mels).mean(dim=1)
        for first_linear, second_linear in zip(self.first_linears, self.second_linears, strict=True):
            pooled = pooled + second_linear(first_linear(pooled).relu()).relu()
        return self.output_layer(pooled)  # type: ignore[no-any-return]
