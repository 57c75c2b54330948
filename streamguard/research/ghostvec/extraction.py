"""GhostVec (Chen et al., 2023): adversarial extraction (section 2.1) and the SVD repair (section 2.2)."""

import numpy as np
import scipy.signal
import torch
from streamguard_kernels.jit import Floats

from streamguard.encoders.encoder import l2_normalize
from streamguard.research.ghostvec.asr_model import AuditedModel

STEP_SIZE, MAX_STEP_COUNT = 0.02, 100  # The paper specifies neither.


def make_background_noise(sample_count: int, rng: np.random.Generator) -> Floats:
    """Return noise with a random spectral tilt between white and brown, at an RMS of -60 to -40 dBFS."""
    pole = rng.uniform(0, 0.99)
    noise = scipy.signal.lfilter([1], [1, -pole], rng.standard_normal(sample_count))
    rms = 10 ** rng.uniform(-3, -2)
    return np.asarray(noise / noise.std() * rms, np.float32)


def extract_ghostvecs(model: AuditedModel, speaker: str, noise_clips: list[Floats]) -> tuple[Floats, np.ndarray]:
    """Take signed gradient steps on the features of each noise clip until `model` predicts the token of `speaker`.

    Returns:
        The GhostVecs (runs, size), and the step count of each run: -1 if it failed within `MAX_STEP_COUNT` steps.
    """
    token_id = model.speaker_token_ids[speaker]
    features = model.extract_features(noise_clips)
    active_runs = np.arange(len(noise_clips))
    step_counts = np.full(len(noise_clips), -1)
    ghostvecs: dict[int, Floats] = {}
    for step in range(MAX_STEP_COUNT + 1):
        with torch.enable_grad():
            encoder_output = model.encode_features(features.requires_grad_())
            logits = model.compute_speaker_logits(encoder_output)
            loss = -logits.log_softmax(dim=1)[:, token_id].sum()
        ghostvecs.update(zip(active_runs, encoder_output.detach().mean(dim=1).cpu().numpy(), strict=True))
        is_pending = (logits.argmax(dim=1) != token_id).cpu().numpy()
        step_counts[active_runs[~is_pending]] = step
        active_runs = active_runs[is_pending]
        if not len(active_runs):
            break
        (gradient,) = torch.autograd.grad(loss, features)
        features = (features.detach() - STEP_SIZE * gradient.sign())[is_pending]
    return np.array(list(ghostvecs.values())), step_counts


def recenter_ghostvecs(ghostvec_means: Floats, template_means: Floats) -> Floats:
    """Our own repair: apply each speaker's offset from the mean GhostVec at the templates' mean and radius.

    The mean GhostVec is removed because the initial noise dominates it. Both arguments are (speakers, size).
    """
    template_center = template_means.mean(axis=0)
    template_radius = np.linalg.norm(template_means - template_center, axis=1).mean()
    ghostvec_center = ghostvec_means.mean(axis=0) if len(ghostvec_means) > 1 else template_center
    return np.asarray(template_center + l2_normalize(ghostvec_means - ghostvec_center) * template_radius)


def find_nearest_templates(recentered: Floats, template_means: Floats) -> np.ndarray:
    """Return the index of the nearest row of `template_means` for each row of `recentered`.

    The cosine is taken about the templates' mean, because the uncentered cosine always selects the noisiest template.
    """
    template_center = template_means.mean(axis=0)
    similarities = (recentered - template_center) @ l2_normalize(template_means - template_center).T
    return np.asarray(similarities.argmax(axis=1))


def repair_ghostvecs(ghostvecs: Floats, template: Floats) -> Floats:
    """Combine the singular values of `ghostvecs` with the singular vectors of `template`. Both are (runs, size)."""
    left_vectors, _, right_vectors = np.linalg.svd(template, full_matrices=False)
    singular_values = np.linalg.svd(ghostvecs, compute_uv=False)
    return np.asarray((left_vectors * singular_values) @ right_vectors)
