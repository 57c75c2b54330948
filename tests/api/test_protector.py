import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio import chunks
from streamguard.errors import AudioError, UsageError
from tests.protection.test_api import make_short_preset


def assert_complete_progress(fractions):
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert len(fractions) > 3 and fractions == sorted(set(fractions))
    assert fractions[-2] > 0.95  # Every phase is counted.


def cancel_at(fraction):
    """Return the arguments that cancel a job once it reports `fraction`."""
    event = threading.Event()
    return {"progress": lambda completed: completed >= fraction and event.set(), "cancel_event": event}


@pytest.fixture(scope="module")
def weak_protector(ge2e_encoder):
    return streamguard.Protector(make_short_preset(1), encoders=[ge2e_encoder])


def test_one_line_form_equals_protector_which_reports_progress(protector, profile_path, clip):
    fractions = []
    protected = protector.protect(clip, 16_000, progress=fractions.append)
    np.testing.assert_array_equal(protected, streamguard.protect(clip, 16_000, profile=profile_path))
    assert_complete_progress(fractions)


def test_file_equals_output_of_command(protector, speech_wav_path, profile_args, run_cli, tmp_path):
    fractions = []
    result = protector.protect_file(str(speech_wav_path), progress=fractions.append)
    summary = run_cli("protect", speech_wav_path, *profile_args, "-o", tmp_path / "command.wav")[1]
    assert result.output_path == tmp_path / "talk.protected.wav" and result.report.fully_protected
    assert result.output_path.read_bytes() == (tmp_path / "command.wav").read_bytes()
    assert f"Next: {result.report.advice[0].command_text}" in summary
    assert_complete_progress(fractions)
    with pytest.raises(UsageError, match="exists"):
        protector.protect_file(speech_wav_path)


def test_recognized_file_is_written_only_on_request(weak_protector, speech_wav_path, tmp_path):
    with pytest.raises(streamguard.StillRecognisedError) as raised:
        weak_protector.protect_file(speech_wav_path)
    assert list(tmp_path.iterdir()) == [speech_wav_path]
    assert pickle.loads(pickle.dumps(raised.value)).report.status == "recognized"
    result = weak_protector.protect_file_and_report(speech_wav_path)
    assert result.output_path.exists() and [advice.kind for advice in result.report.advice] == ["recognized"]


def test_unreadable_file_raises_without_reporting_completion(protector, tmp_path):
    (tmp_path / "empty.wav").touch()
    fractions = []
    with pytest.raises(AudioError, match="empty"):
        protector.protect_file(tmp_path / "empty.wav", progress=fractions.append)
    assert 1 not in fractions


@pytest.mark.parametrize("fraction", [0, 0.3, 0.81, 0.95], ids=["start", "analysis", "rendering", "scoring"])
def test_cancelled_job_leaves_nothing_and_keeps_earlier_output(
    protector, clip, speech_wav_path, tmp_path, monkeypatch, fraction
):
    monkeypatch.setattr(chunks, "_MAX_CHUNK_S", 2)  # Only a file of several chunks saves results in a workspace.
    output_path = tmp_path / "earlier.flac"
    output_path.write_bytes(b"earlier")
    with pytest.raises(streamguard.JobCancelledError):
        protector.protect_file(speech_wav_path, output_path, overwrite=True, **cancel_at(fraction))
    assert sorted(tmp_path.iterdir()) == [output_path, speech_wav_path] and output_path.read_bytes() == b"earlier"
    with pytest.raises(streamguard.JobCancelledError):
        protector.protect(clip, 16_000, **cancel_at(fraction))


def test_cancelled_directory_has_only_complete_outputs_and_resumes(protector, clip, tmp_path):
    input_directory, output_directory = tmp_path / "input", tmp_path / "output"
    input_directory.mkdir()
    for name in "ab":
        soundfile.write(input_directory / f"{name}.wav", clip, 16_000)
    (input_directory / "c.wav").touch()
    (input_directory / "notes.txt").write_text("no audio")
    event = threading.Event()
    with pytest.raises(streamguard.JobCancelledError):
        protector.protect_files(input_directory, output_directory, on_result=lambda _: event.set(), cancel_event=event)
    assert {path.name for path in output_directory.iterdir()} <= {"a.wav", "b.wav", ".streamguard"}
    batch = protector.protect_files([input_directory], output_directory)
    first, second, unreadable = batch.results
    assert first.previous_summary and second.to_dict()["fully_protected"] and isinstance(unreadable.error, AudioError)
    assert list(batch.omitted_paths) == [input_directory / "notes.txt"]


def test_concurrent_calls_equal_sequential_calls_despite_a_cancellation(protector, weak_protector, clip):
    def protect_clip(instance, audio, **options):
        return instance.protect_and_report(audio, 16_000, **options)[0]

    jobs = [(instance, audio) for instance in (protector, weak_protector) for audio in (clip[:24_000], clip[32_000:])]
    expected = [protect_clip(*job) for job in jobs]
    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        cancelled = pool.submit(protect_clip, weak_protector, clip[:24_000], **cancel_at(0.01))
        actual = list(pool.map(lambda job: protect_clip(*job), jobs))
    assert isinstance(cancelled.exception(), streamguard.JobCancelledError)
    np.testing.assert_array_equal(actual, expected)


def test_warning_of_unavailable_encoder_points_to_caller(profile_path, clip):
    protector = streamguard.Protector(profile=profile_path)
    protector._load_renderer().unavailable_encoders["campplus"] = "offline"
    with pytest.warns(streamguard.NotCoveredWarning, match="campplus") as records:
        protector.protect(clip, 16_000)
    assert records[0].filename == __file__
