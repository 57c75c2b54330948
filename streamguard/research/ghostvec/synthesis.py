"""Synthesizes speech from an ASR model's embeddings with this project's converter and vocoder."""

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.encoders.conv_bank.config import CONVERTER_PATHS, compute_converter_digest
from streamguard.encoders.encoder import l2_normalize
from streamguard.research.conversion.converter import Converter
from streamguard.research.evaluation.disk_cache import compute_cache_key

_FOLD_COUNT = 4


class EmbeddingSynthesizer:
    """`ge2e-vc`, preceded by a ridge regression from the ASR model's embeddings to GE2E's.

    Args:
        asr_embeddings: The ASR model's embeddings of the template speakers, (speakers, clips, size).
        ge2e_embeddings: GE2E's embeddings of the same clips, (speakers, clips, size).
        sentences: The source speech that supplies the content, mono at 16 kHz.
        device: The device that runs the converter.
    """

    def __init__(
        self, asr_embeddings: Floats, ge2e_embeddings: Floats, sentences: list[Floats], device: torch.device
    ) -> None:
        from sklearn.linear_model import RidgeCV
        from sklearn.model_selection import KFold
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        # The folds are not shuffled, so that each fold contains different speakers.
        regression = RidgeCV(np.logspace(1, 4, 7), cv=KFold(_FOLD_COUNT), scoring="neg_mean_squared_error")
        self._adapter = make_pipeline(StandardScaler(), regression)
        self._adapter.fit(np.concatenate(asr_embeddings), np.concatenate(ge2e_embeddings))
        converter_path = CONVERTER_PATHS["ge2e-vc"]
        self._converter = Converter(converter_path, device)
        self._device = device
        self._contents = [self._converter.encode_content(sentence) for sentence in sentences]
        self.cache_key = compute_cache_key(compute_converter_digest(converter_path), asr_embeddings, *sentences)

    def synthesize_sentence(self, asr_embedding: Floats, sentence_index: int) -> Floats:
        """Return `sentences[sentence_index]` in the voice of `asr_embedding` (size,), mono at 16 kHz."""
        prediction = self._adapter.predict(asr_embedding[None]).clip(0)  # GE2E's embeddings are non-negative.
        ge2e_embedding = torch.from_numpy(l2_normalize(prediction)).to(self._device)
        speaker_embedding = self._converter.network.speaker_encoder(ge2e_embedding)
        return self._converter.synthesize(self._contents[sentence_index], speaker_embedding)
