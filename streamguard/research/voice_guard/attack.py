"""Voice Guard (Li et al., IJCAI 2023) as published: additive waveform noise, optimized in two stages.

Equation and line numbers refer to the paper. As there, the noise is `noise_bounds * tanh(w)` for an unconstrained `w`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.masking_threshold import make_hann_window, masking_threshold
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import ShapingConfig, VoiceGuardConfig
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.features.spectra import compute_power_spectrum, frame_signal
from streamguard.research.voice_guard.targets import select_least_likely
from streamguard.research.voice_guard.utterance_embedder import UtteranceEmbedder
from streamguard.runtime.torch_device import autocast_bf16, to_device

_FRAME_LENGTH = 512
StepCallback = Callable[[], None]


def compute_targeted_loss(output: Tensor, target: Tensor, source: Tensor, source_repulsion_weight: float) -> Tensor:
    """Eq. 1 and 3: the mean squared error to `target`, minus λ times that to `source`.

    The tensors are (batch, ...), and the result is (batch,).
    """
    errors = (output - target).square() - source_repulsion_weight * (output - source).square()
    return errors.flatten(1).mean(dim=1)


def run_adam(
    w: Tensor, compute_loss: Callable[[Tensor], Tensor], step_count: int, learning_rate: float, on_step: StepCallback
) -> Tensor:
    """Minimize `compute_loss(tanh(w))`, which returns one independent loss for each row, and return the final `w`.

    The argument `w` is the initial value and is not modified. `on_step` is called after each step.
    """
    w = w.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([w], learning_rate, fused=w.device.type in ("cpu", "cuda"))
    with torch.enable_grad():
        for _ in range(step_count):
            (gradient,) = torch.autograd.grad(compute_loss(w.tanh()).sum(), w)
            w.grad = gradient.nan_to_num(0, 0, 0)
            optimizer.step()
            on_step()
    return w.detach()


class VoiceGuardAttack:
    """The attack on a batch of clips. Each clip has one noise waveform, which is added to all its channels.

    Args:
        clips: Each (samples, channels) at 16 kHz.
        downmix_matrices: For each clip, (mixes, channels). The encoders embed each mix.
        noise_masks: For each clip, (samples,) in [0, 1]. It scales the noise bound.
        target_candidates: For each encoder, the embeddings (speakers, size) from which targets are selected.
        shaping: Provides the hop and the margin of the masking threshold.
        config: The paper's hyperparameters.
        device: Where the tensors are allocated.

    Attributes:
        noise_bounds: (clips, padded samples), the largest magnitude of each noise sample.
    """

    def __init__(
        self,
        clips: Sequence[Floats],
        downmix_matrices: Sequence[Floats],
        noise_masks: Sequence[Floats],
        target_candidates: dict[Encoder, Tensor],
        shaping: ShapingConfig,
        config: VoiceGuardConfig,
        device: torch.device,
    ) -> None:
        self._config, self._device = config, device
        self._clip_lengths = [len(clip) for clip in clips]
        max_length = max(self._clip_lengths)
        padded_length = max(max_length, _FRAME_LENGTH)

        mixes = [mix for clip, matrix in zip(clips, downmix_matrices, strict=True) for mix in matrix @ clip.T]
        self._clean_mixes = to_device(_stack_padded(mixes, max_length), device)
        mix_counts = [len(matrix) for matrix in downmix_matrices]
        self._mix_clip_indices = to_device(np.repeat(np.arange(len(clips)), mix_counts), device)
        bounds = [config.epsilon * np.abs(clip).max() * mask for clip, mask in zip(clips, noise_masks, strict=True)]
        self.noise_bounds = to_device(_stack_padded(bounds, padded_length).astype(np.float32), device)

        self._hop_length = round(shaping.hop_ms * ENCODER_SAMPLE_RATE / 1000)
        thresholds_db = [
            masking_threshold(pad_or_trim(clip, padded_length), ENCODER_SAMPLE_RATE, hop_length=self._hop_length)
            for clip in clips
        ]
        min_thresholds_db = np.stack([threshold_db.min(axis=2) for threshold_db in thresholds_db])  # Over channels.
        self._threshold_power = to_device(10 ** ((min_thresholds_db + shaping.margin_db) / 10), device)
        self._padding_corrections = to_device(padded_length / np.array(self._clip_lengths, np.float32), device)
        self._window = to_device(make_hann_window(_FRAME_LENGTH), device)

        self._objectives = []  # For each encoder: its embedder, and the target and source embeddings of each mix.
        for encoder, candidates in target_candidates.items():
            embedder = UtteranceEmbedder(encoder, mixes, device)
            with torch.no_grad():
                source_embeddings = embedder(self._clean_mixes)
            self._objectives.append((embedder, select_least_likely(source_embeddings, candidates), source_embeddings))

    def compute_speaker_loss(self, normalized_noise: Tensor) -> Tensor:
        """Return Eq. 3 for `normalized_noise` = tanh(w), summed over the encoders and each clip's mixes: (clips,)."""
        noise = self.noise_bounds * normalized_noise
        mixes = self._clean_mixes + noise[self._mix_clip_indices, : self._clean_mixes.shape[1]]
        with autocast_bf16(self._device):
            mix_losses = sum(
                compute_targeted_loss(embedder(mixes), target, source, self._config.source_repulsion_weight)
                for embedder, target, source in self._objectives
            )
        clip_losses = normalized_noise.new_zeros(len(normalized_noise))
        return clip_losses.index_add(0, self._mix_clip_indices, torch.as_tensor(mix_losses))

    def compute_masking_loss(self, normalized_noise: Tensor) -> Tensor:
        """Return Eq. 7, the mean excess in dB of the noise over the masking threshold: (clips,)."""
        frames = frame_signal(self.noise_bounds * normalized_noise, _FRAME_LENGTH, self._hop_length)
        noise_to_mask_ratio = compute_power_spectrum(frames * self._window, _FRAME_LENGTH) / self._threshold_power
        return 10 * noise_to_mask_ratio.clamp(min=1).log10().mean(dim=(1, 2)) * self._padding_corrections

    def compute_noises(self, w: Tensor) -> list[Floats]:
        """Return each clip's noise (samples,) for `w` (clips, padded samples)."""
        noises = (self.noise_bounds * w.tanh()).cpu().numpy()
        return [noise[:length] for noise, length in zip(noises, self._clip_lengths, strict=True)]

    def run_stage1(self, rngs: Sequence[np.random.Generator], on_step: StepCallback) -> Tensor:
        """Run lines 1 to 4 of Algorithm 1, with one of `rngs` for each clip's initial value, and return `w`."""
        rows = [rng.standard_normal(length, np.float32) for rng, length in zip(rngs, self._clip_lengths, strict=True)]
        w = to_device(_stack_padded(rows, self.noise_bounds.shape[1]), self._device)
        return run_adam(w, self.compute_speaker_loss, self._config.stage1_steps, self._config.learning_rate, on_step)

    def run_stage2(
        self, w: Tensor, check_protection: Callable[[list[Floats]], np.ndarray], on_step: StepCallback
    ) -> list[Floats]:
        """Run lines 5 to 11 of Algorithm 1: search each clip's largest masking weight α that still protects it.

        As in the authors' code, each round starts from `w`, and α doubles until its first failure, then is bisected.

        Args:
            w: The result of `run_stage1`.
            check_protection: Maps the clips' noises to a (clips,) mask of those that are protected.
            on_step: Called after each Adam step.

        Returns:
            For each clip, the noise (samples,) of its largest successful α, or else that of `w`.
        """
        config = self._config
        best_noises = self.compute_noises(w)
        alphas = np.full(len(w), config.alpha, np.float32)
        lower_bounds, upper_bounds = np.zeros_like(alphas), np.full_like(alphas, np.inf)
        for _ in range(config.rounds):
            compute_loss = partial(self._compute_stage2_loss, to_device(alphas, self._device))
            noises = self.compute_noises(run_adam(w, compute_loss, config.stage2_steps, config.learning_rate, on_step))
            is_protected = check_protection(noises)
            for index in np.flatnonzero(is_protected):
                best_noises[index] = noises[index]
            lower_bounds = np.where(is_protected, alphas, lower_bounds)
            upper_bounds = np.where(is_protected, upper_bounds, alphas)
            alphas = np.where(np.isinf(upper_bounds), 2 * alphas, (lower_bounds + upper_bounds) / 2)
        return best_noises

    def _compute_stage2_loss(self, alphas: Tensor, normalized_noise: Tensor) -> Tensor:
        """Eq. 8."""
        return self.compute_speaker_loss(normalized_noise) + alphas * self.compute_masking_loss(normalized_noise)


def _stack_padded(waveforms: Sequence[Floats], sample_count: int) -> Floats:
    return np.stack([pad_or_trim(waveform, sample_count) for waveform in waveforms])
