"""Fixtures for the smoke runs of the scripts in bench/."""

import runpy
import sys

import pytest
import torch

from tests.support.paths import REPOSITORY_ROOT
from tests.support.synthetic_corpus import SyntheticCorpus, read_voice

READ_ONLY_DIRECTORIES = ("presets", "examples", "docs")


def get_modification_times():
    paths = (path for name in READ_ONLY_DIRECTORIES for path in (REPOSITORY_ROOT / name).rglob("*"))
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Function that runs a module like `python -m`, in this process and in `tmp_path`, and returns its stdout.

    The test fails if a file in `READ_ONLY_DIRECTORIES` changes.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Scripts append unpacked wheels.
    modification_times, thread_count = get_modification_times(), torch.get_num_threads()

    def run_module(module_name, *arguments):
        monkeypatch.setattr(sys, "argv", [module_name, *map(str, arguments)])
        monkeypatch.delitem(sys.modules, module_name, raising=False)  # Another script may have imported it.
        with torch.random.fork_rng([]):
            runpy.run_module(module_name, run_name="__main__", alter_sys=True)
        return capsys.readouterr().out

    yield run_module
    torch.set_num_threads(thread_count)
    assert get_modification_times() == modification_times


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Empty `SyntheticCorpus` that STREAMGUARD_CORPUS points to."""
    monkeypatch.setenv("STREAMGUARD_CORPUS", str(tmp_path / "corpus"))
    return SyntheticCorpus(tmp_path / "corpus")


@pytest.fixture
def evaluation_corpus(corpus):
    """Corpus with two test speakers. Each has one enrollment clip and one trial of 3 s."""
    for name in ("cori", "john"):
        corpus.add_speaker("eval", name, read_voice(name), [3, 3], enrollment_count=1)
    return corpus


@pytest.fixture
def training_corpus(corpus):
    """Corpus with two training speakers. Each has one clip of 4 s."""
    for name in ("cori", "john"):
        corpus.add_speaker("train", name, read_voice(name), [4])
    return corpus
