import pytest
import soundfile

from streamguard.errors import UsageError
from streamguard.research.evaluation.corpus import read_corpus
from streamguard.research.evaluation.split import build_split
from tests.support.signals import make_noise


def write_files(directory, contents):
    """`contents` maps each relative path to a text, or to a duration of noise in seconds."""
    for relative_path, content in contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            soundfile.write(path, make_noise(int(8000 * content)), 8000)


def list_utterances(corpus_path):
    return [(utterance.path.stem, utterance.speaker, utterance.text) for utterance in read_corpus(corpus_path)]


def test_reads_librispeech_layout(tmp_path):
    chapter = "LibriSpeech/test-clean/61/70968/61-70968"
    write_files(
        tmp_path,
        {f"{chapter}-0000.flac": 1, f"{chapter}.trans.txt": "61-70968-0000 HE BEGAN\n", "LibriSpeech/README.TXT": ""},
    )
    expected = [("61-70968-0000", "61", "HE BEGAN")]
    assert list_utterances(tmp_path) == list_utterances(tmp_path / "LibriSpeech/test-clean") == expected


def test_reads_vctk_0_80_layout(tmp_path):
    write_files(
        tmp_path, {"wav48/p225/p225_001.wav": 1, "wav48/p315/p315_001.wav": 1, "txt/p225/p225_001.txt": "Hi.\n"}
    )
    assert list_utterances(tmp_path) == [("p225_001", "p225", "Hi."), ("p315_001", "p315", "")]


def test_reads_first_microphone_of_vctk_0_92_layout(tmp_path):
    audio_files = {f"wav48_silence_trimmed/s5/s5_002_mic{microphone}.flac": 1 for microphone in (1, 2)}
    write_files(tmp_path, audio_files | {"txt/s5/s5_002.txt": "Ask"})
    expected = [("s5_002_mic1", "s5", "Ask")]
    assert list_utterances(tmp_path) == list_utterances(tmp_path / "wav48_silence_trimmed") == expected


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("manifest.tsv", 'path\tspeaker\ttext\na/1.wav\tZoë\tWell, "yes"\n'),
        ("manifest.csv", '\ufeffSpeaker, Path,Text\r\nZoë,a\\1.wav,"Well, ""yes"""\r\n,,\r\n'),
        ("manifest.csv", 'path;speaker;text\na/1.wav;Zoë;"Well, ""yes"""'),
    ],
)
def test_reads_manifest_dialects(tmp_path, file_name, text):
    (tmp_path / file_name).write_bytes(text.encode())
    assert list_utterances(tmp_path) == list_utterances(tmp_path / file_name) == [("1", "Zoë", 'Well, "yes"')]
    assert read_corpus(tmp_path)[0].path == tmp_path / "a" / "1.wav"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file,who\n1.wav,a", "columns path and speaker"),
        (b"path,speaker,role\n1.wav,a,test", "enroll or trial, got test"),
        (b"path,speaker,split\n1.wav,a,x\n2.wav,a,y", "--split must be one of x, y"),
        ("path,speaker\n1.wav,Zoë".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_manifest_raises_usage_error(tmp_path, content, expected_message):
    (tmp_path / "manifest.csv").write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        read_corpus(tmp_path)


def test_split_is_disjoint_and_sources_are_independent_of_measured_trials(tmp_path):
    durations_s = {f"{speaker}/{index}.wav": 0.5 if index == 5 else 2 for speaker in "abc" for index in range(6)}
    write_files(tmp_path, durations_s | {"single-file/1.wav": 2})
    full_split = build_split(read_corpus(tmp_path))
    expected_paths = [f"{speaker}/{index}.flac" for speaker in "abc" for index in (4, 3)]
    assert [str(clip.relative_path) for clip in full_split.trials] == expected_paths
    assert {clip.relative_path.stem for clip in full_split.enrollment} == set("012")

    partial_split = build_split(read_corpus(tmp_path), ["c"], 1)
    (trial,) = partial_split.trials
    assert (str(trial.relative_path), trial.speaker_index, len(partial_split.unmeasured_trials)) == ("c/4.flac", 0, 5)
    source = partial_split.select_source(trial, 0)
    assert source.relative_path == full_split.select_source(full_split.trials[4], 0).relative_path
    assert source.utterance.speaker != "c"


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        ({"1.wav": 2}, "cannot determine the speaker"),
        ({"a/1.wav": 2, "a/2.wav": 2}, "two or more speakers"),
        ({f"{speaker}/{session}/1.wav": 2 for speaker in "ab" for session in "xy"}, "same output path"),
    ],
)
def test_invalid_corpus_directory_raises_usage_error(tmp_path, contents, expected_message):
    write_files(tmp_path, contents)
    with pytest.raises(UsageError, match=expected_message):
        build_split(read_corpus(tmp_path))
