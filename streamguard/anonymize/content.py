"""Content features of speech from a self-supervised or CTC model, at 50 frames per second."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.anonymize.blockwise_features import BlockwiseFeatureEncoder
from streamguard.runtime.hub_models import HubModel, fetch_model_directory
from streamguard.runtime.torch_device import get_autocast_dtype

CONTENT_HOP_LENGTH = 320
_PADDING_LENGTH = 40  # Centers each frame's receptive field of 400 samples on its hop.


@dataclass(frozen=True)
class ContentFeatures:
    """A content model's outputs. Each tensor is (frames, size)."""

    layers: Sequence[Tensor] | Mapping[int, Tensor]  # Hidden states. Index 0 is the transformer's input.
    logits: Tensor  # Meaningful only if the model has a trained CTC head.


class ContentModel:
    """A wav2vec2, HuBERT or WavLM model from the Hugging Face hub, downloaded on first use."""

    def __init__(self, source: HubModel, device: torch.device) -> None:
        from transformers import AutoModelForCTC

        self._device, self._dtype = device, get_autocast_dtype(device)
        model = AutoModelForCTC.from_pretrained(fetch_model_directory(source), dtype=self._dtype)
        if device.type == "cpu":
            model.base_model.feature_extractor = BlockwiseFeatureEncoder(model.base_model.feature_extractor.conv_layers)
        self._model = model.eval().to(device)

    @torch.no_grad()
    def __call__(self, speech: Floats) -> ContentFeatures:
        """Return ceil(samples / CONTENT_HOP_LENGTH) frames of features for mono `speech` at 16 kHz."""
        waveform = torch.from_numpy((speech - speech.mean()) / (speech.std() + 1e-7))
        last_hop_padding = -len(speech) % CONTENT_HOP_LENGTH
        padded = torch.nn.functional.pad(waveform, (_PADDING_LENGTH, _PADDING_LENGTH + last_hop_padding))
        output = self._model(padded[None].to(self._device, self._dtype), output_hidden_states=True)
        return ContentFeatures(tuple(layer[0] for layer in output.hidden_states), output.logits[0])
