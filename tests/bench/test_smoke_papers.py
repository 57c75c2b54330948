"""Smoke runs of the paper reproductions in bench/papers/."""

import logging
import shutil

import pytest
import torch

from streamguard.runtime.hub_models import WHISPER, fetch_model_directory
from tests.support.markdown import parse_tables
from tests.support.synthetic_corpus import OPENING_S, OPENING_TEXT, read_voice

pytestmark = pytest.mark.model_download
PNG_SIGNATURE = b"\x89PNG"


@pytest.fixture
def small_whisper_directory(tmp_path):
    """An untrained Whisper with one narrow layer, and the real tokenizer."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    directory = tmp_path / "small-whisper"
    shutil.copytree(fetch_model_directory(WHISPER), directory, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(directory, d_model=8, **sizes))
    model.save_pretrained(directory)
    return directory


def test_ghostvec_fine_tunes_and_audits(run_script, corpus, small_whisper_directory, tmp_path, caplog):
    caplog.set_level(logging.INFO, "streamguard")  # The script sets this level; the fixture restores it.
    for name, sex in [("cori", "F"), ("john", "M")]:
        corpus.add_speaker("train", name, read_voice(name), [OPENING_S] * 10, labels=[sex], text=OPENING_TEXT)
    for index in range(20):  # The audit requires this many template speakers.
        corpus.add_speaker("train", f"template{index}", read_voice("ljspeech", 0.75 + 0.025 * index), [2])
    sizes = ("--steps", 1, "--batch-size", 1, "--training-files", 1, "--runs", 1)
    output = run_script("bench.papers.ghostvec", "--base-model", small_whisper_directory, *sizes, "--encoders", "ge2e")
    assert "step 1 of 1" in output
    assert {row.get("Speaker") for table in parse_tables(output) for row in table} >= {"cori", "john"}
    assert (tmp_path / "out/ghostvec/map.png").read_bytes().startswith(PNG_SIGNATURE)


def test_voice_guard_runs_all_methods_and_tabulates_one(run_script, evaluation_corpus, one_step_preset_args, tmp_path):
    preset_path = tmp_path / "short-schedule.yaml"
    preset_path.write_text("extends: voiceguard\nnoise: {first_steps: 1, second_steps: 1, rounds: 1}")
    options = (
        "--trials",
        1,
        "--converters",
        "adain-vc",
        "--epsilon-scales",
        1,
        "--mel-steps",
        1,
        "--asr-model",
        "wav2vec2",
    )
    options += ("--voice-guard-preset", preset_path, "--optimizer-preset", one_step_preset_args[1])
    # `--only` skips ASR and DNSMOS on each method's output, which take most of the time.
    assert run_script("bench.papers.voice_guard", *options, "--only", "adain-vc") == ""
    tables = parse_tables(run_script("bench.papers.voice_guard", *options, "--methods", "VG"))
    assert [(row["Model"], row["Method"]) for (row,) in tables] == [("adain-vc", "VG")] * 3
    assert tables[1][0]["Counted trials"].endswith("of 1")
    assert (tmp_path / "out/voice-guard.png").read_bytes().startswith(PNG_SIGNATURE)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_voice_privacy_tabulates_a_system(run_script, corpus, tmp_path):
    speakers = [("cori", 1, "F"), ("ljspeech", 1, "F"), ("john", 1, "M"), ("john", 0.8, "M")]
    for index, (name, speed, sex) in enumerate(speakers):
        speech = read_voice(name, speed)
        corpus.add_speaker("eval", f"test{index}", speech, [1] * 3, enrollment_count=1, labels=[sex], text=OPENING_TEXT)
    for name in ("cori", "john"):
        corpus.add_speaker("train", name, read_voice(name), [3])
        corpus.add_speaker("emotion", name, read_voice(name), [1] * 2, labels=["neutral", "happy"])
    corpus.add_speaker("studio48k", "cori", read_voice("cori"), [1] * 8)
    options = ("--encoders", "ge2e", "--asr-model", "wav2vec2", "--no-dnsmos")
    privacy, leakage, utility = parse_tables(run_script("bench.papers.voice_privacy", "mcadams", *options))
    assert all([row["System"] for row in table] == ["clean", "mcadams"] for table in (privacy, leakage, utility))
    assert leakage[0]["Index, audiobooks"].startswith("1.000")  # Unconverted speech leaks completely.
    assert utility[0]["Pitch correlation"] == "1.00"
    assert (tmp_path / "out/leakage.png").read_bytes().startswith(PNG_SIGNATURE)
