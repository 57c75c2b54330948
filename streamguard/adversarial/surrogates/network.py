"""The architecture of the surrogates: a small ResNet, ECAPA or TDNN speaker encoder, or a hybrid of them."""

from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import Field
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from streamguard.adversarial.weight_keys import convert_from_stored_keys, convert_to_stored_keys
from streamguard.config.yaml_loader import Settings
from streamguard.runtime.atomic_write import write_atomically

MEL_BIN_COUNT, EMBEDDING_SIZE = 80, 128
_STEM_CHANNELS, _ATTENTION_SIZE = 16, 64
_CONFIG_METADATA_KEY = "layout"


class SurrogateConfig(Settings):
    """A surrogate's architecture, which its weight file stores as metadata."""

    # For each 2-D residual block: its channel count, frequency stride and time stride.
    residual_blocks: Annotated[tuple[tuple[int, int, int], ...], Field(alias="planes")] = ()
    width: int = 0  # The channel count of the 1-D blocks that follow.
    dilations: tuple[int, ...] = ()  # One for each 1-D block.
    ecapa: bool = False  # Adds squeeze-excitation, multi-layer feature aggregation and attentive pooling.


def _make_conv_bn(
    input_channels: int, output_channels: int, kernel_size: int, stride: tuple[int, int] = (1, 1)
) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels))


def _make_tdnn_layer(
    input_channels: int, output_channels: int, kernel_size: int = 1, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution over time. It is a `Conv2d` so that it can use the faster channels-last memory format."""
    padding = (0, dilation * (kernel_size // 2))
    convolution = nn.Conv2d(
        input_channels, output_channels, (1, kernel_size), (1, stride), padding, (1, dilation), bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.SiLU())


class _ResidualBlock(nn.Module):
    def __init__(self, input_channels: int, output_channels: int, stride: tuple[int, int]) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _make_conv_bn(input_channels, output_channels, 3, stride),
            nn.SiLU(),
            _make_conv_bn(output_channels, output_channels, 3),
        )
        preserves_shape = input_channels == output_channels and stride == (1, 1)
        self.shortcut = nn.Identity() if preserves_shape else _make_conv_bn(input_channels, output_channels, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.silu(self.residual(features) + self.shortcut(features))


class _SqueezeExcitationBlock(nn.Module):
    """ECAPA's SE-Res2Block (Desplanques et al., 2020), with one bottleneck convolution instead of its eight."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        bottleneck_width = width // 2
        self.residual = nn.Sequential(
            _make_tdnn_layer(width, bottleneck_width),
            _make_tdnn_layer(bottleneck_width, bottleneck_width, kernel_size=3, dilation=dilation),
            _make_tdnn_layer(bottleneck_width, width),
        )
        self.squeeze_excitation = nn.Sequential(
            nn.Linear(width, width // 4), nn.SiLU(), nn.Linear(width // 4, width), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.residual(features)
        channel_scales: Tensor = self.squeeze_excitation(residual.mean(dim=(2, 3)))
        return features + residual * channel_scales[:, :, None, None]


class SurrogateEncoder(nn.Module):
    """Maps mean-normalized log filter banks (batch, frames, MEL_BIN_COUNT) to embeddings (batch, EMBEDDING_SIZE)."""

    def __init__(self, config: SurrogateConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.resnet = nn.Sequential()
        if config.residual_blocks:
            self.resnet.extend([_make_conv_bn(1, _STEM_CHANNELS, 5, (1, 2)), nn.SiLU()])
            channel_count, bin_count = _STEM_CHANNELS, MEL_BIN_COUNT
            for output_channels, frequency_stride, time_stride in config.residual_blocks:
                self.resnet.append(_ResidualBlock(channel_count, output_channels, (frequency_stride, time_stride)))
                channel_count, bin_count = output_channels, bin_count // frequency_stride
            self.input_conv = _make_tdnn_layer(channel_count * bin_count, width)
        else:
            self.input_conv = _make_tdnn_layer(MEL_BIN_COUNT, width, kernel_size=5, stride=2)

        self.blocks = nn.ModuleList(
            _SqueezeExcitationBlock(width, dilation)
            if config.ecapa
            else _make_tdnn_layer(width, width, kernel_size=3, dilation=dilation)
            for dilation in config.dilations
        )
        self._aggregated_block_count = len(config.dilations) if config.ecapa else 1
        self.frame_feature_size = feature_size = 2 * width
        self.aggregation_conv = _make_tdnn_layer(self._aggregated_block_count * width, feature_size)
        # Initialized even if unused, so that a training seed gives the same weights to the layers that follow.
        attention = nn.Linear(feature_size, _ATTENTION_SIZE), nn.Tanh(), nn.Linear(_ATTENTION_SIZE, feature_size)
        self.attention = nn.Sequential(*attention) if config.ecapa else None
        self.embedding = nn.Sequential(
            nn.BatchNorm1d(2 * feature_size),
            nn.Linear(2 * feature_size, EMBEDDING_SIZE),
            nn.BatchNorm1d(EMBEDDING_SIZE),
        )

    @classmethod
    def from_weights(cls, path: Path) -> Self:
        """Return the frozen network of the file `path`, with each batch norm fused into its convolution."""
        with safe_open(path, "pt") as file:
            config = SurrogateConfig.model_validate_json(file.metadata()[_CONFIG_METADATA_KEY])
        with torch.random.fork_rng([]):
            network = cls(config).eval()
        network.load_weights(path)
        for module in network.modules():
            if isinstance(module, nn.Sequential) and len(module) and isinstance(convolution := module[0], nn.Conv2d):
                batch_norm = module[1]
                assert isinstance(batch_norm, nn.BatchNorm2d)
                module[0], module[1] = nn.utils.fuse_conv_bn_eval(convolution, batch_norm), nn.Identity()
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network.requires_grad_(False)

    def load_weights(self, path: Path) -> None:
        """Load the safetensors file `path` into this unfused network, which must have the file's architecture."""
        self.load_state_dict(convert_from_stored_keys("surrogate", load_file(path)))

    def save_weights(self, path: Path) -> None:
        """Write this unfused network and its config to `path`. Matrices and kernels are stored in half precision."""
        state = {
            key: (tensor.half() if tensor.ndim > 1 else tensor).contiguous().cpu()
            for key, tensor in self.state_dict().items()
        }
        metadata = {_CONFIG_METADATA_KEY: self.config.model_dump_json()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(convert_to_stored_keys("surrogate", state), metadata))

    def encode_frames(self, features: Tensor) -> Tensor:
        """Return the frame-level features (batch, subsampled frames, frame_feature_size) of the filter banks."""
        feature_maps = self.resnet(features.transpose(1, 2)[:, None])
        flattened = feature_maps.flatten(1, 2)[:, :, None].contiguous(memory_format=torch.channels_last)
        block_outputs = [self.input_conv(flattened)]
        for block in self.blocks:
            block_outputs.append(block(block_outputs[-1]))
        aggregated: Tensor = self.aggregation_conv(torch.cat(block_outputs[-self._aggregated_block_count :], dim=1))
        return aggregated[:, :, 0].transpose(1, 2)

    def pool_frames(self, frame_features: Tensor) -> Tensor:
        """Return the embeddings (batch, EMBEDDING_SIZE) of `encode_frames`' result, by statistics pooling."""
        moments = frame_features.float(), frame_features.float().square()
        if self.attention:
            weights = self.attention(frame_features).float().softmax(dim=1)
            mean, mean_square = ((weights * moment).sum(dim=1) for moment in moments)
        else:
            mean, mean_square = (moment.mean(dim=1) for moment in moments)
        std = ((mean_square - mean.square()).relu() + 1e-4).sqrt()
        embeddings: Tensor = self.embedding(torch.cat([mean, std], dim=1))
        return embeddings

    def forward(self, features: Tensor) -> Tensor:
        return self.pool_frames(self.encode_frames(features))
