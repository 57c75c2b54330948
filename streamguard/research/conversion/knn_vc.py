"""kNN-VC (Baas et al., 2023) with Griffin-Lim as its vocoder.

Each source frame is replaced by the mean of its nearest reference frames, so there is no speaker encoder to attack.
"""

from functools import lru_cache

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.audio.arrays import pad_or_trim
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.conv_bank.config import MelConfig
from streamguard.encoders.features.log_mel import LogMel
from streamguard.research.conversion.vocoder import invert_mels
from streamguard.runtime.hub_models import WAV2VEC2, fetch_model_directory

_LAYER_COUNT, _NEIGHBOR_COUNT = 6, 4  # as in the paper, which uses WavLM instead of wav2vec2
_MAX_CACHED_CLIPS = 256  # An evaluation uses each clip many times as a source. References are long, and used once.


class KnnConverter:
    """Voice conversion by nearest neighbors among wav2vec2 features. All waveforms are mono at 16 kHz."""

    def __init__(self, device: torch.device) -> None:
        from transformers import Wav2Vec2Model

        model = Wav2Vec2Model.from_pretrained(fetch_model_directory(WAV2VEC2), num_hidden_layers=_LAYER_COUNT)
        self._model = model.eval().to(device)
        self._mel = LogMel(MelConfig()).to(device)
        self._device = device
        self._extract_cached_features = lru_cache(_MAX_CACHED_CLIPS)(self._extract_features)

    @torch.no_grad()
    def __call__(self, reference: Floats, source: Floats) -> Floats:
        """Return the content of `source` in the voice of `reference`, with the length of `source`."""
        reference_mels, reference_features = self._extract_features(reference.tobytes())
        _, source_features = self._extract_cached_features(source.tobytes())
        neighbor_indices = (source_features @ reference_features.T).topk(_NEIGHBOR_COUNT).indices
        converted_mels = reference_mels[neighbor_indices].mean(dim=1)
        return pad_or_trim(invert_mels(self._mel, converted_mels), len(source))

    def _extract_features(self, sample_bytes: bytes) -> tuple[Tensor, Tensor]:
        """Return log mels (frames, bins) and unit-norm features (frames, size). Bytes are hashable, unlike arrays."""
        speech = np.frombuffer(sample_bytes, np.float32)
        padded = pad_or_trim(speech, max(len(speech), ENCODER_SAMPLE_RATE))
        waveform = torch.from_numpy(padded)[None].to(self._device)
        mels = self._mel(waveform)[0]
        features = self._model(nn.functional.layer_norm(waveform, waveform.shape)).last_hidden_state
        features = nn.functional.interpolate(features.mT, len(mels), mode="linear")[0].T
        return mels, nn.functional.normalize(features - features.mean(dim=0), dim=1)
