import csv
import shutil

import pytest
import soundfile

from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.config.constants import DATA_DIRECTORY
from streamguard.encoders.encoder import Encoder
from streamguard.protection.renderers.optimizer import OptimizerRenderer
from tests.support.cli import parse_json_lines
from tests.support.html_page import HtmlPage
from tests.support.released import assert_released_keys

SPEAKERS = ("=cori", "john", "ljspeech")  # "=" tests the escaping of spreadsheet formulas.


@pytest.fixture
def run_evaluate(run_cli, tmp_path, one_step_preset_args, monkeypatch):
    """A function that evaluates three synthetic speakers, and returns the table rows by title and the CSV records."""
    monkeypatch.chdir(tmp_path)
    for speaker, source_path in zip(SPEAKERS, find_audio_files(DATA_DIRECTORY / "cohort"), strict=True):
        speaker_directory = tmp_path / "voices" / speaker
        speaker_directory.mkdir(parents=True)
        waveform = read_mono(source_path)
        soundfile.write(speaker_directory / "0.wav", waveform[48_000:], 16_000)
        soundfile.write(speaker_directory / "1.wav", waveform[:40_000], 16_000)

    def run_command(*options, preset_args=one_step_preset_args):
        exit_code, stdout, stderr = run_cli(
            "evaluate", "--corpus", "voices", *preset_args, "--no-noise-control", "--json", *options
        )
        assert exit_code == 0, stderr
        assert_released_keys("evaluate", parse_json_lines(stdout))
        tables = {table["title"]: table["rows"] for table in parse_json_lines(stdout)}
        csv_path = tmp_path / stderr.split()[-1]
        with csv_path.open(encoding="utf-8") as file:
            return tables, list(csv.DictReader(file))

    return run_command


def test_evaluate_records_every_trial_and_resumes(run_evaluate, ge2e_encoder, tmp_path, monkeypatch):
    options = ("--channel", "direct", "--channel", "pooled", "--cloner", "adain-vc", "--seed", 3, "--noise-control")
    tables, records = run_evaluate(*options)
    assert [(row["Channel"], row["Judge"], row["Clean"]) for row in tables["Acceptance"]] == [
        (channel, "ge2e, aimed at", "100%") for channel in ("direct", "pooled")
    ]
    assert "Noise" in tables["Acceptance"][0]
    assert float(tables["Quality"][0]["PESQ"]) > 3.5
    assert len(records) == 9
    clone_records = [record for record in records if record["cloner"]]
    assert [record["speaker"] for record in clone_records] == ["'=cori", "john", "ljspeech"]
    for record in clone_records:
        assert (record["seed"], record["judge_weights"]) == ("3", ge2e_encoder.weights_digest)
        assert len(record["cloner_weights"]) == 64
        assert record["source"] != record["file"]
        assert soundfile.info(record["clone"]).frames == 40_000
    eligible_count = sum(record["counted"] == "True" for record in clone_records)
    assert tables["Clones stopped"][0]["Clean clones that work"] == f"{eligible_count} of 3"
    (html_path,) = tmp_path.glob("evaluation/*.html")
    assert "Clones stopped" in HtmlPage(html_path).text
    assert "Clones stopped" in html_path.with_suffix(".md").read_text()

    monkeypatch.setattr(Encoder, "embed", None)
    monkeypatch.setattr(OptimizerRenderer, "analyze_chunks", None)
    assert run_evaluate(*options) == (tables, records)


def test_evaluate_accepts_user_cloner_and_precomputed_clones(run_evaluate, tmp_path):
    (tmp_path / "user_cloner.py").write_text(
        "def copy_reference(reference, source, sample_rate):\n    return reference.repeat(2), 2 * sample_rate"
    )
    (tmp_path / "<b>.yaml").write_text("extends: transparent\nencoders: [ge2e]\noptimiser: {steps: 12, retries: 1}")
    preset_args = ("--preset", "<b>.yaml")
    tables, _ = run_evaluate("--cloner", "user_cloner:copy_reference", preset_args=preset_args)
    (row,) = tables["Clones stopped"]
    assert row["Clean clones that work"] == "3 of 3"
    assert all("b" not in dict(HtmlPage(path).tags) for path in tmp_path.glob("evaluation/*.html"))

    for speaker, impostor in zip(SPEAKERS, SPEAKERS[1:] + SPEAKERS[:1], strict=True):
        for condition, cloned_speaker in {"clean": speaker, "<b>": impostor}.items():
            clone_directory = tmp_path / "precomputed" / condition / speaker.replace("=", "_")
            clone_directory.mkdir(parents=True)
            shutil.copy(tmp_path / "voices" / cloned_speaker / "1.wav", clone_directory)
    tables, _ = run_evaluate("--cloner", "precomputed", preset_args=preset_args)
    (row,) = tables["Clones stopped"]
    assert (row["Clean clones that work"], row["Stopped"]) == ("3 of 3", "100.0% (100%–100%)")


def test_evaluate_reports_strict_criteria_for_guard_preset(run_evaluate, profile_path, tmp_path):
    (tmp_path / "guards").mkdir()
    shutil.copy(profile_path, tmp_path / "guards" / "john.sgp")
    (tmp_path / "voices" / "john" / "1.txt").write_text("words that he does not say")
    options = ("--profiles", "guards", "--speaker", "john", "--encoder", "ge2e", "--cloner", "vqmivc", "--listening")
    tables, (_, clone_record) = run_evaluate(*options, "--as-files", preset_args=("--preset", "live"))
    assert list(tmp_path.glob("**/protected/live-*/john/.streamguard"))  # Only `protect` writes completion records.
    assert_released_keys("evaluate csv", clone_record)
    assert float(clone_record["protected_cer"]) > 0.1
    assert clone_record["strict_eq9"] == clone_record["strict_eq11"] == "False"
    assert 1 < float(clone_record["clone_dnsmos"]) < 5
    assert float(clone_record["mcd"]) > 0
    assert clone_record["clone_cer"] == "nan"
    assert len(tables["The paper's strict measures"]) == 1


def test_evaluate_restores_and_purifies_before_scoring_and_cloning(run_evaluate, profile_path, tmp_path):
    (tmp_path / "guards").mkdir()
    shutil.copy(profile_path, tmp_path / "guards" / "john.sgp")
    for name in ("first", "second"):
        shutil.copytree(tmp_path / "voices" / "ljspeech", tmp_path / "others" / name, ignore=lambda *_: ["0.wav"])
    (tmp_path / "echo_cloner.py").write_text("def copy_reference(reference, source, rate):\n    return reference, rate")
    tables, records = run_evaluate(
        *("--profiles", "guards", "--speaker", "john", "--encoder", "ge2e"),
        *("--channel", "restore", "--channel", "purify", "--purifier-corpus", "others", "--purifier-steps", 2),
        *("--cloner", "echo_cloner:copy_reference", "--reference-seconds", 2),
        preset_args=("--preset", "live"),
    )
    assert [(row["Channel"], row["Clean"]) for row in tables["Acceptance"]] == [("restore", "100%"), ("purify", "100%")]
    assert tables["Purifier"][0]["Pairs"] == "5 s of 2 speakers"
    assert [row["Reference"] for row in tables["Clones stopped"]] == ["2 s", "2 s"]
    assert [record["degradation"] for record in records] == ["tone", "", "tone", ""]
    assert [soundfile.info(record["clone"]).frames for record in records[2:]] == [32_000, 32_000]


@pytest.mark.usefixtures("run_evaluate")  # It writes the corpus.
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--channel", "radio"], "unknown channel radio"),
        (["--cloner", "xtts"], "unknown cloner 'xtts'"),
        (["--cloner", "no.such:thing"], "No module named"),
        (["--reference-seconds", "20"], "requires a --cloner"),
        (["--reference-seconds", "20", "--cloner", "voices"], "exceeds the 2.5 s of trials"),
        (["--purifier-steps", "5"], "require --channel purify"),
        (["--channel", "purify"], "pass other speakers as --purifier-corpus"),
        (["--speaker", "nobody"], "no speaker nobody"),
        (["-o", "voices/out"], "inside the corpus"),
        (["--preset", "broadcast", "--encoder", "ge2e"], "for streams"),
    ],
)
def test_invalid_option_fails_before_writing_output(run_cli, one_step_preset_args, tmp_path, options, expected_message):
    exit_code, _, stderr = run_cli("evaluate", "--corpus", "voices", *one_step_preset_args, *options)
    assert exit_code == 2
    assert expected_message in stderr
    assert not (tmp_path / "evaluation").exists()
