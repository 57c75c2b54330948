"""The complete voice conversion network.

encoders/conv_bank/checkpoints.py maps the attribute names of this module and its submodules to the weight files' keys.
"""

from torch import Tensor, nn

from streamguard.encoders.conv_bank.config import ConverterConfig
from streamguard.encoders.conv_bank.network import ConvBankEncoder
from streamguard.encoders.features.log_mel import LogMel
from streamguard.research.conversion import adain_vc, vqmivc
from streamguard.research.conversion.harmonics import HarmonicLayer

_GE2E_EMBEDDING_SIZE, _PROJECTED_SIZE = 256, 96


class _GE2EProjection(nn.Module):
    """Maps unit-norm GE2E embeddings to the decoder's speaker embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(_GE2E_EMBEDDING_SIZE, _GE2E_EMBEDDING_SIZE)
        self.output_layer = nn.Linear(_GE2E_EMBEDDING_SIZE, _PROJECTED_SIZE)

    def forward(self, embeddings: Tensor) -> Tensor:
        hidden = self.hidden_layer(embeddings * _GE2E_EMBEDDING_SIZE**0.5).relu()
        return self.output_layer(hidden)  # type: ignore[no-any-return]


class ConverterNetwork(nn.Module):
    """H (`mel`), Es (`speaker_encoder`), Ec (`content_encoder`) and the decoder of the Voice Guard paper's Figure 2.

    `speaker_encoder` takes log mels, or unit-norm GE2E embeddings if `config.speaker` is None.
    """

    def __init__(self, config: ConverterConfig) -> None:
        super().__init__()
        bin_count = config.mel.bins
        speaker_size = config.speaker.output_size if config.speaker else _PROJECTED_SIZE
        self.config = config
        self.mel = LogMel(config.mel)
        self.speaker_encoder = ConvBankEncoder(bin_count, config.speaker) if config.speaker else _GE2EProjection()
        self.harmonics = HarmonicLayer(self.mel, speaker_size) if config.harmonics else None
        self.content_encoder: nn.Module
        self.decoder: nn.Module
        if config.quantizer:
            self.content_encoder = vqmivc.ContentEncoder(bin_count, config.quantizer)
            self.decoder = vqmivc.Decoder(bin_count, config.quantizer, speaker_size)
        else:
            assert config.content
            self.content_encoder = adain_vc.ContentEncoder(bin_count, config.content)
            self.decoder = adain_vc.Decoder(bin_count, config.content, config.decoder_width, speaker_size)

    def decode_mels(self, content: Tensor, f0_contour: Tensor, speaker_embedding: Tensor) -> Tensor:
        """Return log mels (batch, frames, bins).

        Args:
            content: The output of `content_encoder`.
            f0_contour: Normalized log F0 (batch, frames) of the same source speech; 0 in unvoiced frames.
            speaker_embedding: The output of `speaker_encoder`, (batch, size).
        """
        mels: Tensor = self.decoder(content, speaker_embedding)[:, : f0_contour.shape[1]]
        if self.harmonics is None:
            return mels
        f0_contour = f0_contour[:, : mels.shape[1]]
        log_pitch = self.harmonics.predict_log_pitch(f0_contour, speaker_embedding)
        return self.harmonics(mels, speaker_embedding, log_pitch, f0_contour != 0)  # type: ignore[no-any-return]
