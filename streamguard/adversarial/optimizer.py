"""Finds band gains, within the perturbation bound, that lower every encoder's score for the speaker."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.gain_optimizer import GainOptimizer
from streamguard.config.preset import MIN_SCORE, OptimizerConfig
from streamguard.runtime.parallel import map_ordered
from streamguard.scoring.scorer import RENDER_DECISION_SCORE

# The step size at a round's first and last update, as a fraction of max_gain_db.
_FIRST_ROUND_STEP_SIZES, _SHORT_ROUND_STEP_SIZES, _LONG_ROUND_STEP_SIZES = (0.3, 0.025), (0.2, 0.025), (0.4, 0.05)
# Without momentum, a short round of larger steps would add the gradient's noise to gains that have converged.
_FINE_ROUND_STEP_SIZES = (0.1, 0.02)
# After this many short rounds, a score is on a plateau that only many large steps leave. They cost quality and time,
# so a segment within the tolerance of the stop score does not get them.
_SHORT_ROUND_COUNT, _LONG_ROUND_STEP_COUNT, _LONG_ROUND_TOLERANCE = 2, 18, 0.1
# The target encoders have priority: each extra round multiplies the quality and surrogate losses by this.
_AUXILIARY_LOSS_FACTOR = 0.7
# Extra rounds add less noise to the encoders' input. In hard speech, that noise hides the gradient.
_EXTRA_ROUND_SNR_OFFSET_DB = 15
# The first steps of a round move the gains too far for the ASR feature loss or the score feedback to be of use.
_COARSE_FRACTION = 0.5
# Speech leaves an extra round once its estimate is this far under the stop score.
_ESTIMATE_MARGIN = 0.2
_REUSE_EXPONENT = 2.5  # Over 1, so that the later gradients are reused more.


def optimize_chunks(optimizer: GainOptimizer, progress: Callable[[float], None], worker_count: int) -> None:
    """Run one round over the active speech, then extra rounds over the segments that still reach the stop score.

    Args:
        optimizer: Its states receive the gains.
        progress: Called with each completed fraction of the work. The fractions sum to 1.
        worker_count: The number of chunks to score in parallel between rounds.

    Raises:
        EncoderError: If an encoder is not differentiable.
    """
    config = optimizer.config
    early_stop_score = max(config.early_stop_score, config.stop_score - _ESTIMATE_MARGIN)

    optimizer.start_round(auxiliary_weight=1)
    step_sizes = _make_step_sizes(config, _FIRST_ROUND_STEP_SIZES, config.steps)
    coarse_count = int(_COARSE_FRACTION * config.steps)
    _run_round(optimizer, step_sizes, coarse_count, config.early_stop_score, lambda fraction: progress(0.8 * fraction))
    for extra_round in range(1, config.max_extra_rounds + 1):
        if extra_round <= _SHORT_ROUND_COUNT:
            stop_score, size_range, step_count = config.stop_score, _SHORT_ROUND_STEP_SIZES, (config.steps + 1) // 2
            size_range = size_range if config.momentum else _FINE_ROUND_STEP_SIZES
        else:
            stop_score = min(config.stop_score + _LONG_ROUND_TOLERANCE, RENDER_DECISION_SCORE)
            size_range, step_count = _LONG_ROUND_STEP_SIZES, _LONG_ROUND_STEP_COUNT
        if not sum(map_ordered(partial(_verify_chunk, stop_score=stop_score), optimizer.states, worker_count)):
            break
        optimizer.start_round(_AUXILIARY_LOSS_FACTOR**extra_round, _EXTRA_ROUND_SNR_OFFSET_DB)
        step_sizes = _make_step_sizes(config, size_range, step_count)
        coarse_count = int(_COARSE_FRACTION * step_count) if config.momentum else 0
        _run_round(optimizer, step_sizes, coarse_count, early_stop_score, lambda _: progress(0))
    progress(0.2)


def _verify_chunk(state: ChunkState, stop_score: float) -> bool:
    state.verify_segments(stop_score)
    return bool(state.active_mask.any())


def _make_step_sizes(config: OptimizerConfig, size_range: tuple[float, float], step_count: int) -> list[np.ndarray]:
    """Return the sizes of each step's updates. They decrease, so a later gradient stays valid for more updates."""
    sizes = config.step_size_scale * np.linspace(*size_range, step_count * config.inner_steps)
    indices = np.arange(1, step_count)
    reuse_counts = (config.inner_steps - 1) * step_count * (indices / step_count) ** _REUSE_EXPONENT
    return np.split(sizes, indices + reuse_counts.round().astype(int))


def _run_round(
    optimizer: GainOptimizer,
    step_sizes: list[np.ndarray],
    coarse_step_count: int,
    early_stop_score: float,
    progress: Callable[[float], None],
) -> None:
    """Take a step for each item of `step_sizes`, and drop speech whose estimate is under `early_stop_score`.

    The ASR feature loss starts after `coarse_step_count` steps, and the score feedback one step earlier. No speech is
    dropped until an estimate includes the effect of that loss.
    """
    step_count = len(step_sizes)
    first_drop_index = 1 + coarse_step_count * optimizer.has_asr_loss
    for index, inner_step_sizes in enumerate(step_sizes):
        inputs = optimizer.draw_inputs(index, inner_step_sizes, uses_feedback=index + 1 >= coarse_step_count)
        with torch.enable_grad():
            optimizer.run_step(inputs, uses_asr_loss=index >= coarse_step_count)
        progress(1 / step_count)
        if not (first_drop_index <= index < step_count - 1 and early_stop_score > MIN_SCORE):
            continue
        optimizer.estimate_segments()
        if sum(state.drop_finished_segments(early_stop_score) for state in optimizer.states):
            if not any(state.active_mask.any() for state in optimizer.states):
                progress(1 - (index + 1) / step_count)
                break
            optimizer.pack_active_speech()
    optimizer.store_gains()
