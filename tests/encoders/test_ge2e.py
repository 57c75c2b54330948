import importlib
import sys

import numpy as np
import torch

from streamguard.audio.preprocessing import normalize_and_trim
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.ge2e import GE2E
from streamguard.runtime import model_store
from tests.support.reference_models import fetch_unpacked_wheel


def test_ge2e_matches_resemblyzer_on_real_speech(ge2e_encoder, real_speaker_clips, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(fetch_unpacked_wheel("resemblyzer"))])
    resemblyzer = importlib.import_module("resemblyzer")
    reference_encoder = resemblyzer.VoiceEncoder("cpu", verbose=False)
    for clips in real_speaker_clips:
        for clip in (clips[0], clips[1][:70_001] / 30, clips[2][:50_000] * 2, clips[3][16_000:32_000]):
            expected = reference_encoder.embed_utterance(resemblyzer.preprocess_wav(clip))
            assert ge2e_encoder.embed(clip) @ expected > 0.999


def test_torch_module_matches_onnx_export_at_any_length(ge2e_encoder, speech):
    module = GE2E.from_checkpoint(model_store.fetch_weights("ge2e", ge2e_encoder.config.source))
    for sample_count in (1, 8000, 25_600, 31_999, 100_000):
        batch = np.stack([speech[4000:][:sample_count], speech[50_000:][:sample_count]])
        onnx_embeddings = l2_normalize(ge2e_encoder.run_model(batch))
        torch_embeddings = l2_normalize(module(torch.from_numpy(batch)).detach().numpy())
        assert (onnx_embeddings * torch_embeddings).sum(axis=1).min() > 0.9999
    single_partial = normalize_and_trim(speech)[None, :25_600]
    window_embedding = ge2e_encoder.module(torch.from_numpy(single_partial))[0].numpy()
    assert window_embedding @ l2_normalize(ge2e_encoder.run_model(single_partial))[0] > 0.9999
