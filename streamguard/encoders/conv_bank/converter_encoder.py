"""The speaker encoder of a voice conversion model, together with its front end."""

from pathlib import Path

from torch import Tensor, nn

from streamguard.encoders.conv_bank.checkpoints import load_frozen_weights, read_converter_checkpoint
from streamguard.encoders.conv_bank.network import ConvBankEncoder
from streamguard.encoders.features.log_mel import LogMel


class ConverterEncoder(nn.Module):
    """Maps 16 kHz waveforms (batch, samples) to embeddings, with the frozen weights of the converter at `path`."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        config, state_dict = read_converter_checkpoint(path)
        assert config.speaker
        self.mel = LogMel(config.mel)
        self.speaker_encoder = ConvBankEncoder(config.mel.bins, config.speaker)
        load_frozen_weights(self, state_dict)

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.speaker_encoder(self.mel(waveforms))  # type: ignore[no-any-return]
