import numpy as np
import pytest
import soundfile
import torch

import streamguard
from streamguard.audio.arrays import pad_or_trim, resample
from streamguard.config.preset import load_preset
from streamguard.encoders.encoder import l2_normalize
from streamguard.encoders.loading import load_encoder
from streamguard.research.voice_guard import renderer as voice_guard_renderer
from streamguard.research.voice_guard.attack import VoiceGuardAttack
from streamguard.research.voice_guard.targets import load_target_candidates, select_least_likely
from streamguard.research.voice_guard.utterance_embedder import UtteranceEmbedder, embed_utterance
from streamguard.scoring.quality import compute_audible_bin_fraction, compute_masking_excess_db
from tests.support.signals import make_noise

CPU = torch.device("cpu")
PRESET = load_preset("voiceguard")


def make_attack(waveforms, encoder, **config_overrides):
    clips = [waveform[:, None] for waveform in waveforms]
    downmix_matrices = [np.ones((1, 1), np.float32)] * len(clips)
    noise_masks = [np.ones(len(clip)) for clip in clips]
    candidates = {encoder: load_target_candidates(encoder, None, CPU)}
    config = PRESET.voice_guard.model_copy(update=config_overrides)
    return VoiceGuardAttack(clips, downmix_matrices, noise_masks, candidates, PRESET.shaping, config, CPU)


def test_preset_matches_paper_hyperparameters():
    config = PRESET.voice_guard
    assert (config.stage1_steps, config.stage2_steps, config.learning_rate) == (3000, 1500, 0.001)
    assert (config.alpha, config.source_repulsion_weight) == (1, 0.1)


@pytest.mark.parametrize("encoder_name", [pytest.param("ge2e", marks=pytest.mark.model_download), "adain-vc"])
def test_batch_of_unequal_utterances_matches_individual_embeddings(encoder_name, speech):
    encoder, clips = load_encoder(encoder_name), [speech[:50_000] / 20, speech[60_000:90_001], speech[-50_000:]]
    waveforms = torch.tensor(np.stack([pad_or_trim(clip, 50_000) for clip in clips]))
    embeddings = UtteranceEmbedder(encoder, clips, CPU)(waveforms)
    for clip, embedding in zip(clips, embeddings, strict=True):
        assert l2_normalize(embedding.numpy()) @ encoder.embed(clip) > 0.95
        torch.testing.assert_close(embedding, embed_utterance(encoder, clip, CPU), atol=1e-4, rtol=0)


def test_targets_come_from_shipped_embeddings_synthetic_speakers_or_directory(ge2e_encoder, speech, tmp_path):
    for encoder_name in ("ge2e", "adain-vc", "vqmivc"):
        assert len(load_target_candidates(load_encoder(encoder_name), None, CPU)) == 243
    assert len(load_target_candidates(load_encoder(ge2e_encoder.module), None, CPU)) == 15
    for name, waveform in {"0-same": speech[60_000:], "1-different": resample(speech, 16_000, 24_000)}.items():
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "1.wav", waveform, 16_000)
    candidates = load_target_candidates(ge2e_encoder, tmp_path, CPU)
    source_embedding = embed_utterance(ge2e_encoder, speech[:60_000], CPU)
    assert select_least_likely(source_embedding[None], candidates)[0].equal(candidates[1])


def test_masking_loss_matches_equation_7(speech):
    clip, normalized_noise = speech[:20_000], torch.tensor(make_noise(20_000).T * 5).tanh()
    attack = make_attack([clip], load_encoder("adain-vc"))
    excess_db = compute_masking_excess_db(clip, clip + (attack.noise_bounds * normalized_noise)[0].numpy())
    assert attack.compute_masking_loss(normalized_noise).item() == pytest.approx(excess_db.clip(0).mean(), rel=1e-3)


def test_alpha_doubles_until_failure_then_bisects_per_clip(speech, monkeypatch):
    attack = make_attack([speech[:16_000]] * 3, load_encoder("adain-vc"), rounds=5)
    # With these mocks, each clip's "noise" equals its alpha.
    monkeypatch.setattr(attack, "compute_speaker_loss", lambda _: 0)
    monkeypatch.setattr(attack, "compute_masking_loss", lambda _: 1)
    monkeypatch.setattr(attack, "compute_noises", lambda w: w.tolist())
    monkeypatch.setattr("streamguard.research.voice_guard.attack.run_adam", lambda w, compute_loss, *_: compute_loss(w))
    alphas_by_round = []

    def check_protection(alphas):
        alphas_by_round.append(alphas)
        return np.array(alphas) <= [3.2, 0.3, 0]

    assert attack.run_stage2(torch.full((3,), -1), check_protection, None) == [3, 0.25, -1]
    assert np.transpose(alphas_by_round).tolist()[:2] == [[1, 2, 4, 3, 3.5], [1, 0.5, 0.25, 0.375, 0.3125]]


def test_stage2_reduces_audible_noise_and_preserves_protection(speech, tmp_path):
    clip, preset_path = speech[:24_000], tmp_path / "short.yaml"
    overrides = "first_steps: 60, second_steps: 60, learning_rate: 0.05, epsilon: 0.03, alpha: 0.1"
    audible_fractions = []
    for round_count in (0, 1):
        preset_path.write_text(f"extends: voiceguard\nnoise: {{{overrides}, rounds: {round_count}}}")
        protected, report = streamguard.protect_and_report(clip, 16_000, preset=preset_path, encoders=["adain-vc"])
        assert report.scores[0].max_segment.similarity < report.scores[0].threshold
        assert np.abs(protected - clip).max() <= 0.0301 * np.abs(clip).max()
        audible_fractions.append(compute_audible_bin_fraction(clip, protected))
    assert audible_fractions[1] < 0.8 * audible_fractions[0]


@pytest.mark.model_download
def test_command_logs_time_estimate_and_preserves_format_and_silence(run_cli, speech, tmp_path, monkeypatch):
    monkeypatch.setattr(voice_guard_renderer, "_SPEED_MEASUREMENT_S", -1)
    audio = np.pad(resample(speech[:24_000], 16_000, 44_100), (0, 66_150))[:, None] * [0.8, 0.5]
    input_path, preset_path = tmp_path / "input.flac", tmp_path / "short.yaml"
    soundfile.write(input_path, audio, 44_100)
    preset_path.write_text("extends: voiceguard\nnoise: {first_steps: 2, second_steps: 1, rounds: 1}")
    exit_code, _, stderr = run_cli("protect", input_path, "--preset", preset_path, "--encoder", "ge2e")
    assert exit_code == 3
    assert "will take" in stderr
    output, sample_rate = soundfile.read(tmp_path / "input.protected.flac")
    assert (output.shape, sample_rate) == (audio.shape, 44_100)
    assert np.abs(output - audio)[:66_150].max() > 1e-3
    assert not output[-22_050:].any()
