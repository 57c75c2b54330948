"""Shared fixtures and markers. Helper functions are in tests/support/."""

import os
import shutil
from pathlib import Path

import pytest
import soundfile
from hypothesis import settings

from streamguard.audio.reader import read_mono
from streamguard.config.constants import DATA_DIRECTORY
from streamguard.encoders.loading import load_encoder
from streamguard.research.evaluation.corpus import group_by_speaker, read_corpus
from tests.support.paths import SAMPLE_PATH, STORED_PROFILE_PATH

pytest.register_assert_rewrite("tests.support.encoder_assertions", "tests.support.ffmpeg")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Marker name: (description, fixtures that imply the marker).
MARKERS = {
    "corpus": ("needs the speech corpus in STREAMGUARD_CORPUS", {"corpus_directory"}),
    "sound_server": ("starts a private PulseAudio or PipeWire server", {"sound_server"}),
    "model_download": (
        "downloads a model unless it is already in the models directory",
        {"ge2e_encoder", "campplus_path", "one_step_preset_args", "profile_args"},
    ),
}


def pytest_configure(config):
    for name, (description, _) in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {description}")


def pytest_itemcollected(item):
    """Mark each test according to the fixtures that it uses, directly or through other fixtures."""
    for name, (_, fixture_names) in MARKERS.items():
        if fixture_names.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(name)


@pytest.fixture(scope="session")
def speech():
    """Synthetic speech, mono at 16 kHz."""
    return read_mono(SAMPLE_PATH)


@pytest.fixture(scope="session")
def other_speech():
    """Synthetic speech of a second speaker, mono at 16 kHz."""
    return read_mono(DATA_DIRECTORY / "cohort" / "john.opus")


@pytest.fixture(scope="session")
def ge2e_encoder():
    return load_encoder("ge2e")


@pytest.fixture(scope="session")
def campplus_path():
    """Path of the reference CAM++ model as an ONNX file."""
    from tests.support.reference_models import export_reference_campplus

    return export_reference_campplus()


@pytest.fixture(scope="session")
def corpus_directory():
    if "STREAMGUARD_CORPUS" not in os.environ:
        pytest.skip("STREAMGUARD_CORPUS is not set")
    return Path(os.environ["STREAMGUARD_CORPUS"])


@pytest.fixture(scope="session")
def real_speaker_clips(corpus_directory):
    """Eight clips for each of two speakers of the training split."""
    speakers = group_by_speaker(read_corpus(corpus_directory, "train"))
    return [[read_mono(utterance.path) for utterance in speakers[name][:8]] for name in ("26", "1088")]


@pytest.fixture(autouse=True)
def default_profile_path(tmp_path, monkeypatch):
    """Temporary default profile path. Isolates every test from the developer's profile and sound server."""
    path = tmp_path / "default.sgp"
    monkeypatch.setenv("PULSE_SERVER", f"unix:{tmp_path}/none")
    monkeypatch.setenv("STREAMGUARD_PROFILE", str(path))
    return path


@pytest.fixture
def empty_models_directory(tmp_path, monkeypatch):
    """Temporary value of STREAMGUARD_MODELS. The directory does not exist yet."""
    directory = tmp_path / "models"
    monkeypatch.setenv("STREAMGUARD_MODELS", str(directory))
    return directory


@pytest.fixture(scope="session")
def profile_path(tmp_path_factory):
    """Copy of the stored profile for the speaker of `speech`. Its guard favors protection over quality."""
    return Path(shutil.copy(STORED_PROFILE_PATH, tmp_path_factory.mktemp("profile") / "sample.sgp"))


@pytest.fixture
def speech_wav_path(tmp_path, speech):
    """WAV file with the first 3 s of `speech`."""
    path = tmp_path / "talk.wav"
    soundfile.write(path, speech[:48_000], 16_000)
    return path


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Function that runs the CLI in this process and returns (exit code, stdout, stderr)."""
    from streamguard.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["streamguard", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def one_step_preset_args(tmp_path):
    """CLI arguments for a preset that runs one optimizer step against GE2E."""
    path = tmp_path / "one-step.yaml"
    path.write_text("extends: balanced\nencoders: [ge2e]\noptimiser: {steps: 1, retries: 0}")
    return "--preset", path


@pytest.fixture
def profile_args(profile_path):
    """CLI arguments that select the stored guard, which is the fastest way to protect `speech`."""
    return "--profile", profile_path
