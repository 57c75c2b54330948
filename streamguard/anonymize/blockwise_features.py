"""Runs the convolutional front end of wav2vec2, HuBERT or WavLM in blocks, with the same result as one pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_BLOCK_FRAMES = 50  # The first layer's output then takes 7 MB, against 210 MB for a whole chunk.


class BlockwiseFeatureEncoder(nn.Module):
    """Replaces a transformers model's `feature_extractor`, for one waveform at a time.

    Args:
        layers: Its `conv_layers`. Only the first may normalize over time, with a `GroupNorm`.
    """

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers
        self._hop_length = self._receptive_length = 1
        for layer in layers:
            self._receptive_length += (layer.conv.kernel_size[0] - 1) * self._hop_length
            self._hop_length *= layer.conv.stride[0]

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map `waveforms` (1, samples) to features (1, channels, frames)."""
        first_layer, *other_layers = self.layers
        if isinstance(getattr(first_layer, "layer_norm", None), nn.GroupNorm):
            first_layer = _fold_group_norm(first_layer, waveforms[0])
        block_hop = _BLOCK_FRAMES * self._hop_length
        block_length = block_hop - self._hop_length + self._receptive_length
        blocks = []
        for start in range(0, waveforms.shape[1] - self._receptive_length + 1, block_hop):
            features = waveforms[:, None, start : start + block_length]
            for layer in (first_layer, *other_layers):
                features = layer(features)
            blocks.append(features)
        return torch.cat(blocks, dim=2)


def _fold_group_norm(layer: Any, waveform: Tensor) -> Any:
    """Return `layer` as a function that normalizes any block with the statistics of the whole `waveform`.

    The convolution is linear, so each channel's mean and variance follow from those of its input windows.
    """
    convolution, norm = layer.conv, layer.layer_norm
    windows = waveform.float().unfold(0, convolution.kernel_size[0], convolution.stride[0])
    filters = convolution.weight[:, 0].float()
    variances = (filters @ windows.T.cov(correction=0) * filters).sum(dim=1)
    scaled_filters = filters * (norm.weight * (variances.clamp(min=0) + norm.eps).rsqrt())[:, None]
    weight = scaled_filters[:, None].to(waveform.dtype)
    bias = (norm.bias - scaled_filters @ windows.mean(dim=0)).to(waveform.dtype)
    return lambda block: layer.activation(functional.conv1d(block, weight, bias, convolution.stride))
