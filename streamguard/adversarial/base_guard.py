"""The base guard, from which every enrollment starts: a guard network that is conditioned on the speaker."""

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor, nn

from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.surrogates.ensemble import SURROGATE_NAMES, SurrogateEnsemble
from streamguard.adversarial.surrogates.network import EMBEDDING_SIZE
from streamguard.config.constants import BASE_GUARD_WEIGHTS_PATH, GUARD_BAND_COUNT
from streamguard.encoders.encoder import Encoder

_HIDDEN_SIZE, _CODE_SIZE = 384, 32
_GE2E_SIZE, _SURROGATE_SIZE = 256, len(SURROGATE_NAMES) * EMBEDDING_SIZE


class BaseGuard(GuardNetwork):
    """The output layer is linear in a speaker code, as a cosine's gradient is linear in the speaker's centroid.

    The code holds the principal components of `make_speaker_embedding`. `fit_projection` initializes them.
    """

    def __init__(self) -> None:
        super().__init__(_HIDDEN_SIZE)
        self.mean_embedding = nn.Parameter(torch.zeros(_GE2E_SIZE + _SURROGATE_SIZE), requires_grad=False)
        self.projection = nn.Parameter(torch.zeros(_GE2E_SIZE + _SURROGATE_SIZE, _CODE_SIZE), requires_grad=False)
        self.hidden_bias_basis = nn.Parameter(torch.zeros(_CODE_SIZE, _HIDDEN_SIZE))
        self.output_weight_basis = nn.Parameter(torch.zeros(_CODE_SIZE * GUARD_BAND_COUNT, _HIDDEN_SIZE))

    def fit_projection(self, embeddings: Tensor) -> None:
        """Fit the code to `embeddings` (speakers, size), with a root-mean-square norm of 1."""
        variances, components = torch.linalg.eigh(embeddings.T.cov())
        self.mean_embedding.data = embeddings.mean(dim=0)
        self.projection.data = components[:, -_CODE_SIZE:] / variances[-_CODE_SIZE:].sum().sqrt()

    @torch.no_grad()
    def fold_speaker(self, embedding: Floats) -> GuardNetwork:
        """Return a plain network that computes this one's gains for the speaker with `embedding`."""
        network = GuardNetwork(_HIDDEN_SIZE)
        network.load_state_dict(self.state_dict(), strict=False)
        hidden_bias, output_weight = self._compute_offsets(torch.from_numpy(embedding)[None])
        network.hidden_layer.bias.add_(hidden_bias[0, 0])
        network.output_layer.weight.add_(output_weight[0])
        return network

    def _compute_logits(self, hidden: Tensor, speaker_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        hidden_bias, output_weight = self._compute_offsets(speaker_embeddings)
        activations, logits = super()._compute_logits(hidden + hidden_bias, speaker_embeddings)
        return activations, logits + activations @ output_weight.mT

    def _compute_offsets(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets of the hidden bias (speakers, 1, size) and output weight (speakers, bands, size)."""
        codes = (embeddings - self.mean_embedding).nan_to_num() @ self.projection
        output_weight = codes @ self.output_weight_basis.view(_CODE_SIZE, -1)
        return (codes @ self.hidden_bias_basis)[:, None], output_weight.view(len(codes), GUARD_BAND_COUNT, -1)


def make_speaker_embedding(centroids: dict[Encoder, Floats]) -> Floats:
    """Concatenate the centroids of GE2E and the surrogates. A missing one is NaN, and counts as the mean speaker's."""
    embedding = np.full(_GE2E_SIZE + _SURROGATE_SIZE, np.nan, np.float32)
    for encoder, centroid in centroids.items():
        if isinstance(encoder, SurrogateEnsemble):
            embedding[_GE2E_SIZE:] = centroid
        elif encoder.source == "ge2e":
            embedding[:_GE2E_SIZE] = centroid
    return embedding


def load_base_guard(centroids: dict[Encoder, Floats]) -> GuardNetwork:
    """Return the shipped base guard for the speaker with `centroids`."""
    return BaseGuard.from_weights(BASE_GUARD_WEIGHTS_PATH).fold_speaker(make_speaker_embedding(centroids))
