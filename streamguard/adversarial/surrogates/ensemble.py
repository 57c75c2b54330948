"""The ensemble of surrogate encoders. A perturbation that moves all of them tends to transfer to held-out encoders."""

import copy
import hashlib
from collections.abc import Collection
from functools import lru_cache

import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.adversarial.surrogates.network import EMBEDDING_SIZE, SurrogateEncoder
from streamguard.config.constants import WEIGHTS_DIRECTORY
from streamguard.encoders.config import Calibration, EncoderConfig, FrontEndConfig
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.features.front_ends import KaldiFbank
from streamguard.runtime.model_store import compute_file_digest
from streamguard.runtime.torch_device import autocast_bf16

SURROGATE_DIRECTORY = WEIGHTS_DIRECTORY / "surrogates"
SURROGATE_NAMES = ("blend-robust", "blend", "ecapa", "resnet", "tdnn-robust")
# Unreachable, so the loss never saturates: a low surrogate score does not imply a low score on held-out encoders.
SURROGATE_TARGET_SCORE = -20.0

_WEIGHTS_PATHS = [SURROGATE_DIRECTORY / f"{name}.safetensors" for name in SURROGATE_NAMES]
# An approximation suffices, because it only groups segments by speaker.
_CALIBRATION = Calibration(nontarget_mean=0.35, threshold=0.6, source="an estimate on the tuning speakers")
_MAX_TEMPO_CHANGE, _CHANNEL_DROPOUT_RATE = 0.25, 0.2


class _EnsembleNetwork(nn.Module):
    """Concatenates the networks' unit embeddings, so that the ensemble's cosine is the mean of their cosines."""

    def __init__(self, networks: list[SurrogateEncoder]) -> None:
        super().__init__()
        self.fbank = KaldiFbank(FrontEndConfig(kind="fbank"))
        self.networks = nn.ModuleList(networks)
        self.random_values_shape = len(networks), 1 + max(network.frame_feature_size for network in networks)

    def forward(
        self, waveforms: Tensor, random_values: Tensor | None = None, skipped_indices: Collection[int] = ()
    ) -> Tensor:
        """Embed `waveforms` (batch, samples) at 16 kHz.

        `random_values` (batch, *random_values_shape), uniform in [0, 1), enable augmentation. For each network, the
        first value sets the tempo, and the others select the channels to drop. The networks at
        `skipped_indices` do not run, and their part of the embedding is zero.
        """
        fbank_features = self.fbank(waveforms)
        embeddings = []
        for index, network in enumerate(self.networks):
            assert isinstance(network, SurrogateEncoder)
            if index in skipped_indices:
                embeddings.append(waveforms.new_zeros(len(waveforms), EMBEDDING_SIZE))
                continue
            if random_values is None:
                frame_features = network.encode_frames(fbank_features)
            else:
                tempo_ratios = 1 + _MAX_TEMPO_CHANGE * (2 * random_values[:, index, :1] - 1)
                frame_features = network.encode_frames(_change_tempo(fbank_features, tempo_ratios))
                channel_mask = random_values[:, index, None, 1 : 1 + frame_features.shape[2]] > _CHANNEL_DROPOUT_RATE
                frame_features = frame_features * channel_mask / (1 - _CHANNEL_DROPOUT_RATE)
            embeddings.append(nn.functional.normalize(network.pool_frames(frame_features).float()))
        return torch.cat(embeddings, dim=1)


def _change_tempo(features: Tensor, tempo_ratios: Tensor) -> Tensor:
    """Resample `features` (batch, frames, bins) by `tempo_ratios` (batch, 1), wrapping around to keep the length."""
    frame_count = features.shape[1]
    positions = (torch.arange(frame_count, device=features.device) * tempo_ratios)[..., None]
    previous_frames = features.gather(1, (positions.long() % frame_count).expand_as(features))
    next_frames = features.gather(1, ((positions.long() + 1) % frame_count).expand_as(features))
    return previous_frames.lerp(next_frames, positions.frac())


class SurrogateEnsemble(Encoder):
    """The shipped surrogates as one encoder, which contributes to the loss but is never used for evaluation.

    Use `load_surrogates`, which shares one instance between calls.
    """

    def __init__(self, device: torch.device) -> None:
        self._cpu_network = _EnsembleNetwork([SurrogateEncoder.from_weights(path) for path in _WEIGHTS_PATHS])
        self.random_values_shape = self._cpu_network.random_values_shape
        device_network = copy.deepcopy(self._cpu_network).to(device)
        super().__init__(
            name="surrogates",
            config=EncoderConfig(window_s=2),
            run_model=self._run_on_cpu,
            build_module=lambda: device_network,
            load_calibration=lambda _: _CALIBRATION,
            weights_digest=_compute_ensemble_digest(),
        )

    def embed_augmented(self, windows: Tensor, random_values: Tensor, skipped_indices: Collection[int] = ()) -> Tensor:
        """Embed with a random tempo and channel dropout, so that the gains do not overfit to these few networks.

        Args:
            windows: (windows, samples) at 16 kHz.
            random_values: (windows, *random_values_shape), uniform in [0, 1).
            skipped_indices: Indices into `SURROGATE_NAMES` of networks to omit, which saves their time.

        Returns:
            Differentiable embeddings (windows, size).
        """
        with autocast_bf16(windows.device):
            embeddings: Tensor = self.module(windows, random_values, skipped_indices)
        return embeddings

    def _run_on_cpu(self, waveforms: Floats) -> Floats:
        embeddings: Floats = self._cpu_network(torch.tensor(waveforms)).numpy()
        return embeddings


def load_surrogates(device: torch.device) -> SurrogateEnsemble:
    """Return the ensemble, cached by its weights digest and `device`. Callers must not modify or move it."""
    return _load_cached_ensemble(_compute_ensemble_digest(), device)


@lru_cache(4)
def _load_cached_ensemble(_weights_digest: str, device: torch.device) -> SurrogateEnsemble:
    with torch.inference_mode(False):  # Inference tensors could not be used in a backward pass.
        return SurrogateEnsemble(device)


def _compute_ensemble_digest() -> str:
    file_digests = " ".join(map(compute_file_digest, _WEIGHTS_PATHS))
    return hashlib.sha256(file_digests.encode()).hexdigest()
