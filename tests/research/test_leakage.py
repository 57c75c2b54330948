import logging
import shutil

import numpy as np
import pytest
import scipy.stats
import soundfile

import streamguard
from streamguard.audio.reader import read_mono
from streamguard.config.constants import DATA_DIRECTORY
from streamguard.encoders import loading
from streamguard.encoders.encoder import l2_normalize
from streamguard.errors import UsageError
from streamguard.research.leakage.metrics import ConversionEmbeddings, LeakageResult
from streamguard.research.leakage.speaker_table import group_speakers
from tests.support.cli import parse_json_lines
from tests.support.released import assert_released_keys


def make_synthetic_conversion(source_fraction):
    """Return embeddings whose converted speaker is `source_fraction` source speaker and otherwise target speaker."""
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 64))
    speaker_means = source, target, source_fraction * source + (1 - source_fraction) * target
    embeddings = [l2_normalize(mean + rng.normal(0, 0.5, (30, 64))) for mean in speaker_means]
    return ConversionEmbeddings(*embeddings, source_indices=np.arange(30))


def write_audio(path, speech):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, speech, 16_000)


@pytest.fixture
def audio_directories(tmp_path):
    """The source, target and converted directories. John's conversion is perfect, and Cori's is the identity."""
    speakers = ("john", "cori", "ljspeech")
    clips = {name: np.array_split(read_mono(DATA_DIRECTORY / "cohort" / f"{name}.opus"), 6) for name in speakers}
    for index in range(3):
        write_audio(tmp_path / "target" / f"{index}.wav", clips["ljspeech"][index])
        for name, converted in {"john": clips["ljspeech"][3 + index], "cori": clips["cori"][index]}.items():
            write_audio(tmp_path / "source" / name / f"{index}.wav", clips[name][index])
            write_audio(tmp_path / "converted" / name / f"{index}.flac", converted)
    return [tmp_path / name for name in ("source", "target", "converted")]


@pytest.fixture
def leakage_command(audio_directories):
    source, target, converted = audio_directories
    return "leakage", "--source", source, "--target", target, "--converted", converted


def test_index_rises_from_0_to_1_with_source_fraction_of_embeddings():
    results = [
        LeakageResult.from_conversions([make_synthetic_conversion(source_fraction)], "synthetic")
        for source_fraction in (0, 0.25, 0.5, 0.75, 1)
    ]
    indices = [result.index.value for result in results]
    assert indices == sorted(indices)
    assert indices[0] < 0.05
    assert indices[-1] > 0.95
    perfect, _, halfway, _, unconverted = results
    assert abs(perfect.poster_l.value - 1) < 0.07
    assert halfway.poster_l.value > 5
    assert unconverted.poster_l.value < 0.07
    assert halfway.index.low < halfway.index.value < halfway.index.high < halfway.index.low + 0.2


def test_histogram_distance_matches_unquantized_distance():
    conversion = make_synthetic_conversion(0.4)
    source_target_cosines = (conversion.source @ conversion.target.T).ravel()
    source_converted_cosines = (conversion.source @ conversion.converted.T)[~np.eye(30, dtype=bool)]
    expected = scipy.stats.wasserstein_distance(source_target_cosines, source_converted_cosines)
    result = LeakageResult.from_conversions([conversion], "synthetic")
    assert result.distances["source–target to source–converted"].value == pytest.approx(expected, abs=5e-4)
    assert result.distributions["source–source"].sum() == 30 * 29


def test_groups_separate_perfect_conversion_from_identity(run_cli, leakage_command, tmp_path):
    table_path, html_path = tmp_path / "speakers.csv", tmp_path / "a.html"
    table_path.write_text("Speaker,Accent\nJohn,$\\bad{$\ncori,<b>GB\n")
    exit_code, stdout, _ = run_cli(*leakage_command, "--speakers", table_path, "--html", html_path, "--json")
    assert_released_keys("leakage", parse_json_lines(stdout))
    indices = {record["group"]: record["index"]["value"] for record in parse_json_lines(stdout)}
    assert exit_code == 0
    assert indices["accent: $\\bad{$"] < 0.15 < indices["all"] < 0.99 < indices["accent: <b>GB"]
    html = html_path.read_text()
    assert "&lt;b&gt;GB" in html
    assert "<b>" not in html
    assert "data:image/png;base64," in html
    _, _, stderr = run_cli(*leakage_command, "--html", html_path)
    assert "exists" in stderr
    _, stdout, _ = run_cli(*leakage_command)
    assert f"{indices['all']:.3f}" in stdout


def test_index_rises_with_source_fraction_of_waveforms(audio_directories, tmp_path):
    source, target, converted = audio_directories
    indices = []
    for source_fraction in (0, 0.5, 1):
        mixed_directory = tmp_path / f"mixed {source_fraction}"
        for clip_index in range(3):
            source_clip = read_mono(source / "john" / f"{clip_index}.wav")
            converted_clip = np.resize(read_mono(converted / "john" / f"{clip_index}.flac"), len(source_clip))
            mixed_clip = source_fraction * source_clip + (1 - source_fraction) * converted_clip
            write_audio(mixed_directory / f"{clip_index}.anonymized.wav", mixed_clip)
        indices.append(streamguard.leakage(source / "john", target, mixed_directory)[0].index.value)
    assert indices[0] < 0.15 < indices[1] < 0.99 < indices[2]


def test_converted_files_may_share_source_directory(audio_directories):
    source, target, converted = audio_directories
    (expected,) = streamguard.leakage(source, target, converted)
    for path in converted.rglob("*.flac"):
        shutil.copy(path, source / path.parent.name / f"{path.stem}.anonymized.flac")
    assert streamguard.leakage(source, target, source)[0].index == expected.index


def test_notify_receives_encoder_loading_messages_only_during_call(audio_directories, monkeypatch, caplog):
    loading_logger = logging.getLogger(loading.__name__)
    caplog.set_level(logging.WARNING, loading_logger.name)

    def log_and_fail(_sources):
        loading_logger.info("Fetching %s", "ge2e")
        raise UsageError("download failed")

    monkeypatch.setattr(loading, "load_required_encoders", log_and_fail)
    messages = []
    with pytest.raises(UsageError, match="download failed"):
        streamguard.leakage(*audio_directories, notify=messages.append)
    loading_logger.warning("logged after the call")
    assert messages == ["Fetching ge2e"]
    assert loading_logger.level == logging.WARNING


def test_invalid_input_error_names_cause(run_cli, leakage_command, audio_directories):
    def capture_stderr(*options):
        return run_cli(*leakage_command, *options)[2]

    source, _, converted = audio_directories
    write_audio(converted / "0.wav", np.zeros(16_000))
    assert "to a source speaker" in capture_stderr()
    (converted / "0.wav").rename(converted / "john" / "quiet.wav")
    assert "quiet.wav is silent" in capture_stderr()
    for index in (1, 2):
        (source / "john" / f"{index}.wav").unlink()
    assert "two or more files of john" in capture_stderr()
    assert "requires a speaker table" in capture_stderr("--by", "sex")


@pytest.mark.parametrize(
    "text",
    [
        'id,sex,place\np225,F,"York, UK"\np226,M,\np227,F,"York, UK"',
        "\ufeffSex ; ID;Place;\r\n\r\nF;225;York, UK;\r\nM;226\r\nf ;0227;york, uk;\r\n;;;\r\n",
        'who\tsex\tplace\rp225\tF\t"York, UK"\rp226\tM\t\rp227\tF\tYork, UK\rp227\tF\tYork, UK\r',
    ],
)
def test_speaker_table_dialects_give_same_groups(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    assert group_speakers(tmp_path / "table", ["p225", "p226", "p227", "p228"]) == {
        "sex: F": ["p225", "p227"],
        "sex: M": ["p226"],
        "sex: not given": ["p228"],
        "place: York, UK": ["p225", "p227"],
        "place: not given": ["p226", "p228"],
    }


def test_numeric_column_with_many_values_is_binned(tmp_path):
    (tmp_path / "table").write_text("id,age\n" + "".join(f"{index},{20 + index}\n" for index in range(9)))
    groups = group_speakers(tmp_path / "table", list("012345678"), ["Age"])
    assert groups == {"age: 20 to 22": [*"012"], "age: 23 to 25": [*"345"], "age: 26 to 28": [*"678"]}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("id,sex\na,F".encode("utf-16"), "not UTF-8"),
        (b"id,sex\na,F\na,M", "conflicting rows for speaker a"),
        (b"id,sex\nb,F", "lists none of the speakers"),
        (b"id,age\na,20", "only age"),
        (b"id,sex\n", "no rows"),
    ],
)
def test_invalid_speaker_table_raises_usage_error(tmp_path, content, expected_message):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        group_speakers(tmp_path / "table", ["a"], ["sex"])


@pytest.mark.parametrize("arguments", [{"source": 1}, {"target": None}, {"by": [1]}, {"notify": "print"}])
def test_argument_of_wrong_type_is_named(arguments):
    with pytest.raises(streamguard.StreamGuardError, match=f"{next(iter(arguments))} must be"):
        streamguard.leakage(**{"source": "a", "target": "b", "converted": "c"} | arguments)
