import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.arrays import resample
from streamguard.errors import AudioError, UsageError
from tests.api.test_protector import cancel_at
from tests.support.guards import ONE_STEP_GUARD_YAML


def test_check_of_files_and_arrays_equals_command(run_cli, clip, protected_clip, tmp_path):
    paths = tmp_path / "protected.wav", tmp_path / "original.wav"
    for path, audio in zip(paths, (protected_clip, clip), strict=True):
        soundfile.write(path, audio, 16_000, "FLOAT")
    expected = json.loads(run_cli("check", paths[0], "--voice", paths[1], "--encoder", "ge2e", "--json")[1])
    fractions = []
    file_report = streamguard.check(str(paths[0]), voice=paths[1], encoders=["ge2e"], progress=fractions.append)
    array_report = streamguard.check(protected_clip, 16_000, voice=clip, encoders=["ge2e"])
    assert json.loads(json.dumps({"input": str(paths[0]), **file_report.as_record()})) == expected
    assert array_report.fully_protected and array_report.scores == file_report.scores
    assert fractions == sorted(set(fractions)) and (fractions[0], fractions[-1]) == (0, 1)


def test_check_recognizes_unprotected_pair_by_profile_bytes(profile_path, clip, ge2e_encoder):
    recording = (resample(clip, 16_000, 44_100) * 32_767).astype(np.int16), 44_100
    report = streamguard.check(recording, voice=profile_path.read_bytes())
    assert report.status == "recognized" and "Protect the original" in report.advice[0].text
    assert [time_range.verdict for time_range in report.speakers[0].timeline] == ["recognized"]


def test_shared_checker_serves_threads_and_survives_cancellation(clip, protected_clip, ge2e_encoder):
    checker = streamguard.Checker([(clip, 16_000)], encoders=[ge2e_encoder])
    with pytest.raises(streamguard.JobCancelledError):
        checker.check(clip, 16_000, **cancel_at(0.1))
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda audio: checker.check(audio, 16_000), [protected_clip, clip, protected_clip]))
    assert [report.status for report in reports] == ["protected", "recognized", "protected"]
    assert reports[0].scores == reports[2].scores


def test_enroll_from_arrays_can_be_cancelled_and_saves_a_usable_profile(speech, ge2e_encoder, tmp_path):
    preset_path, profile_path = tmp_path / "quick.yaml", tmp_path / "me.sgp"
    preset_path.write_text(ONE_STEP_GUARD_YAML)
    audio, options = [speech, (speech, 16_000), speech[:32_000]], {"output_path": profile_path, "preset": preset_path}
    with pytest.raises(streamguard.JobCancelledError):
        streamguard.enroll(audio, 16_000, **options, **cancel_at(0.5))
    assert not profile_path.exists()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(streamguard.enroll, audio, 16_000, **options) for _ in range(2)]
    succeeded, refused = sorted(futures, key=lambda future: future.exception() is not None)
    result = succeeded.result()
    assert (result.profile_path, result.step_count, len(result.report.speakers)) == (profile_path, 1, 1)
    streamguard.Guard(profile_path)
    assert "exists" in str(refused.exception())


def test_enroll_never_replaces_its_input(speech_wav_path):
    with pytest.raises(UsageError, match="is an input"):
        streamguard.enroll(speech_wav_path, output_path=speech_wav_path)


def test_enroll_refuses_short_array(clip, ge2e_encoder):
    with pytest.raises(AudioError, match="requires 25 s"):
        streamguard.enroll(clip, 16_000, encoders=[ge2e_encoder])
