"""VQMIVC (Wang et al., 2021): an LSTM decoder of vector-quantized content, an F0 contour and a speaker embedding.

The contrastive and mutual-information losses are used only in training, and are in bench/recipes/converters/.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from streamguard.encoders.conv_bank.config import QuantizerConfig
from streamguard.encoders.conv_bank.network import KERNEL_SIZE, ChannelsLastConv1d


class ContentEncoder(nn.Module):
    """Encodes log mels (batch, frames, bins) as codebook vectors at half the frame rate."""

    codebook: Tensor

    def __init__(self, bin_count: int, config: QuantizerConfig) -> None:
        super().__init__()
        self.downsample = ChannelsLastConv1d(bin_count, config.width, 4, stride=2, padding=1, bias=False)
        self.layers = nn.Sequential()
        for is_last in (False, False, False, False, True):
            projection = nn.Linear(config.width, config.code_size if is_last else config.width, bias=is_last)
            self.layers.extend([nn.LayerNorm(config.width), nn.ReLU(), projection])
        self.register_buffer("codebook", torch.zeros(config.code_count, config.code_size))

    def encode_continuous(self, mels: Tensor) -> Tensor:
        """Return the features before quantization, (batch, frames // 2, code_size)."""
        return self.layers(self.downsample(mels)).float()  # type: ignore[no-any-return]

    def find_nearest_codes(self, features: Tensor) -> Tensor:
        """Return the index (batch, frames // 2) of the codebook vector nearest to each of `features`."""
        with torch.autocast(features.device.type, enabled=False):
            return (self.codebook.square().sum(dim=1) - 2 * features @ self.codebook.T).argmin(dim=2)

    @staticmethod
    def append_pitch(quantized: Tensor, f0_contour: Tensor) -> Tensor:
        """Upsample `quantized` to the mel frame rate and append `f0_contour` (batch, frames) as the last channel."""
        upsampled = quantized.repeat_interleave(2, dim=1)
        return torch.cat([upsampled, f0_contour[:, : upsampled.shape[1], None]], dim=2)

    def forward(self, mels: Tensor, f0_contour: Tensor) -> Tensor:
        """Return the quantized content with the F0 channel, (batch, frames, code_size + 1)."""
        code_indices = self.find_nearest_codes(self.encode_continuous(mels))
        return self.append_pitch(self.codebook[code_indices], f0_contour)


class _ConvBatchNorm(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.convolution = ChannelsLastConv1d(in_channels, out_channels, KERNEL_SIZE, padding=KERNEL_SIZE // 2)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, features: Tensor) -> Tensor:
        normalized: Tensor = self.norm(self.convolution(features).flatten(0, 1))
        return normalized.unflatten(0, features.shape[:2])  # type: ignore[no-any-return]


class Decoder(nn.Module):
    """LSTM decoder with a residual convolutional postnet."""

    def __init__(self, bin_count: int, config: QuantizerConfig, speaker_size: int) -> None:
        super().__init__()
        first_width, second_width, postnet_width = config.decoder_widths
        postnet_channels = [bin_count, *[postnet_width] * 4, bin_count]
        self.first_lstm = nn.LSTM(config.code_size + 1 + speaker_size, first_width, batch_first=True)
        self.conv_blocks = nn.ModuleList(_ConvBatchNorm(first_width, first_width) for _ in range(3))
        self.second_lstm = nn.LSTM(first_width, second_width, num_layers=2, batch_first=True)
        self.output_layer = nn.Linear(second_width, bin_count)
        self.postnet = nn.ModuleList(_ConvBatchNorm(*channels) for channels in pairwise(postnet_channels))

    def forward(self, content: Tensor, speaker_embedding: Tensor) -> Tensor:
        """Decode `content` (batch, frames, code_size + 1) to log mels (batch, frames, bins)."""
        speaker_frames = speaker_embedding[:, None].expand(-1, content.shape[1], -1)
        features = self.first_lstm(torch.cat([content, speaker_frames], dim=2))[0]
        for block in self.conv_blocks:
            features = block(features).relu()
        coarse_mels = self.output_layer(self.second_lstm(features)[0])
        residual = coarse_mels
        for layer_index, layer in enumerate(self.postnet):
            residual = layer(residual.tanh() if layer_index else residual)
        return coarse_mels + residual  # type: ignore[no-any-return]
