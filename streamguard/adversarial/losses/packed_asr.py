"""The ASR feature loss of a packed batch."""

import numpy as np
from torch import Tensor

from streamguard.adversarial.losses.asr_features import AsrFeatureLoss, WhisperFeatureExtractor
from streamguard.adversarial.packed_batch import PackedBatch
from streamguard.runtime.torch_device import to_device

_SLICE_LENGTH = 128 * 320  # 2.56 s. Attention over longer slices is slower.
_DISTANCE_SCALE = 0.7  # The unit of the preset's `words`.


class PackedAsrLoss:
    """Tiles the active speech of each mix with slices of one length."""

    def __init__(self, whisper: WhisperFeatureExtractor, batch: PackedBatch) -> None:
        slices, slice_mixes = [], []
        for mix in batch.mixes:
            active_indices = mix.locate_samples(mix.get_active_samples())
            slice_count = max(round(len(active_indices) / _SLICE_LENGTH + 0.3), 1)
            starts = np.arange(slice_count)[:, None] * len(active_indices) // slice_count
            slices.append(active_indices.take(starts + np.arange(_SLICE_LENGTH), mode="wrap"))
            slice_mixes += [mix] * slice_count
        chunk_indices = [mix.chunk_index for mix in slice_mixes]
        quality_weights = np.array([mix.state.quality_weight for mix in slice_mixes])
        weights = _DISTANCE_SCALE * quality_weights / np.bincount(chunk_indices)[chunk_indices]
        self._indices = to_device(np.concatenate(slices).ravel(), batch.device)
        self._weights = to_device(weights.astype(np.float32), batch.device)
        clean = batch.pack_waveform(lambda state: state.signals.clean_mixes)
        self._feature_loss = AsrFeatureLoss(whisper, self._cut_slices(clean))

    def __call__(self, shaped: Tensor) -> Tensor:
        """Return the sum of the chunks' mean distances, for the packed waveform `shaped` (samples,)."""
        return self._feature_loss(self._cut_slices(shaped)) @ self._weights

    def _cut_slices(self, waveform: Tensor) -> Tensor:
        return waveform.index_select(0, self._indices).view(-1, _SLICE_LENGTH)
