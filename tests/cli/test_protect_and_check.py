"""The `protect` and `check` commands."""

import json

import pytest
import soundfile

import streamguard
from streamguard.audio.reader import read_mono
from streamguard.audio.writer import OutputFormat
from streamguard.research.evaluation.channels import apply_opus
from tests.support.cli import command_imports_torch
from tests.support.html_page import HtmlPage
from tests.support.paths import SAMPLE_PATH

GE2E_ARGS = ("--encoder", "ge2e")


@pytest.fixture(scope="module")
def published_path(tmp_path_factory, speech, ge2e_encoder):
    """Part of the sample, protected, trimmed and re-encoded. Its file name contains HTML and rich markup."""
    path = tmp_path_factory.mktemp("published") / "<img src=x onerror=a> [bold]&.flac"
    protected = streamguard.protect(speech[:96_000], 16_000, encoders=[ge2e_encoder])
    soundfile.write(path, apply_opus(protected[12_345:]), 16_000)
    return path


def test_help_and_check_do_not_import_torch(published_path):
    assert not command_imports_torch("--help")
    assert not command_imports_torch("check", published_path, "--voice", SAMPLE_PATH, *GE2E_ARGS)


def test_protect_writes_unrecognized_copy(run_cli, speech_wav_path, ge2e_encoder):
    exit_code, stdout, _ = run_cli("protect", speech_wav_path, *GE2E_ARGS, "--json")
    record = json.loads(stdout)
    output_path = speech_wav_path.with_name("talk.protected.wav")
    assert (exit_code, record["fully_protected"]) == (0, True)
    assert (record["preset"], record["quality"]["pesq"] > 3.5) == ("balanced", True)
    assert record["output"] == str(output_path)
    assert record["verdict"].startswith("Not recognised by ge2e. A cloner built on another encoder may still work.")
    assert "may still convince a listener" in record["verdict"]
    similarity = ge2e_encoder.embed(read_mono(output_path)) @ ge2e_encoder.embed(read_mono(speech_wav_path))
    assert max(similarity, record["encoders"][0]["after"]) < 0.65


def test_protect_scores_the_written_file(run_cli, speech_wav_path, monkeypatch):
    write_file = OutputFormat.write_file

    def write_clean_audio(self, path, _track_blocks):
        return write_file(self, path, [self.tracks[0].read_blocks()])

    monkeypatch.setattr(OutputFormat, "write_file", write_clean_audio)
    exit_code, stdout, _ = run_cli("protect", speech_wav_path, *GE2E_ARGS, "--json")
    assert (exit_code, json.loads(stdout)["encoders"][0]["whole"]) == (3, pytest.approx(1))


def test_recognized_output_exits_3_and_prints_timestamp(run_cli, speech_wav_path, one_step_preset_args):
    exit_code, stdout, _ = run_cli("protect", speech_wav_path, *one_step_preset_args)
    assert exit_code == 3
    assert "NOT PROTECTED: ge2e recognises the speaker at 0:00" in stdout
    assert "Not recognised" not in stdout


def test_check_needs_no_aligned_reference(run_cli, published_path, tmp_path, speech):
    reference_directory = tmp_path / "reference"
    reference_directory.mkdir()
    soundfile.write(reference_directory / "other utterance.wav", speech[100_000:], 16_000)
    exit_code, stdout, _ = run_cli("check", published_path, "--voice", reference_directory, *GE2E_ARGS, "--json")
    assert (exit_code, json.loads(stdout)["quality"]) == (0, {})
    exit_code, stdout, _ = run_cli("check", published_path, "--voice", SAMPLE_PATH, *GE2E_ARGS, "--json")
    assert (exit_code, json.loads(stdout)["quality"]["stoi"] > 0.9) == (0, True)
    exit_code, stdout, _ = run_cli("check", SAMPLE_PATH, "--voice", reference_directory, *GE2E_ARGS)
    assert (exit_code, "NOT PROTECTED" in stdout) == (3, True)


def test_html_report_is_self_contained_and_private_if_it_embeds_original(run_cli, published_path, tmp_path, speech):
    html_path = tmp_path / "with-original.html"
    _, stdout, stderr = run_cli("check", published_path, "--voice", SAMPLE_PATH, *GE2E_ARGS, "--html", html_path)
    page = HtmlPage(html_path)
    assert published_path.name in page.text and published_path.name in stdout
    assert "holds the unprotected voice" in page.text and "holds the unprotected voice" in stderr
    assert html_path.stat().st_mode & 0o077 == 0
    source_prefixes = [attributes["src"][:10] for _, attributes in page.tags if "src" in attributes]
    assert source_prefixes == ["data:audio"] * 2 + ["data:image"] * 3

    reference_path, html_path = tmp_path / "other utterance.wav", tmp_path / "without-original.html"
    soundfile.write(reference_path, speech[100_000:], 16_000)
    run_cli("check", published_path, "--voice", reference_path, *GE2E_ARGS, "--html", html_path)
    tag_names = {name for name, _ in HtmlPage(html_path).tags}
    assert "svg" in tag_names and not tag_names & {"audio", "img", "script"}
