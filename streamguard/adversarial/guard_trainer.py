"""Trains a guard against speaker encoders, through the differentiable shaper."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.adversarial.differentiable_shaper import DifferentiableShaper, compute_gain_gradient
from streamguard.adversarial.guard_network import STATE_SIZE, GuardNetwork
from streamguard.adversarial.losses.guard_distortion import GuardDistortionLoss
from streamguard.adversarial.losses.perceptual import ANALYSIS_HOP_LENGTH, compute_energy_mask
from streamguard.adversarial.losses.speaker import compute_speaker_loss, embed_with_grad
from streamguard.adversarial.losses.speaker_subspace import compute_subspace_offsets
from streamguard.adversarial.muon import Muon
from streamguard.adversarial.surrogates.ensemble import SURROGATE_NAMES, SURROGATE_TARGET_SCORE, SurrogateEnsemble
from streamguard.adversarial.transforms.augmentation import augment_speech
from streamguard.adversarial.transforms.eot import EOT_VALUE_COUNT, apply_eot
from streamguard.config.constants import ENCODER_SAMPLE_RATE, GUARD_HOPS_MS, GUARD_STATE_BOUND, GUARD_STEP_MS
from streamguard.config.preset import EnrollmentConfig, ShapingConfig
from streamguard.encoders.encoder import Encoder
from streamguard.runtime.parallel import map_ordered
from streamguard.runtime.torch_device import partition_threads, to_device

_MICRO_BATCH_COUNT, MICRO_BATCH_SIZE = 2, 4  # The micro-batches of a step are computed in parallel.
_CLIP_LENGTH = 40_000
_WARMUP_STEPS = 10
_MIN_SNR_DB = 25
_SHORT_HOP_PROBABILITY, _LOOKAHEAD_PROBABILITY = 0.25, 0.25  # Mutually exclusive.
_STATE_RESET_PROBABILITY = 0.15  # The other clips continue from the previous state, as in a stream that runs for hours.
_AVERAGING_STEPS = 30  # The time constant of the weights' moving average.
_SURROGATES_PER_MICRO_BATCH = 2  # The ensemble's gradient is averaged over steps instead, at 40% of the cost.


class TrainingSpeaker(NamedTuple):
    """One speaker's training data."""

    speech: Floats  # Mono at 16 kHz, without long pauses.
    centroids: dict[Encoder, Floats]  # The speaker's mean embedding for each target encoder, and for the surrogates.
    embedding: Floats = np.zeros(0, np.float32)  # The input of a `BaseGuard`.


class TrainingWindows(NamedTuple):
    """One encoder's windows in a micro-batch."""

    sample_indices: Tensor  # (samples,), which each clip's windows take in turn
    centroids: Tensor  # (windows, size)
    subspace_offsets: Tensor  # (windows, size)
    same_speaker: Tensor  # (windows, windows)
    eot_values: Tensor  # (windows, EOT_VALUE_COUNT)
    surrogate_values: Tensor  # (windows, *random_values_shape), empty for a target encoder


class TrainingInputs(NamedTuple):
    """One micro-batch. The tensors' shapes depend only on `frames_per_step` and `skipped_surrogates`."""

    clean: Tensor  # (clips, samples)
    shaper: DifferentiableShaper
    frames_per_step: int
    uses_lookahead: bool
    speaker_embeddings: Tensor  # (clips, size)
    frame_offset: Tensor  # (1,), of the perceptual loss
    lstm_states: Tensor  # (clips, STATE_SIZE), updated in place
    keeps_state: Tensor  # (clips, 1), mask
    windows: dict[Encoder, TrainingWindows]
    skipped_surrogates: list[int]


class GuardTrainer:
    """Trains `network` in place with Muon. Each step's random values depend only on the step's index.

    Args:
        network: The initial network. It is moved to `device`.
        speakers: The training data. All speakers must have centroids for the same encoders.
        shaping: The shaper's settings. `hop_ms` is ignored: training uses both of the guard's hops.
        config: The step count, learning rate and loss weights.
        device: Where training runs. The encoders' modules must already be there.
        micro_batch_size: The clip count of each of a step's two micro-batches.

    Attributes:
        averaged_network: The network to deploy: a moving average of the weights, which is less noisy than the last.
        completed_steps: The number of steps so far, including those of a loaded state.
        quality_weight: A scalar tensor that multiplies the distortion loss. It may be changed in place between steps.
    """

    def __init__(
        self,
        network: GuardNetwork,
        speakers: Sequence[TrainingSpeaker],
        shaping: ShapingConfig,
        config: EnrollmentConfig,
        device: torch.device,
        micro_batch_size: int = MICRO_BATCH_SIZE,
    ) -> None:
        self._network = network.to(device)
        self.averaged_network = copy.deepcopy(self._network)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.completed_steps = 0
        self.quality_weight = torch.ones((), device=device)
        self._speakers, self._shaping, self._config, self._device = speakers, shaping, config, device
        self._distortion_loss = GuardDistortionLoss(config, shaping).to(device)
        self._optimizer = Muon(self._parameters, config.learning_rate)
        self._lstm_states = torch.zeros(_MICRO_BATCH_COUNT, micro_batch_size, STATE_SIZE, device=device)

    def step(self) -> None:
        """Run one training step and update `averaged_network`."""
        with partition_threads(self._device, _MICRO_BATCH_COUNT) as worker_count:
            micro_batch_gradients = list(map_ordered(self._run_micro_batch, range(_MICRO_BATCH_COUNT), worker_count))
        for parameter, *gradients in zip(self._parameters, *micro_batch_gradients, strict=True):
            parameter.grad = torch.stack(gradients).sum(dim=0)
        self.completed_steps += 1
        self._optimizer.param_groups[0]["lr"] = self._compute_learning_rate()
        self._optimizer.step()
        self._optimizer.zero_grad()

        averaging_weight = max(1 / _AVERAGING_STEPS, 3 / (self.completed_steps + 2))
        for averaged, parameter in zip(self.averaged_network.parameters(), self._network.parameters(), strict=True):
            averaged.data.lerp_(parameter.data, averaging_weight)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the arrays that `load_state_dict` needs to resume. They contain no audio."""
        arrays = {key: tensor.detach().cpu().numpy() for key, tensor in self._get_state_tensors().items()}
        return {"steps_done": np.array(self.completed_steps)} | arrays

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Resume from the result of `state_dict`. Other keys of `state` are ignored."""
        self.completed_steps = int(state["steps_done"])
        for key, tensor in self._get_state_tensors().items():
            tensor.data.copy_(torch.from_numpy(state[key]))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        """Return the mutable tensors, keyed by index. Users' enrollment checkpoints depend on this order."""
        momentum_buffers = map(self._optimizer.get_momentum_buffer, self._parameters)
        tensors = [*self._parameters, *self.averaged_network.parameters(), *momentum_buffers]
        tensors += [self._lstm_states, self.quality_weight]
        return {str(index): tensor for index, tensor in enumerate(tensors)}

    def _compute_learning_rate(self) -> float:
        """Return the current step's rate: a linear warmup, a constant phase, and a linear decay to 5%."""
        remaining_fraction = 1 - self.completed_steps / self._config.steps
        scale = min(1, self.completed_steps / _WARMUP_STEPS, 1.5 * remaining_fraction + 0.05)
        return self._config.learning_rate * scale

    def _run_micro_batch(self, micro_batch_index: int) -> list[Tensor]:
        return self.compute_gradients(self.draw_inputs(micro_batch_index))

    def draw_inputs(self, micro_batch_index: int) -> TrainingInputs:
        """Sample and analyze a micro-batch of the current step on the host, and copy it to the device."""
        rng, device = np.random.default_rng([self.completed_steps, micro_batch_index]), self._device
        lstm_states = self._lstm_states[micro_batch_index]
        speaker_indices = rng.integers(len(self._speakers), size=len(lstm_states))
        speakers = [self._speakers[index] for index in speaker_indices.tolist()]
        clips = np.stack([augment_speech(speaker.speech, _CLIP_LENGTH, rng) for speaker in speakers])
        mode_draw = rng.random()
        hop_ms = GUARD_HOPS_MS[0] if mode_draw < _SHORT_HOP_PROBABILITY else GUARD_STEP_MS
        shaping = self._shaping.model_copy(update={"hop_ms": hop_ms})
        keeps_state = rng.random((len(clips), 1)) > _STATE_RESET_PROBABILITY
        return TrainingInputs(
            clean=to_device(clips, device),
            shaper=DifferentiableShaper.from_clips(clips, ENCODER_SAMPLE_RATE, shaping, device),
            frames_per_step=GUARD_STEP_MS // hop_ms,
            uses_lookahead=mode_draw > 1 - _LOOKAHEAD_PROBABILITY,
            speaker_embeddings=self._stack_embeddings(speakers),
            frame_offset=to_device(rng.integers(ANALYSIS_HOP_LENGTH, size=1), device),
            lstm_states=lstm_states,
            keeps_state=to_device(keeps_state, device),
            windows={encoder: self._draw_windows(encoder, speaker_indices, rng) for encoder in speakers[0].centroids},
            skipped_surrogates=rng.permutation(len(SURROGATE_NAMES))[_SURROGATES_PER_MICRO_BATCH:].tolist(),
        )

    @torch.no_grad()
    def shape_clips(self, clips: Floats) -> Floats:
        """Return `clips` (clips, samples) at 16 kHz as `averaged_network` shapes them in a stream.

        Clip `i` is of speaker `i`, or of the only speaker.
        """
        shaping = self._shaping.model_copy(update={"hop_ms": GUARD_STEP_MS})
        shaper = DifferentiableShaper.from_clips(clips, ENCODER_SAMPLE_RATE, shaping, self._device)
        power = shaper.compute_power() / shaper.stft.full_scale_power
        states = torch.zeros(len(clips), STATE_SIZE, device=self._device)
        embeddings = self._stack_embeddings(self._speakers[: len(clips)])
        normalized_gains, _ = self.averaged_network.predict_gains(power, states, embeddings, uses_lookahead=False)
        return shaper(shaper.compute_perturbation(normalized_gains * shaper.max_gain_db)).cpu().numpy()

    def compute_gradients(self, inputs: TrainingInputs) -> list[Tensor]:
        """Return each parameter's gradient, scaled to a total L2 norm of 1. No value is drawn or read back."""
        shaper, frames_per_step = inputs.shaper, inputs.frames_per_step
        power = shaper.compute_power()
        network_input = power[:, ::frames_per_step] / shaper.stft.full_scale_power
        normalized_gains, next_states = self._network.predict_gains(
            network_input,
            inputs.lstm_states * inputs.keeps_state,
            inputs.speaker_embeddings,
            uses_lookahead=inputs.uses_lookahead,
        )
        inputs.lstm_states.copy_(next_states.detach().clamp(-GUARD_STATE_BOUND, GUARD_STATE_BOUND))
        # The losses' gradients are weighted and summed at the gains, so the network needs only one backward pass.
        gains_db = (normalized_gains * shaper.max_gain_db).detach().requires_grad_()
        frame_gains_db = gains_db.repeat_interleave(frames_per_step, dim=1)[:, : power.shape[1]]
        perturbation = shaper.compute_perturbation(frame_gains_db)
        shaped = shaper(perturbation)

        quality_loss = self._distortion_loss(inputs.clean, shaped, inputs.frame_offset)
        if self._config.loss_weights.budget_usage_weight:
            energy_mask = compute_energy_mask(power.sum(dim=2))[..., None]
            quality_loss = quality_loss + self._distortion_loss.perceptual_loss.compute_budget_usage_loss(
                perturbation, shaper.perturbation_bound, energy_mask / energy_mask.sum().clamp(min=1)
            )
        (gain_gradient,) = torch.autograd.grad(self.quality_weight * quality_loss, gains_db, retain_graph=True)
        for encoder in inputs.windows:
            gain_gradient += self._compute_speaker_gradient(encoder, inputs, shaped, gains_db)
        if self._config.disturbance_weight:
            # The base guard leaves the band at 60 Hz unchanged. A change of hum or rumble there can cost a point of
            # PESQ, through a discontinuity that `DisturbanceModel` lacks, and a high-pass filter would remove it.
            gain_gradient[..., 0] = 0

        gradients = torch.autograd.grad(normalized_gains, self._parameters, gain_gradient)
        # Normalization prevents one clip from dominating the step.
        total_norm = torch.stack([gradient.norm() for gradient in gradients]).norm() + 1e-20
        return [gradient.nan_to_num(0, 0, 0) / total_norm.nan_to_num(1) for gradient in gradients]

    def _stack_embeddings(self, speakers: Sequence[TrainingSpeaker]) -> Tensor:
        return to_device(np.stack([speaker.embedding for speaker in speakers]), self._device)

    def _draw_windows(self, encoder: Encoder, speaker_indices: np.ndarray, rng: np.random.Generator) -> TrainingWindows:
        windows_per_clip = max(_CLIP_LENGTH // round(encoder.config.window_s * ENCODER_SAMPLE_RATE), 1)
        start = rng.integers(_CLIP_LENGTH) if windows_per_clip > 1 else 0  # Randomizes the window boundaries.
        window_speakers = speaker_indices.repeat(windows_per_clip)
        centroids = np.stack([self._speakers[index].centroids[encoder] for index in window_speakers.tolist()])
        subspace_weight = self._config.speaker_subspace_weight.get(encoder.name, 0)
        values_shape = encoder.random_values_shape if isinstance(encoder, SurrogateEnsemble) else (0,)
        arrays = (
            (start + np.arange(_CLIP_LENGTH - _CLIP_LENGTH % windows_per_clip)) % _CLIP_LENGTH,
            centroids,
            subspace_weight * compute_subspace_offsets(encoder.weights_digest, centroids),
            (window_speakers[:, None] == window_speakers).astype(np.float32),
            rng.random((len(window_speakers), EOT_VALUE_COUNT), np.float32),
            rng.random((len(window_speakers), *values_shape), np.float32),
        )
        return TrainingWindows(*(to_device(array, self._device) for array in arrays))

    def _compute_speaker_gradient(
        self, encoder: Encoder, inputs: TrainingInputs, shaped: Tensor, gains_db: Tensor
    ) -> Tensor:
        """Return the gradient of `encoder`'s loss on `shaped` (clips, samples), with its adaptive weight as L1 norm."""
        windows = inputs.windows[encoder]
        centroids = windows.centroids
        samples = shaped.index_select(1, windows.sample_indices).view(len(centroids), -1)
        transformed = apply_eot(samples, 0, _MIN_SNR_DB, windows.eot_values)
        if isinstance(encoder, SurrogateEnsemble):
            embeddings = encoder.embed_augmented(transformed, windows.surrogate_values, inputs.skipped_surrogates)
            target_score, weight = SURROGATE_TARGET_SCORE, self._config.surrogate_weight
        else:
            embeddings = embed_with_grad(encoder, transformed)
            target_score, weight = self._config.target_score, 1
        loss, window_weights = compute_speaker_loss(
            embeddings,
            centroids,
            centroids,
            windows.same_speaker,
            encoder.calibration,
            target_score,
            windows.subspace_offsets,
        )
        gradient = compute_gain_gradient(loss, shaped, gains_db)
        return weight * window_weights.mean() * gradient / (gradient.abs().sum() + 1e-20)
