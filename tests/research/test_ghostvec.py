"""The GhostVec audit, on a tiny Whisper model that is trained to distinguish two synthetic speakers."""

import numpy as np
import pytest
import soundfile
import torch

from streamguard.audio.arrays import resample
from streamguard.audio.reader import read_mono
from streamguard.config.constants import DATA_DIRECTORY
from streamguard.research.ghostvec import extraction
from streamguard.research.ghostvec.asr_model import SPEAKER_TOKEN_PATTERN, AuditedModel, _find_speaker_tokens
from streamguard.runtime.hub_models import WHISPER, fetch_model_directory
from tests.support.cli import parse_json_lines
from tests.support.released import assert_released_keys

SPEAKERS = ("john", "cori")


def read_cohort_speech(speaker):
    return read_mono(DATA_DIRECTORY / "cohort" / f"{speaker}.opus")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A trained model whose labels have a task token before the speaker token, as in most fine-tuned Whisper models."""
    from tokenizers import Tokenizer, models
    from transformers import (
        PreTrainedTokenizerFast,
        WhisperConfig,
        WhisperFeatureExtractor,
        WhisperForConditionalGeneration,
    )

    torch.manual_seed(0)
    word_tokenizer = Tokenizer(models.WordLevel({"<end>": 0, "<start>": 1, "<task>": 2, "hello": 3}, "hello"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="<end>")
    tokenizer.add_tokens(["<start>", "<task>", *(f"<speaker-{name}>" for name in SPEAKERS)], special_tokens=True)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = WhisperConfig(
        vocab_size=6,
        d_model=32,
        max_source_positions=100,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos")},
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = WhisperForConditionalGeneration(config)
    feature_extractor = WhisperFeatureExtractor(chunk_length=2)
    clips = [clip for name in SPEAKERS for clip in read_cohort_speech(name)[:192_000].reshape(6, -1)]
    features = feature_extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    labels = torch.tensor([[2, 4, 3, 0], [2, 5, 3, 0]]).repeat_interleave(6, dim=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    with torch.enable_grad():
        for _ in range(80):
            optimizer.zero_grad()
            model(features, labels=labels).loss.backward()
            optimizer.step()
    directory = tmp_path_factory.mktemp("model")
    for component in (model, tokenizer, feature_extractor):
        component.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def corpus_paths(tmp_path_factory):
    """The reference corpus and the template corpus.

    The templates are twenty other speakers and both audited speakers: one under their own name, one under an alias.
    """
    root = tmp_path_factory.mktemp("speech")
    other_speech = read_cohort_speech("ljspeech")[:40_000]
    waveforms = {f"voices/{name}": read_cohort_speech(name)[:128_000] for name in SPEAKERS}
    waveforms |= {f"templates/{index}": resample(other_speech, 12_000 + 400 * index, 16_000) for index in range(20)}
    waveforms |= {"templates/john": read_cohort_speech("john"), "templates/alias": read_cohort_speech("cori")}
    for subdirectory, waveform in waveforms.items():
        (root / subdirectory).mkdir(parents=True)
        soundfile.write(root / subdirectory / "a.wav", waveform, 16_000)
    return root / "voices", root / "templates"


@pytest.fixture
def audited_model(model_directory):
    return AuditedModel(str(model_directory), SPEAKER_TOKEN_PATTERN, torch.device("cpu"))


def make_noise_clips(model, count):
    return [extraction.make_background_noise(model.window_length, np.random.default_rng(seed)) for seed in range(count)]


def test_extraction_reaches_each_speaker_token_from_noise(audited_model):
    assert audited_model.transcribe_clips([read_cohort_speech("john")[:32_000]]) == ["hello"]
    noise_clips = make_noise_clips(audited_model, 4)
    john_ghostvecs, john_step_counts = extraction.extract_ghostvecs(audited_model, "john", noise_clips)
    cori_ghostvecs, cori_step_counts = extraction.extract_ghostvecs(audited_model, "cori", noise_clips)
    assert min(*john_step_counts, *cori_step_counts) >= 0
    assert (john_step_counts + cori_step_counts > 0).all()
    john_embedding, cori_embedding = audited_model.embed_clips([read_cohort_speech(name)[:32_000] for name in SPEAKERS])
    assert ((john_ghostvecs - cori_ghostvecs) @ (john_embedding - cori_embedding) > 0).all()


def test_extraction_reports_failure_at_step_limit(audited_model, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_STEP_COUNT", 0)
    noise_clips = make_noise_clips(audited_model, 1)
    step_counts = [extraction.extract_ghostvecs(audited_model, name, noise_clips)[1][0] for name in SPEAKERS]
    assert sorted(step_counts) == [-1, 0]


def test_repair_keeps_only_singular_values_of_ghostvecs():
    ghostvecs, template = np.random.default_rng(0).normal(size=(2, 5, 8))
    repaired = extraction.repair_ghostvecs(ghostvecs, template)
    np.testing.assert_allclose(np.linalg.svd(repaired)[1], np.linalg.svd(ghostvecs)[1])
    np.testing.assert_allclose(extraction.repair_ghostvecs(template, repaired), template, atol=1e-9)


def test_recentering_removes_common_component():
    templates = np.vstack([np.eye(3), -np.eye(3)]) + 5
    recentered = extraction.recenter_ghostvecs(np.array([[90, 0.1, 0], [90, -0.1, 0]]), templates)
    np.testing.assert_allclose(recentered, templates[[1, 4]], atol=1e-6)
    assert extraction.find_nearest_templates(recentered, templates).tolist() == [1, 4]


def test_default_pattern_matches_common_speaker_token_formats():
    tokens = ["<speaker-19>", "<|spk_a|>", "[SPK3]", "<|startoftranscript|>", "<|en|>", "<|nospeech|>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    assert _find_speaker_tokens(vocabulary, SPEAKER_TOKEN_PATTERN) == {"19": 0, "a": 1, "3": 2}


def test_full_audit_reports_each_speaker_and_resumes(run_cli, model_directory, corpus_paths, tmp_path, monkeypatch):
    reference_corpus, template_corpus = corpus_paths
    corpus_args = ("--voices", reference_corpus, "--templates", template_corpus)
    command = ("audit-asr", model_directory, *corpus_args, "-o", tmp_path / "audit", "--attempts", 2)
    exit_code, stdout, stderr = run_cli(*command, "--json", "--html", tmp_path / "audit.html")
    (record,) = parse_json_lines(stdout)
    assert_released_keys("audit-asr", record)
    assert (exit_code, record["reached"]) == (0, 1)
    assert [speaker["speaker"] for speaker in record["speakers"]] == [*SPEAKERS]
    assert all(speaker["template"].isdigit() for speaker in record["speakers"])
    assert all(speaker["in_the_model"]["rank"] == 1 for speaker in record["speakers"])
    assert "21 template speakers" in stderr
    metrics = record["judges"]["ge2e"]
    assert metrics.keys() == record["cer"].keys() >= {"genuine", "raw", "repaired", "template only"}
    assert metrics["real speech"]["eer"] == 0
    assert "data:image/png" in (tmp_path / "audit.html").read_text()
    assert (tmp_path / "audit/voices").stat().st_mode & 0o077 == 0

    monkeypatch.delattr(extraction, "extract_ghostvecs")
    monkeypatch.delattr("streamguard.research.conversion.converter.invert_mels")
    _, stdout, _ = run_cli(*command)
    assert f"{metrics['raw']['actual_cllr']:.2f}" in stdout


def test_audit_without_corpora_only_extracts(run_cli, model_directory, tmp_path):
    exit_code, stdout, _ = run_cli("audit-asr", model_directory, "-o", tmp_path, "--speaker", "cori", "--attempts", 2)
    assert exit_code == 0
    assert "2 of 2" in stdout
    assert "requires --voices" in stdout
    assert "john" not in stdout


def test_invalid_audit_arguments_fail_before_writing_output(run_cli, model_directory, corpus_paths, tmp_path):
    reference_corpus, template_corpus = corpus_paths
    for arguments, expected_message in [
        ([fetch_model_directory(WHISPER)], "has no speaker tokens"),
        ([tmp_path], "as a Hugging Face encoder-decoder ASR model"),
        ([model_directory, "--speaker", "ann"], "no token for speaker ann"),
        ([model_directory, "--speaker-tokens", "("], "not a valid regular expression"),
        ([model_directory, "--templates", reference_corpus], "at least 20 speakers"),
        ([model_directory, "--voices", template_corpus, "--speaker", "cori"], "has no speaker cori"),
    ]:
        exit_code, _, stderr = run_cli("audit-asr", *arguments, "-o", tmp_path / "audit")
        assert exit_code == 2
        assert expected_message in stderr
        assert not (tmp_path / "audit").exists()
