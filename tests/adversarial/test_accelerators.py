"""Checks GPU behavior on torch's `meta` device, which shares no memory with the host and fails if a value is read."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch._dynamo  # `meta` imports it lazily, which fails while `torch.autocast` is mocked.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import streamguard
from streamguard.adversarial.gain_optimizer import GainOptimizer
from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.guard_trainer import GuardTrainer, TrainingSpeaker
from streamguard.adversarial.losses.asr_features import load_whisper_features
from streamguard.adversarial.optimizer import optimize_chunks
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.chunks import Chunk
from streamguard.config.preset import load_preset
from streamguard.encoders.config import Calibration
from streamguard.encoders.loading import load_encoder
from streamguard.protection.renderers import optimizer as optimizer_renderer
from streamguard.protection.renderers.factory import create_renderer
from streamguard.research.voice_guard.attack import VoiceGuardAttack, run_adam
from streamguard.runtime.asr_weights import fetch_asr_weights
from streamguard.runtime.torch_device import get_batch_duration_s
from tests.support.architectures import ARCHITECTURES, export_random_graph
from tests.support.chunk_states import make_chunk_state

META = torch.device("meta")


class DeviceTransferMonitor(TorchDispatchMode):
    """Counts copies between devices, and fails on any other operation that mixes devices, which `meta` may allow.

    `operations` lists each kernel with its scalar arguments and tensor shapes.
    """

    def __init__(self):
        super().__init__()
        self.transfer_count, self.operations = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        leaves = tree_leaves([args, kwargs, result])
        tensors = filter(torch.is_tensor, leaves)
        if not operation.is_view:
            self.operations.append((operation, [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves]))
        devices = {tensor.device for tensor in tensors if tensor.ndim}
        if operation is torch.ops.aten._to_copy.default:
            self.transfer_count += len(devices) > 1
        else:
            assert len(devices) < 2, operation
        return result


@pytest.fixture
def meta_device_mocks(monkeypatch):
    """Mock autocast, which `meta` lacks, and its LSTM, which is slow for long sequences."""
    lstm_forward = torch.nn.LSTM.forward
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())

    def run_first_step_only(self, sequence, state=None):
        outputs, state = lstm_forward(self, sequence[:, :1], state)
        return outputs.expand(-1, sequence.shape[1], -1), state

    monkeypatch.setattr(torch.nn.LSTM, "forward", run_first_step_only)


def copy_to_meta(encoder):
    meta_encoder = replace(encoder, build_module=lambda: copy.deepcopy(encoder.module).to(META))
    meta_encoder.calibration = Calibration(nontarget_mean=0.5, threshold=0.7, source="test")
    return meta_encoder


@pytest.mark.parametrize("preset_name", ["balanced", "shifted"])
def test_optimizer_step_is_static_and_independent_of_chunk_count(meta_device_mocks, ge2e_encoder, speech, preset_name):
    """These are the conditions for capturing a step as a CUDA graph."""
    preset, encoder = load_preset(preset_name), copy_to_meta(ge2e_encoder)
    surrogates = load_surrogates(META) if preset.optimizer.surrogate_weight else None
    whisper = load_whisper_features(fetch_asr_weights(), META)
    clips = [np.stack([speech[:30_000], speech[-30_000:]], axis=1), speech[:40_000, None], speech[:25_000, None]]
    states = [make_chunk_state(clip, [encoder], preset) for clip in clips]

    def trace_step(optimizer, step_index):
        inputs = optimizer.draw_inputs(step_index, np.full(preset.optimizer.inner_steps, 0.1 / (step_index + 1)))
        with DeviceTransferMonitor() as monitor:
            optimizer.run_step(inputs, uses_asr_loss=True)
        assert monitor.transfer_count == 0
        return monitor.operations

    single, batch = (GainOptimizer(chunks, preset, META, whisper, surrogates) for chunks in (states[:1], states))
    for optimizer in (single, batch):
        optimizer.start_round(1)
        optimizer.run_step(optimizer.draw_inputs(0, np.ones(1)), uses_asr_loss=True)  # Fills the caches.
    batch_operations = trace_step(batch, 1)
    assert trace_step(batch, 2) == batch_operations
    assert len(trace_step(single, 1)) == len(batch_operations)


def test_guard_training_step_does_not_synchronize(meta_device_mocks, ge2e_encoder, speech):
    preset = load_preset("live")
    speaker = TrainingSpeaker(speech, {copy_to_meta(ge2e_encoder): ge2e_encoder.embed(speech)})
    surrogates = load_surrogates(META)
    speaker.centroids[surrogates] = surrogates.embed(speech[:16_000])
    trainer = GuardTrainer(GuardNetwork(), [speaker], preset.shaping, preset.enrollment, META)
    trainer.step()
    inputs = trainer.draw_inputs(0)
    with DeviceTransferMonitor() as monitor:
        trainer.compute_gradients(inputs)
    assert monitor.transfer_count == 0
    assert all(parameter.is_meta for parameter in trainer.averaged_network.parameters())


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "campplus"])
def test_onnx_module_transfers_only_for_new_input_shape(architecture, tmp_path, campplus_path, request, monkeypatch):
    model_path = campplus_path
    if architecture in ARCHITECTURES:
        monkeypatch.setenv("STREAMGUARD_MODELS", str(tmp_path))
        model_path = tmp_path / "custom.onnx"
        model_path.write_bytes(export_random_graph(architecture))
    module = copy_to_meta(load_encoder(model_path)).module
    request.getfixturevalue("meta_device_mocks")
    waveforms = torch.zeros(2, 16_000, device=META, requires_grad=True)
    module(waveforms)
    with DeviceTransferMonitor() as monitor:
        module(waveforms).sum().backward()
    assert monitor.transfer_count == 0
    assert waveforms.grad.is_meta


def test_batch_duration_scales_with_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    durations_s = []
    for gigabytes in (2, 8, 80):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free_bytes=gigabytes * 1e9: (free_bytes, 80e9))
        durations_s.append(get_batch_duration_s(torch.device("cuda"), 2))
    assert durations_s[1] == 4 * durations_s[0]
    assert durations_s[2] >= 600


def test_batch_is_halved_on_out_of_memory(ge2e_encoder, speech, one_step_preset_args, monkeypatch):
    def limit_batch_size(max_batch_size):
        def optimize_or_fail(optimizer, *args):
            optimize_chunks(optimizer, *args)
            if len(optimizer.states) > max_batch_size:
                raise torch.OutOfMemoryError

        monkeypatch.setattr(optimizer_renderer, "optimize_chunks", optimize_or_fail)

    renderer = create_renderer(one_step_preset_args[1], encoders=[ge2e_encoder], device="cpu")
    chunks = [Chunk(index, 16_000, 0, speech[8000 * index :][:24_000, None], slice(0, 24_000)) for index in range(3)]
    progress_fractions = []
    limit_batch_size(1)
    results = list(renderer.analyze_chunks(chunks, 4.5, lambda _, fraction: progress_fractions.append(fraction)))
    assert [result.gains_db.any() for result in results] == [True] * 3
    assert sum(progress_fractions) == pytest.approx(3)
    limit_batch_size(0)
    with pytest.raises(streamguard.StreamGuardError, match="--device cpu"):
        list(renderer.analyze_chunks(chunks, 4.5, lambda *_: None))


def test_voice_guard_step_does_not_synchronize_or_transfer(meta_device_mocks, ge2e_encoder, speech):
    preset, clip = load_preset("voiceguard"), speech[:30_000]
    candidates = {copy_to_meta(ge2e_encoder): torch.ones(3, 256, device=META)}
    downmix_matrix = np.ones((1, 1), np.float32)
    attack = VoiceGuardAttack(
        [clip[:, None]], [downmix_matrix], [np.ones_like(clip)], candidates, preset.shaping, preset.voice_guard, META
    )

    def compute_loss(normalized_noise):
        return attack.compute_speaker_loss(normalized_noise) + attack.compute_masking_loss(normalized_noise)

    with DeviceTransferMonitor() as monitor:
        run_adam(attack.noise_bounds, compute_loss, 1, 1, lambda: None)
    assert monitor.transfer_count == 0
