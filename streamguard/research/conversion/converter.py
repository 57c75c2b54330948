"""Zero-shot voice conversion of waveforms with a `ConverterNetwork`."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.pitch import estimate_f0, normalize_log_f0
from streamguard.audio.preprocessing import trim_silence
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.conv_bank.checkpoints import load_frozen_weights, read_converter_checkpoint
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import load_encoder
from streamguard.research.conversion.network import ConverterNetwork
from streamguard.research.conversion.vocoder import invert_mels


class Converter:
    """A frozen voice conversion model. All waveforms are mono at 16 kHz.

    The stages are separate methods because the Voice Guard paper's attacks use the intermediate tensors.

    Args:
        checkpoint_path: A shipped weight file, or a directory with a published checkpoint.
        device: The device that runs the network.

    Raises:
        EncoderError: If the checkpoint cannot be read or its tensors have the wrong shapes.
    """

    def __init__(self, checkpoint_path: Path, device: torch.device) -> None:
        config, state_dict = read_converter_checkpoint(checkpoint_path)
        self.network = ConverterNetwork(config)
        self._device = device
        load_frozen_weights(self.network, state_dict)
        self.network.to(device)

    def __call__(self, reference: Floats, source: Floats) -> Floats:
        """Return the content of `source` in the voice of `reference`, with the length of `source`."""
        converted = self.synthesize(self.encode_content(source), self.embed_speaker(reference))
        return pad_or_trim(converted, len(source))

    def synthesize(self, content: tuple[Tensor, Tensor], speaker_embedding: Tensor) -> Floats:
        """Return the waveform for the results of `encode_content` and `embed_speaker`."""
        mels = self.network.decode_mels(*content, speaker_embedding)[0]
        return invert_mels(self.network.mel, mels)

    def compute_mels(self, speech: Floats) -> Tensor:
        """Return log mels (1, frames, bins). Clips under 1 s are repeated, because the strides need 0.5 s."""
        repeated = np.resize(speech, max(len(speech), ENCODER_SAMPLE_RATE))
        return self.network.mel(self._to_batch(repeated))  # type: ignore[no-any-return]

    def embed_speaker(self, reference: Floats) -> Tensor:
        """Return the speaker embedding (1, size) that conditions the decoder."""
        config = self.network.config
        if config.speaker is None:
            encoder_input = self._to_batch(self._ge2e_encoder.embed(reference))
        else:
            trimmed = trim_silence(reference, config.mel.trim_db) if config.mel.trim_db else reference
            encoder_input = self.compute_mels(trimmed)
        return self.network.speaker_encoder(encoder_input)  # type: ignore[no-any-return]

    def encode_content(self, source: Floats) -> tuple[Tensor, Tensor]:
        """Return the content features of `source` and its normalized log-F0 contour (1, frames)."""
        mels = self.compute_mels(source)
        mel_config = self.network.config.mel
        hop_length = mel_config.hop_length * ENCODER_SAMPLE_RATE // mel_config.sample_rate
        log_f0 = normalize_log_f0(estimate_f0(source, hop_length))
        f0_contour = self._to_batch(pad_or_trim(log_f0, mels.shape[1]))
        return self.network.content_encoder(mels, f0_contour), f0_contour

    def _to_batch(self, array: Floats) -> Tensor:
        return torch.from_numpy(array)[None].to(self._device)

    @cached_property
    def _ge2e_encoder(self) -> Encoder:
        return load_encoder("ge2e")
