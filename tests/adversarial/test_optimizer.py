"""The optimizer's packed batch, and its choice of the speech to spend encoder evaluations on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from streamguard.adversarial import gain_optimizer
from streamguard.adversarial.gain_optimizer import GainOptimizer
from streamguard.adversarial.optimizer import optimize_chunks
from streamguard.adversarial.packed_batch import PackedBatch
from streamguard.config.preset import SingleTargetConfig, load_preset
from streamguard.engine.shaper import apply_band_gains
from streamguard.runtime import parallel, torch_device
from tests.support.chunk_states import make_chunk_state

CPU = torch.device("cpu")


def make_preset(hop_ms=16, **settings):
    preset = load_preset()
    optimizer = preset.optimizer.model_copy(update={"max_extra_rounds": 0} | settings)
    return preset.model_copy(
        update={"optimizer": optimizer, "shaping": preset.shaping.model_copy(update={"hop_ms": hop_ms})}
    )


def run_optimizer(states, preset):
    fractions = []
    optimize_chunks(GainOptimizer(states, preset, CPU), fractions.append, 1)
    assert sum(fractions) == pytest.approx(1)


@pytest.fixture
def window_counts(monkeypatch):
    """The number of windows in each encoder gradient."""
    counts, embed_with_grad = [], gain_optimizer.embed_with_grad

    def record_windows(encoder, windows):
        counts.append(len(windows))
        return embed_with_grad(encoder, windows)

    monkeypatch.setattr(gain_optimizer, "embed_with_grad", record_windows)
    return counts


@pytest.mark.parametrize("hop_ms", [16, 5, 8])
def test_packed_waveform_equals_rendered_mixes_in_active_speech(ge2e_encoder, speech, other_speech, hop_ms):
    preset = make_preset(hop_ms)
    clips = [speech[:70_001, None], np.stack([speech[:30_000], other_speech[:30_000]], axis=1)]
    states = [make_chunk_state(clip, [ge2e_encoder], preset) for clip in clips]
    states[0].active_mask = states[0].active_mask & (np.arange(states[0].active_mask.shape[1]) // 40 != 1)
    batch = PackedBatch(states, preset.shaping, CPU)
    gains_db = torch.from_numpy(np.concatenate([10 * state.gains_db for state in states]))
    (packed,) = batch.shaper(batch.compute_perturbation(gains_db)).numpy()
    assert len(batch.mixes) > len(states)
    for mix in batch.mixes:
        rendered = apply_band_gains(clips[mix.chunk_index], 16_000, preset.shaping, 10 * mix.state.gains_db)
        expected, indices = rendered @ mix.state.reference.segmentation.mixes[mix.mix_index], mix.get_active_samples()
        np.testing.assert_allclose(packed[mix.locate_samples(indices)], expected[indices], atol=1e-5)


def test_gains_do_not_depend_on_other_chunks_in_batch(ge2e_encoder, speech, other_speech):
    preset = make_preset(steps=2)
    clips = [speech[:40_000, None], 0.2 * other_speech[:33_333, None], speech[:40_000, None]]
    alone, *together = (make_chunk_state(clip, [ge2e_encoder], preset) for clip in clips)
    run_optimizer([alone], preset)
    run_optimizer(together, preset)
    assert np.corrcoef(alone.gains_db.ravel(), together[1].gains_db.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("inner_steps", [1, 3])
def test_steps_counts_encoder_gradients(ge2e_encoder, speech, window_counts, inner_steps):
    preset = make_preset(steps=3, inner_steps=inner_steps, early_stop_score=-3, single_target=SingleTargetConfig())
    run_optimizer([make_chunk_state(speech[:32_000, None], [ge2e_encoder], preset)], preset)
    assert window_counts == [2, 2, 2]


def test_inner_steps_are_limited_only_with_single_target(ge2e_encoder, speech):
    preset = make_preset(inner_steps=4, single_target=SingleTargetConfig(max_ge2e_inner_steps=2))
    for encoders, expected in ([ge2e_encoder], 2), ([ge2e_encoder, replace(ge2e_encoder, name="copy")], 4):
        state = make_chunk_state(speech[:24_000, None], encoders, preset)
        assert GainOptimizer([state], preset, CPU).config.inner_steps == expected


def test_speech_with_its_margin_leaves_the_batch(ge2e_encoder, speech, window_counts):
    preset = make_preset(steps=12, early_stop_score=0.7)
    state = make_chunk_state(speech[:, None], [ge2e_encoder], preset)
    run_optimizer([state], preset)
    assert sum(window_counts) < 0.7 * 12 * window_counts[0]
    state.verify_segments(0.8)
    assert not state.active_mask.any()


def test_extra_round_changes_and_rescores_only_unprotected_segments(ge2e_encoder, speech, monkeypatch):
    preset = make_preset()
    protected, state = (make_chunk_state(speech[:, None], [ge2e_encoder], preset) for _ in range(2))
    run_optimizer([protected], preset)
    state.gains_db = protected.gains_db.copy()
    state.gains_db[-130:] = 0
    state.verify_segments(0.8)
    assert state.active_mask.any()
    run_optimizer([state], preset)
    np.testing.assert_array_equal(state.gains_db[:250], protected.gains_db[:250])

    segment_counts, embed_segments = [], ge2e_encoder.embed_segments
    monkeypatch.setattr(
        ge2e_encoder, "embed_segments", lambda rows: segment_counts.append(len(rows)) or embed_segments(rows)
    )
    state.verify_segments(0.8)
    state.verify_segments(0.8)
    assert not state.active_mask.any()
    assert len(segment_counts) == 1 and segment_counts[0] < len(state.reference.segmentation.segments)


def test_gains_do_not_depend_on_micro_batch_size(ge2e_encoder, speech, window_counts, monkeypatch):
    preset = make_preset(steps=2)
    whole, split = (make_chunk_state(speech[:64_000, None], [ge2e_encoder], preset) for _ in range(2))
    run_optimizer([whole], preset)
    monkeypatch.setattr(torch_device, "_MICRO_BATCH_SAMPLES", 1)
    run_optimizer([split], preset)
    assert window_counts[0] > 1 and set(window_counts[2:]) == {1}
    assert np.corrcoef(whole.gains_db.ravel(), split.gains_db.ravel())[0, 1] > 0.99


def test_gains_are_identical_with_borrowed_cpus(ge2e_encoder, speech, monkeypatch):
    monkeypatch.setattr(torch_device, "_MICRO_BATCH_SAMPLES", 1)
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 3)
    preset = make_preset(steps=2)
    states = [make_chunk_state(speech[:48_000, None], [ge2e_encoder], preset) for _ in range(2)]
    for state, max_borrowed_cpus in zip(states, (0, 2), strict=True):
        optimize_chunks(GainOptimizer([state], preset, CPU, max_borrowed_cpus=max_borrowed_cpus), lambda _: None, 1)
    np.testing.assert_array_equal(states[0].gains_db, states[1].gains_db)
    with parallel.borrow_idle_cpus(4) as idle_count:
        assert idle_count == 3


def test_score_feedback_lowers_score_that_is_over_stop_score(ge2e_encoder, speech):
    similarities = []
    for stop_score in (0.8, -2):
        preset = make_preset(steps=6, stop_score=stop_score)
        state = make_chunk_state(speech[:48_000, None], [ge2e_encoder], preset)
        run_optimizer([state], preset)
        state.verify_segments(stop_score)
        outputs = state.output_embeddings[ge2e_encoder][:, 0]
        similarities.append(state.reference.clean[ge2e_encoder].compute_similarities(outputs).max())
    assert similarities[1] < similarities[0] - 0.01


def test_segment_that_survives_short_rounds_gets_long_round(ge2e_encoder, speech, window_counts):
    preset = make_preset(steps=2, inner_steps=1, max_extra_rounds=3, stop_score=-3)
    run_optimizer([make_chunk_state(speech[:24_000, None], [ge2e_encoder], preset)], preset)
    assert len(window_counts) == 2 + 1 + 1 + 18
