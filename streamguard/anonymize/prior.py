"""FreeVC's information bottleneck and prior encoder (Li et al., 2023)."""

from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from streamguard.adversarial.weight_keys import convert_from_stored_keys, convert_to_stored_keys
from streamguard.anonymize.content import ContentFeatures
from streamguard.anonymize.piper_vits import LATENT_SIZE
from streamguard.config.system import BottleneckConfig
from streamguard.encoders.conv_bank.network import ChannelsLastConv1d
from streamguard.errors import PresetError
from streamguard.runtime.atomic_write import write_atomically

_MIN_LOG_PROBABILITY = -16  # Lower values carry more information about the speaker than about the words.
_CONFIG_METADATA_KEY = "bottleneck"


class _ResidualStack(nn.Module):
    """Pre-norm residual convolution blocks over (batch, frames, width)."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(ChannelsLastConv1d(width, width, 5, padding=2) for _ in range(block_count))
        self.pointwise_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(block_count))

    def forward(self, features: Tensor) -> Tensor:
        for convolution, pointwise_layer in zip(self.convolutions, self.pointwise_layers, strict=True):
            normalized = functional.layer_norm(features, features.shape[2:])
            features = features + pointwise_layer(functional.gelu(convolution(normalized)))
        return functional.layer_norm(features, features.shape[2:])


class PriorEncoder(nn.Module):
    """Predicts the mean of the VITS prior, in units of its standard deviation, from bottleneck features.

    The training target is the text encoder's mean for the same words, which does not depend on the speaker.

    Args:
        bottleneck: Selects the content features and sets the network's size.
        input_size: The size of a frame from `apply_bottleneck`.
    """

    codebook: Tensor  # (units, input_size). Empty if the features are not quantized.

    def __init__(self, bottleneck: BottleneckConfig, input_size: int) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.register_buffer("codebook", torch.zeros(bottleneck.units, input_size))
        self.input_layer = nn.Linear(input_size, bottleneck.width)
        self.blocks = _ResidualStack(bottleneck.width, bottleneck.blocks)
        self.output_layer = nn.Linear(bottleneck.width, 2 * LATENT_SIZE)

    @classmethod
    def from_weights(cls, bottleneck: BottleneckConfig, path: Path) -> Self:
        """Return the encoder of the safetensors file `path`, in evaluation mode.

        Raises:
            PresetError: If the file is unreadable, or was not trained for `bottleneck`.
        """
        try:
            state = convert_from_stored_keys("prior_encoder", load_file(path))
            with safe_open(path, "pt") as file:
                stored_config = (file.metadata() or {}).get(_CONFIG_METADATA_KEY)
        except (SafetensorError, OSError) as error:
            raise PresetError(f"cannot read a prior encoder from {path}: {error}") from error
        expected_config = bottleneck.model_dump_json()
        if stored_config != expected_config:
            raise PresetError(
                f"{path} was trained for another bottleneck: expected {expected_config}, found {stored_config}. "
                "Train weights for this system"
            )
        encoder = cls(bottleneck, state["codebook"].shape[1])
        encoder.load_state_dict(state)
        return encoder.eval()

    def save_weights(self, path: Path) -> None:
        """Write the weights in half precision, and the bottleneck's config, to the safetensors file `path`."""
        state = {key: tensor.half().cpu() for key, tensor in self.state_dict().items()}
        metadata = {_CONFIG_METADATA_KEY: self.bottleneck.model_dump_json()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(convert_to_stored_keys("prior_encoder", state), metadata))

    def apply_bottleneck(self, content: ContentFeatures) -> Tensor:
        """Return the only features of `content` that the network receives, (frames, input_size)."""
        if self.bottleneck.layers == "logits":
            log_probabilities = content.logits.float().log_softmax(dim=1).clamp(min=_MIN_LOG_PROBABILITY)
            return log_probabilities / -_MIN_LOG_PROBABILITY * 4 + 3  # Scaled to [-1, 3].
        layers = torch.stack([content.layers[index] for index in self.bottleneck.layers], dim=1).float()
        features = functional.layer_norm(layers, layers.shape[2:]).flatten(1)
        if not len(self.codebook):
            return features
        return self.codebook[torch.cdist(features, self.codebook).argmin(dim=1)]

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` (batch, frames, input_size) to means (batch, 2 * frames, LATENT_SIZE)."""
        frame_pairs: Tensor = self.output_layer(self.blocks(self.input_layer(features)))
        return frame_pairs.reshape(len(features), -1, LATENT_SIZE)
