import numpy as np
import pytest
import torch

import streamguard
from streamguard.adversarial.base_guard import BaseGuard, load_base_guard, make_speaker_embedding
from streamguard.adversarial.guard_network import STATE_SIZE
from streamguard.adversarial.surrogates.ensemble import load_surrogates
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BASE_GUARD_GRAPH_PATH, BASE_GUARD_WEIGHTS_PATH
from streamguard.config.preset import load_preset
from streamguard.config.profile import GuardSettings, Profile
from streamguard.engine.guard import predict_gains_db
from streamguard.engine.processor import render
from streamguard.engine.stft import StftConfig
from streamguard.research.evaluation.corpus import group_by_speaker, read_corpus
from streamguard.scoring.quality import compute_pesq
from tests.support.guards import make_config_without_normalization
from tests.support.speakers import TUNING_SPEAKERS

CPU = torch.device("cpu")


def test_file_gains_of_folded_guard_match_training(speech, monkeypatch):
    monkeypatch.setattr("streamguard.engine.guard.make_guard_config", make_config_without_normalization)
    base, surrogates = BaseGuard.from_weights(BASE_GUARD_WEIGHTS_PATH), load_surrogates(CPU)
    audio, shaping = speech[:30_000, None], load_preset("live").shaping
    embedding, stft = make_speaker_embedding({surrogates: surrogates.embed(speech)}), StftConfig(16_000, shaping)
    power = torch.from_numpy(np.abs(stft.compute_spectra(audio)[None, :, 0]) ** 2 / stft.full_scale_power)
    expected, _ = base.predict_gains(
        power, torch.zeros(1, STATE_SIZE), torch.tensor(embedding[None]), uses_lookahead=True
    )

    network = base.fold_speaker(embedding)
    profile = Profile((), network.to_onnx(), network.to_onnx(lookahead=True), GuardSettings(file_gain_scale=0.5))
    actual = predict_gains_db(profile, shaping, audio, 16_000)
    np.testing.assert_allclose(actual, 0.5 * shaping.max_gain_db * expected[0].detach().clamp(-1, 1), atol=0.02)
    assert np.abs(2 * actual - predict_gains_db(Profile((), profile.guard_graph), shaping, audio, 16_000)).mean() > 0.2
    assert not actual[:, 0].any()


def test_conditioning_lowers_scores_of_unseen_speakers(corpus_directory, ge2e_encoder):
    assert BASE_GUARD_GRAPH_PATH.stat().st_size + BASE_GUARD_WEIGHTS_PATH.stat().st_size < 4.2e6
    utterances = group_by_speaker(read_corpus(corpus_directory, "train"))
    settings = GuardSettings(extra_margin_db=load_preset("live").enrollment.extra_margin_db)
    rows = []
    for speaker in sorted(TUNING_SPEAKERS)[:4]:
        reference, clean = (read_mono(utterances[speaker][index].path)[:80_000] for index in (1, 0))
        centroids = {encoder: encoder.embed(reference) for encoder in (ge2e_encoder, load_surrogates(CPU))}
        graphs = BASE_GUARD_GRAPH_PATH.read_bytes(), load_base_guard(centroids).to_onnx()
        guards = [streamguard.Guard(Profile((), graph, settings=settings)) for graph in graphs]
        outputs = [render(guard, clean[:, None], 16_000)[:, 0] for guard in guards]
        cosines = [ge2e_encoder.embed(clean) @ ge2e_encoder.embed(output) for output in outputs]
        rows.append([*cosines, compute_pesq(clean, outputs[1])])
    unconditioned_cosine, conditioned_cosine, pesq = np.mean(rows, axis=0)
    assert conditioned_cosine < unconditioned_cosine - 0.05
    assert (conditioned_cosine, pesq) == pytest.approx((0.694, 3.84), abs=0.03)
