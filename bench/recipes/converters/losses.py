"""Training losses of the converters, as dicts of weighted terms. A batch comes from `sample_batch` in train.py."""

import torch
from torch import nn
from torch.nn import functional

from streamguard.research.conversion.vocoder import run_griffin_lim

CONSISTENCY_BATCH_SIZE, GRIFFIN_LIM_ITERATIONS = 8, 8


def compute_reconstruction_losses(network, decoded, speaker_embeddings, batch):
    """The harmonic layer gets the true F0. The F0 predictor is trained by a separate term."""
    mels, f0_hz = batch["mels"], batch["f0_hz"]
    voiced_mask, log_f0 = f0_hz > 0, f0_hz.clamp(min=1).log()
    decoded = network.harmonics(decoded, speaker_embeddings, log_f0, voiced_mask).float()
    weights = 1 + mels.clamp(0, 2)  # An error in a vowel loses more speaker identity than one in a pause.
    predicted_log_f0 = network.harmonics.predict_log_pitch(batch["f0_contours"], speaker_embeddings)
    return {
        "mels": 10 * ((decoded - mels).abs() * weights).mean() / weights.mean(),
        "gram": 10 * (compute_gram_matrices(decoded) - compute_gram_matrices(mels)).abs().mean(),
        "f0": 5 * ((predicted_log_f0 - log_f0).abs() * voiced_mask).mean(),
    }


def compute_gram_matrices(mels):
    """Return the Gram matrices of the spectral shape and of its time derivative. An L1 loss alone oversmooths both."""
    with torch.autocast(mels.device.type, enabled=False):
        details = [mels - mels.mean(dim=2, keepdim=True), 2 * mels.diff(dim=1)]
        return torch.stack([detail.mT @ detail / detail.shape[1] for detail in details])


class AdaINLoss(nn.Module):
    """Chou et al.: reconstruction, and a KL term that limits the information in the content code."""

    def forward(self, network, batch, speaker_embeddings, progress):
        """`progress` is the completed fraction of training."""
        mean, log_variance = network.content_encoder.compute_posterior(batch["perturbed_mels"])
        mean, log_variance = mean.float(), log_variance.float()
        decoded = network.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean), speaker_embeddings)
        divergence = (log_variance.exp() + mean.square() - 1 - log_variance).mean() / 2
        # A low weight first lets the code learn the words. The high one then removes the speaker from it.
        kl_weight = 0.3 * min(10 * progress, 1) if progress < 0.686 else 1.5
        losses = compute_reconstruction_losses(network, decoded, speaker_embeddings, batch)
        return losses | {"kl": kl_weight * divergence}


class ClubEstimator(nn.Module):
    """CLUB (Cheng et al., 2020): an upper bound on mutual information, from a Gaussian q(y | x) fitted online."""

    def __init__(self, x_size, y_size):
        super().__init__()
        self.q = nn.Sequential(nn.Linear(x_size, 64), nn.ReLU(), nn.Linear(64, 2 * y_size))

    def forward(self, x, y):
        """Return the bound, whose gradient reaches only x and y, and the fitting loss, whose gradient reaches only q.

        `x` and `y` are (batch, frames or 1, size).
        """
        frozen_weights = {name: weight.detach() for name, weight in self.q.named_parameters()}
        prediction = torch.func.functional_call(self.q, frozen_weights, x)
        bound = self._compute_nll(prediction, y.roll(1, 0)) - self._compute_nll(prediction, y)
        return bound, self._compute_nll(self.q(x.detach()), y.detach())

    @staticmethod
    def _compute_nll(prediction, y):
        mean, log_variance = prediction.float().chunk(2, dim=2)
        return ((mean - y).square() / log_variance.tanh().exp() + log_variance.tanh()).sum(dim=2).mean() / 2


class VQMIVCLoss(nn.Module):
    """Wang et al., Eq. 9: reconstruction, commitment, contrastive predictive coding and three mutual informations."""

    PREDICTION_STEPS, CONTEXT_SIZE = 4, 96
    EMA_DECAY, MIN_CODE_USAGE = 0.98, 0.1

    def __init__(self, config):
        super().__init__()
        code_size, speaker_size = config.quantizer.code_size, config.speaker.output_size
        self.context_lstm = nn.LSTM(code_size, self.CONTEXT_SIZE, batch_first=True)
        self.code_predictor = nn.Linear(self.CONTEXT_SIZE, self.PREDICTION_STEPS * code_size)
        size_pairs = [(speaker_size, code_size), (1, code_size), (speaker_size, 1)]
        self.estimators = nn.ModuleList(ClubEstimator(*sizes) for sizes in size_pairs)
        self.register_buffer("code_usage", torch.zeros(config.quantizer.code_count))

    def forward(self, network, batch, speaker_embeddings, progress):
        encoder, f0_contours = network.content_encoder, batch["f0_contours"]
        continuous = encoder.encode_continuous(batch["perturbed_mels"])
        quantized = self._quantize_and_update_codebook(encoder, continuous.detach())
        content = continuous + (quantized - continuous).detach()  # straight-through estimator
        decoded = network.decoder(encoder.append_pitch(content, f0_contours), speaker_embeddings)
        f0 = f0_contours.unflatten(1, (-1, 2)).mean(dim=2, keepdim=True)
        speaker = speaker_embeddings[:, None]
        pairs = [(speaker, content), (f0, content), (speaker, f0)]
        estimates = [estimator(*pair) for estimator, pair in zip(self.estimators, pairs, strict=True)]
        bounds, fitting_losses = zip(*estimates, strict=True)
        return compute_reconstruction_losses(network, decoded, speaker_embeddings, batch) | {
            "commitment": 0.25 * functional.mse_loss(continuous, quantized),
            "cpc": 0.2 * self._compute_cpc_loss(content),
            "mutual information": 0.01 * sum(bounds).relu(),
            "estimators": 0.01 * sum(fitting_losses),
        }

    def _compute_cpc_loss(self, content):
        """The negatives of a future code are the other codes of its clip, which have the same speaker."""
        predictions = self.code_predictor(self.context_lstm(content)[0]).chunk(self.PREDICTION_STEPS, dim=2)
        log_likelihoods = []
        for steps_ahead, prediction in enumerate(predictions, start=1):
            logits = (prediction @ content.mT / content.shape[2] ** 0.5).float()
            log_likelihoods.append(logits.log_softmax(2).diagonal(steps_ahead, 1, 2).mean())
        return -sum(log_likelihoods) / len(log_likelihoods)

    @torch.no_grad()
    def _quantize_and_update_codebook(self, encoder, continuous):
        """Each code is an exponential moving average of its inputs. An unused code is reinitialized from the batch."""
        vectors, codebook = continuous.flatten(0, 1), encoder.codebook
        unused_mask = self.code_usage < self.MIN_CODE_USAGE
        replacements = vectors[torch.randint(len(vectors), self.code_usage.shape)]
        codebook.copy_(torch.where(unused_mask[:, None], replacements, codebook))
        codes = encoder.find_nearest_codes(continuous)
        decayed_usage = self.EMA_DECAY * self.code_usage.masked_fill(unused_mask, 1)
        update_weight = 1 - self.EMA_DECAY
        ones = torch.ones_like(vectors[:, 0])
        self.code_usage = decayed_usage.index_add(0, codes.flatten(), ones, alpha=update_weight)
        sums = (codebook * decayed_usage[:, None]).index_add(0, codes.flatten(), vectors, alpha=update_weight)
        codebook.copy_(sums / self.code_usage[:, None])
        return codebook[codes]


def compute_consistency_loss(network, batch, speaker_embeddings, ge2e):
    """YourTTS's speaker consistency loss (Casanova et al., 2022), on the last clips converted to the first speakers.

    Reconstruction alone never reveals how much of the source speaker the content code carries.
    """
    clip_count = min(CONSISTENCY_BATCH_SIZE, len(speaker_embeddings) // 2)
    f0_contours = batch["f0_contours"][-clip_count:]
    content = network.content_encoder(batch["mels"][-clip_count:], f0_contours)
    mels = network.decode_mels(content, f0_contours, speaker_embeddings[:clip_count])
    with torch.autocast(mels.device.type, enabled=False):
        waveforms = run_griffin_lim(network.mel, mels, GRIFFIN_LIM_ITERATIONS)
    waveforms = waveforms * network.mel.config.rms / (waveforms.std(dim=1, keepdim=True) + 1e-4)
    half_clips = waveforms.reshape(2 * clip_count, -1)
    embeddings = ge2e(half_clips).float().unflatten(0, (clip_count, 2)).mean(dim=1)
    return 1 - functional.cosine_similarity(embeddings, batch["ge2e_embeddings"][:clip_count]).mean()
