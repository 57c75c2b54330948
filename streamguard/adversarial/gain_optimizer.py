"""The optimizer's step: one gradient of each encoder, reused for several Adam updates on the quality losses.

The encoders take most of the time. The quality losses are cheaper, and their gradient changes faster.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.differentiable_shaper import compute_gain_gradient
from streamguard.adversarial.losses.asr_features import WhisperFeatureExtractor
from streamguard.adversarial.losses.packed_asr import PackedAsrLoss
from streamguard.adversarial.losses.perceptual import ANALYSIS_HOP_LENGTH, PerceptualLoss, make_analysis_band_matrix
from streamguard.adversarial.losses.speaker import embed_with_grad
from streamguard.adversarial.packed_batch import PackedBatch
from streamguard.adversarial.surrogates.ensemble import SURROGATE_TARGET_SCORE, SurrogateEnsemble
from streamguard.adversarial.transforms.eot import apply_eot
from streamguard.adversarial.window_sampler import WindowBatch, WindowSampler
from streamguard.config.preset import OptimizerPreset
from streamguard.encoders.encoder import Encoder
from streamguard.runtime.parallel import borrow_idle_cpus, map_ordered
from streamguard.runtime.torch_device import split_micro_batches, to_device
from streamguard.scoring.reference import SegmentEmbeddings

_MAKEUP_STEP_SIZE, _MAX_LONG_TERM_GAIN_DB = 0.6, 3
_MIN_SECOND_MOMENT_WEIGHT = 0.4  # 1 - beta2. Earlier updates use the plain mean, which needs no bias correction.
# A speaker's weight grows by this factor for each unit by which its pooled score exceeds the stop score less a margin.
_FEEDBACK_GAIN, _FEEDBACK_MARGIN, _MAX_FEEDBACK_WEIGHT = 3, 0.2, 3
_FRAME_OFFSET_STRIDE = 99  # Near the golden section of the analysis hop, so that any few offsets are spread evenly.


class StepInputs(NamedTuple):
    """All that differs between steps, as tensors."""

    windows: dict[Encoder, WindowBatch]
    step_sizes: Tensor  # (updates,), as fractions of `max_gain_db`
    feedback_gain: Tensor  # (1,)


class _WindowResults(NamedTuple):
    gradients: Tensor  # (windows, samples), of the speaker loss
    embeddings: Tensor  # (windows, size), unit vectors
    weights: Tensor  # (windows,)


class GainOptimizer:
    """Optimizes the gains of a batch of chunks as one tensor.

    Args:
        states: The chunks, all with the same encoders.
        preset: The shaping and optimizer settings.
        device: Where the tensors are allocated.
        whisper: The feature extractor of the ASR feature loss, or None to disable that loss.
        surrogates: Attacked together with the target encoders, but never scored.
        max_borrowed_cpus: The most idle CPUs to use for the encoders, as at the end of a file, when few batches remain.
    """

    def __init__(
        self,
        states: Sequence[ChunkState],
        preset: OptimizerPreset,
        device: torch.device,
        whisper: WhisperFeatureExtractor | None = None,
        surrogates: SurrogateEnsemble | None = None,
        max_borrowed_cpus: int = 0,
    ) -> None:
        self.states, self.config, self._shaping = states, preset.optimizer, preset.shaping
        self._device, self._whisper, self._max_borrowed_cpus = device, whisper, max_borrowed_cpus
        self._perceptual_loss = PerceptualLoss(self.config.loss_weights).to(device)
        self._analysis_band_matrix = to_device(make_analysis_band_matrix(preset.shaping), device)
        self._references = {
            encoder: [state.targets[encoder] for state in states] for encoder in states[0].reference.clean
        }
        self._quality_weight = self.config.single_target.quality_weight if len(self._references) == 1 else 1
        if [encoder.config.architecture for encoder in self._references] == ["ge2e"]:
            inner_steps = min(self.config.inner_steps, self.config.single_target.max_ge2e_inner_steps)
            self.config = self.config.model_copy(update={"inner_steps": inner_steps})
        weights = {encoder: self.config.encoder_weights.get(encoder.name, 1) for encoder in self._references}
        self._target_weights = {encoder: len(weights) * w / sum(weights.values()) for encoder, w in weights.items()}
        if surrogates:
            self._references[surrogates] = [_embed_clean_segments(surrogates, state) for state in states]
        self._gains_db = to_device(np.concatenate([state.gains_db for state in states], dtype=np.float32), device)
        self.has_asr_loss = whisper is not None

    def start_round(self, auxiliary_weight: float, snr_offset_db: float = 0) -> None:
        """Reset Adam, and pack the active speech.

        Args:
            auxiliary_weight: Scales all losses but the target encoders'.
            snr_offset_db: Added to the preset's `min_snr_db`.
        """
        self._auxiliary_weight, self._min_snr_db = auxiliary_weight, self.config.min_snr_db + snr_offset_db
        self._update_count = torch.zeros((), dtype=torch.int64, device=self._device)
        self._first_moment, self._second_moment = torch.zeros_like(self._gains_db), torch.zeros_like(self._gains_db)
        for state in self.states:
            state.invalidate_active_segments()
        self.pack_active_speech()

    def pack_active_speech(self) -> None:
        """Rebuild the batch from the states' active masks, of which at least one must not be empty."""
        self._batch = batch = PackedBatch(self.states, self._shaping, self._device)
        self._active_counts = batch.sum_by_chunk(batch.gain_mask, batch.gain_chunks).clamp(min=1)
        self._samplers: dict[Encoder, WindowSampler] = {}
        for encoder, references in self._references.items():
            subspace_weight = self.config.speaker_subspace_weight.get(encoder.name, 0)
            values_shape = encoder.random_values_shape if isinstance(encoder, SurrogateEnsemble) else (0,)
            self._samplers[encoder] = WindowSampler(
                encoder, batch.mixes, self._device, references, subspace_weight, values_shape
            )
        self._alternative_offset = None
        if any(mix.state.signals.alternative_offset is not None for mix in batch.mixes):
            self._alternative_offset = batch.pack_waveform(_get_alternative_offset)
        self._asr_loss = PackedAsrLoss(self._whisper, batch) if self._whisper else None

    def draw_inputs(self, step_index: int, step_sizes: np.ndarray, *, uses_feedback: bool = False) -> StepInputs:
        """Prepare a step on the host.

        Args:
            step_index: Counted within the round.
            step_sizes: One entry for each update.
            uses_feedback: Whether speakers whose score is near the stop score, or over it, get a larger weight.
        """
        windows = {encoder: sampler.draw_windows(step_index) for encoder, sampler in self._samplers.items()}
        arrays = step_sizes, [_FEEDBACK_GAIN * uses_feedback]
        return StepInputs(windows, *(to_device(np.array(array, np.float32), self._device) for array in arrays))

    def run_step(self, inputs: StepInputs, *, uses_asr_loss: bool) -> None:
        """Update the gains in place.

        A step reads no value back, draws none, and runs the same operators for any number of chunks.
        """
        gains_db = self._gains_db.detach().requires_grad_()
        (shaped,) = self._batch.shaper(self._batch.compute_perturbation(gains_db))
        samples = {encoder: self._transform_windows(encoder, inputs, shaped) for encoder in self._samplers}
        gradient = torch.zeros_like(gains_db)
        for encoder, results in self._differentiate_encoders(inputs, samples).items():
            self._samplers[encoder].latest_embeddings.copy_(results.embeddings.nan_to_num())
            gain_gradient = compute_gain_gradient((samples[encoder] * results.gradients).sum(), shaped, gains_db)
            weight = self._target_weights.get(encoder, self.config.surrogate_weight * self._auxiliary_weight)
            gradient += weight * self._normalize_gradient(encoder, gain_gradient, results.weights)
        gradient /= self._active_counts[self._batch.gain_chunks]

        for step_size in inputs.step_sizes:
            quality_gradient, long_term_error_db = self._compute_quality_gradient(uses_asr_loss=uses_asr_loss)
            self._update_gains(gradient + quality_gradient, long_term_error_db, step_size)

    def estimate_segments(self) -> None:
        """Read back the embeddings of the latest `run_step`, as the states' estimated `output_embeddings`."""
        for encoder in self._target_weights:
            self._samplers[encoder].estimate_segments()

    def store_gains(self) -> None:
        """Read the gains back into the states."""
        chunk_gains = self._gains_db.cpu().split([len(state.gains_db) for state in self.states])
        for state, gains_db in zip(self.states, chunk_gains, strict=True):
            state.gains_db = gains_db.numpy().copy()

    def _transform_windows(self, encoder: Encoder, inputs: StepInputs, shaped: Tensor) -> Tensor:
        """Return the input (windows, samples) of `encoder`, differentiable with respect to `shaped`."""
        windows = inputs.windows[encoder]
        samples = self._samplers[encoder].cut_windows(windows, shaped, self._alternative_offset)
        return apply_eot(samples, self.config.lowpass_probability, self._min_snr_db, windows.eot_values)

    def _differentiate_encoders(
        self, inputs: StepInputs, samples: dict[Encoder, Tensor]
    ) -> dict[Encoder, _WindowResults]:
        """Run the micro-batches of all encoders. The result does not depend on the number of CPUs that are idle."""
        jobs = [(encoder, rows) for encoder in reversed(samples) for rows in split_micro_batches(samples[encoder])]

        def run_job(job: tuple[Encoder, slice]) -> _WindowResults:
            encoder, rows = job
            return self._differentiate_windows(encoder, inputs, rows, samples[encoder][rows].detach().requires_grad_())

        results: dict[Encoder, list[_WindowResults]] = {encoder: [] for encoder in samples}
        with borrow_idle_cpus(min(self._max_borrowed_cpus, len(jobs) - 1)) as cpu_count:
            for (encoder, _), result in zip(jobs, map_ordered(run_job, jobs, 1 + cpu_count), strict=True):
                results[encoder].append(result)
        return {encoder: _WindowResults(*map(torch.cat, zip(*rows, strict=True))) for encoder, rows in results.items()}

    def _normalize_gradient(self, encoder: Encoder, gradient: Tensor, window_weights: Tensor) -> Tensor:
        """Scale `gradient` (gains, bands) to a mean L1 norm per frame of its chunk's mean window weight.

        The encoders' gradient norms differ by large factors, so unscaled they would override the weights.
        """
        batch, sampler = self._batch, self._samplers[encoder]
        gradient = gradient * batch.gain_mask
        window_counts = batch.sum_by_chunk(torch.ones_like(window_weights), sampler.window_chunks)
        chunk_weights = batch.sum_by_chunk(window_weights.nan_to_num(), sampler.window_chunks) / window_counts.clamp(1)
        mean_norms = batch.sum_by_chunk(gradient.abs().sum(dim=1), batch.gain_chunks) / self._active_counts[:, 0]
        return gradient * (chunk_weights / (mean_norms + 1e-20))[batch.gain_chunks, None]

    def _differentiate_windows(
        self, encoder: Encoder, inputs: StepInputs, rows: slice, samples: Tensor
    ) -> _WindowResults:
        """Run `encoder` forward and backward on `samples`, the windows at `rows`."""
        windows = inputs.windows[encoder]
        if isinstance(encoder, SurrogateEnsemble):
            embeddings = encoder.embed_augmented(samples, windows.encoder_values[rows])
            target_score = SURROGATE_TARGET_SCORE
        else:
            embeddings, target_score = embed_with_grad(encoder, samples), self.config.target_score
        embeddings = torch.nn.functional.normalize(embeddings, dim=1)
        loss, weights, pooled_cosines = self._samplers[encoder].compute_loss(windows, rows, embeddings, target_score)
        (gradient,) = torch.autograd.grad(loss, samples)
        if encoder in self._target_weights:
            excess = encoder.calibration.normalize_score(pooled_cosines) - self.config.stop_score + _FEEDBACK_MARGIN
            feedback_weights = (1 + inputs.feedback_gain * excess).clamp(1, _MAX_FEEDBACK_WEIGHT)
            gradient, weights = gradient * feedback_weights[:, None], weights * feedback_weights
        return _WindowResults(gradient, embeddings.detach(), weights)

    def _compute_quality_gradient(self, *, uses_asr_loss: bool) -> tuple[Tensor, Tensor]:
        """Return the gradient (gains, bands), and the change (chunks, bands) of the active speech's spectrum in dB."""
        batch, perceptual_loss = self._batch, self._perceptual_loss
        gains_db = self._gains_db.detach().requires_grad_()
        perturbation = batch.compute_perturbation(gains_db)
        frame_offset = self._update_count * _FRAME_OFFSET_STRIDE % ANALYSIS_HOP_LENGTH
        clean_power = perceptual_loss.compute_power(batch.clean, frame_offset)
        shaped = batch.shaper(perturbation)
        shaped_power = perceptual_loss.compute_power(shaped, frame_offset)
        loss = perceptual_loss(clean_power, shaped_power, batch.levels, batch.analysis_weights)
        if self.config.loss_weights.budget_usage_weight:
            bound = batch.shaper.perturbation_bound
            loss = loss + perceptual_loss.compute_budget_usage_loss(perturbation, bound, batch.budget_weights)
        if self._asr_loss and uses_asr_loss:
            loss = loss + self.config.asr_loss_weight * self._asr_loss(shaped[0])
        (gradient,) = torch.autograd.grad(self._auxiliary_weight * self._quality_weight * loss, gains_db)

        clean_spectrum, shaped_spectrum = (
            batch.sum_by_chunk((power @ self._analysis_band_matrix * batch.analysis_weights)[0], batch.analysis_chunks)
            for power in (clean_power, shaped_power.detach())
        )
        return gradient, 10 * ((shaped_spectrum + 1e-15) / (clean_spectrum + 1e-15)).log10()

    def _update_gains(self, gradient: Tensor, long_term_error_db: Tensor, step_size: Tensor) -> None:
        """Take one Adam step that keeps each band's long-term level.

        A static EQ is audible, and an attacker could invert it. The level is corrected by feedback, because the bound
        clips boosts sooner than cuts, and adjacent frames partly cancel.
        """
        batch, chunk_indices, max_gain_db = self._batch, self._batch.gain_chunks, self._shaping.max_gain_db
        power_fractions, long_term_gain_db = self._measure_long_term_gain()
        gradient = gradient * batch.gain_mask
        gradient -= power_fractions * batch.sum_by_chunk(gradient, chunk_indices)[chunk_indices]
        mean_squares = batch.sum_by_chunk(gradient.square().mean(dim=1, keepdim=True), chunk_indices)
        gradient /= ((mean_squares / self._active_counts).sqrt() + 1e-20)[chunk_indices]

        self._update_count += 1
        self._first_moment.lerp_(gradient, 1 - self.config.momentum)
        self._second_moment.lerp_(gradient.square(), (1 / self._update_count).clamp(min=_MIN_SECOND_MOMENT_WEIGHT))
        direction = self._first_moment / (self._second_moment.sqrt() + self.config.adam_epsilon) * batch.gain_mask
        self._gains_db -= step_size * max_gain_db / (1 - self.config.momentum**self._update_count) * direction
        self._gains_db.lerp_(self._gains_db.clamp(-max_gain_db, max_gain_db), batch.gain_mask)

        target_gain_db = long_term_gain_db - _MAKEUP_STEP_SIZE * long_term_error_db
        target_gain_db.clamp_(-_MAX_LONG_TERM_GAIN_DB, _MAX_LONG_TERM_GAIN_DB)
        self._gains_db += (target_gain_db - self._measure_long_term_gain()[1])[chunk_indices] * batch.gain_mask

    def _measure_long_term_gain(self) -> tuple[Tensor, Tensor]:
        """Return each gain's fraction of its band's output power, and the mean gain (chunks, bands) in dB."""
        batch = self._batch
        shaped_power = batch.band_power * (self._gains_db * (np.log(10) / 10)).exp()
        shaped_total = batch.sum_by_chunk(shaped_power, batch.gain_chunks) + 1e-20
        clean_total = batch.sum_by_chunk(batch.band_power, batch.gain_chunks) + 1e-20
        return shaped_power / shaped_total[batch.gain_chunks], 10 * (shaped_total / clean_total).log10()


def _get_alternative_offset(state: ChunkState) -> np.ndarray:
    offset = state.signals.alternative_offset
    return np.zeros_like(state.signals.clean_mixes) if offset is None else offset


def _embed_clean_segments(encoder: Encoder, state: ChunkState) -> SegmentEmbeddings:
    embeddings = state.reference.segmentation.embed_segments(encoder, state.signals.clean_mixes)
    return SegmentEmbeddings.from_embeddings(embeddings, encoder.calibration)
