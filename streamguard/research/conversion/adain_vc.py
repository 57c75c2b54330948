"""AdaIN-VC (Chou et al., 2019): instance normalization removes the speaker, and its adaptive form applies another."""

from torch import Tensor, nn

from streamguard.encoders.conv_bank.config import ConvBankConfig
from streamguard.encoders.conv_bank.network import (
    KERNEL_SIZE,
    ChannelsLastConv1d,
    ConvBankBackbone,
    ReflectionPaddedConv1d,
    apply_instance_norm,
)


class ContentEncoder(nn.Module):
    """Variational encoder from log mels (batch, frames, bins) to content (batch, strided frames, size)."""

    def __init__(self, bin_count: int, config: ConvBankConfig) -> None:
        super().__init__()
        self.backbone = ConvBankBackbone(bin_count, config, instance_norm=True)
        self.mean = ChannelsLastConv1d(config.width, config.output_size, 1)
        self.log_variance = ChannelsLastConv1d(config.width, config.output_size, 1)

    def compute_posterior(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of the content's Gaussian posterior."""
        features = self.backbone(mels)
        return self.mean(features), self.log_variance(features)

    def forward(self, mels: Tensor, f0_contour: Tensor) -> Tensor:
        """Return the posterior mean. `f0_contour` is unused: it keeps the signature equal to VQMIVC's."""
        return self.compute_posterior(mels)[0]


class Decoder(nn.Module):
    """Upsampling residual decoder, conditioned on the speaker embedding by adaptive instance normalization."""

    def __init__(self, bin_count: int, content_config: ConvBankConfig, width: int, speaker_size: int) -> None:
        super().__init__()
        self._upsampling_factors = factors = content_config.strides[::-1]
        self.input_conv = ChannelsLastConv1d(content_config.output_size, width, 1)
        self.first_convs = nn.ModuleList(ReflectionPaddedConv1d(width, width, KERNEL_SIZE) for _ in factors)
        self.second_convs = nn.ModuleList(
            ReflectionPaddedConv1d(width, width * factor, KERNEL_SIZE) for factor in factors
        )
        self.adain_projections = nn.ModuleList(nn.Linear(speaker_size, 2 * width) for _ in range(2 * len(factors)))
        self.output_layer = ChannelsLastConv1d(width, bin_count, 1)

    def forward(self, content: Tensor, speaker_embedding: Tensor) -> Tensor:
        """Decode `content` (batch, strided frames, size) to log mels (batch, frames, bins)."""
        features = apply_instance_norm(self.input_conv(content)).relu()
        for block_index, factor in enumerate(self._upsampling_factors):
            residual = self.first_convs[block_index](features)
            residual = self._apply_adain(residual, speaker_embedding, 2 * block_index)
            residual = self.second_convs[block_index](residual)
            if factor > 1:  # Pixel shuffle: adjacent channels become adjacent frames.
                residual = residual.unflatten(2, (-1, factor)).transpose(2, 3).flatten(1, 2).contiguous()
                features = features.repeat_interleave(factor, dim=1)
            features = features + self._apply_adain(residual, speaker_embedding, 2 * block_index + 1)
        return self.output_layer(features)  # type: ignore[no-any-return]

    def _apply_adain(self, features: Tensor, speaker_embedding: Tensor, layer_index: int) -> Tensor:
        mean, std = self.adain_projections[layer_index](speaker_embedding)[:, None].chunk(2, dim=2)
        return mean.addcmul(apply_instance_norm(features), std).relu()  # type: ignore[no-any-return]
