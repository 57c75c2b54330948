import inspect
import subprocess
import sys

import numpy as np
import pytest

import streamguard

AUDIO = np.zeros(1600, np.float32)
WRONG_VALUES = [object(), {"key": 1}, [[0.0], [0.0, 0.0]], [None], 1j]


async def report_progress(fraction):
    pass


@pytest.fixture
def valid_calls(protector, profile_path, speech_wav_path):
    """Each public callable with its required arguments."""
    array, encoders = {"audio": AUDIO, "sample_rate": 16_000}, {"encoders": ["ge2e"]}
    return {
        streamguard.Protector: {},
        protector.protect: array,
        protector.protect_and_report: array,
        protector.protect_file: {"input_path": speech_wav_path},
        protector.protect_file_and_report: {"input_path": speech_wav_path},
        protector.protect_files: {"inputs": [speech_wav_path]},
        streamguard.protect: array,
        streamguard.protect_and_report: array,
        streamguard.anonymize_audio: array,
        streamguard.masking_threshold: array,
        streamguard.check: {"recording": AUDIO, "sample_rate": 16_000, "voice": profile_path},
        streamguard.Checker: {"voice": profile_path, "sample_rate": 16_000},
        streamguard.enroll: array | encoders,
        streamguard.Enroller: encoders,
        streamguard.Monitor: {"profile": profile_path, "sample_rate": 16_000, "latency_samples": 0},
    }


def test_wrong_type_of_any_argument_raises_error_naming_it(valid_calls):
    for function, arguments in valid_calls.items():
        for name in inspect.signature(function).parameters:
            for value in WRONG_VALUES:
                with pytest.raises(streamguard.StreamGuardError, match=f"{name}|the recording"):
                    function(**arguments | {name: value})


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"audio": "talk.wav"}, "audio must be an array"),
        ({"audio": bytes(320)}, "audio must be an array"),
        ({"sample_rate": "16000"}, "sample_rate must be a number"),
        ({"sample_rate": None}, "sample_rate must be a number"),
        ({"progress": report_progress}, "synchronous"),
        ({"cancel_event": True}, "threading.Event"),
    ],
)
def test_likely_mistake_is_explained(protector, arguments, expected_message):
    with pytest.raises(streamguard.StreamGuardError, match=expected_message):
        protector.protect(**{"audio": AUDIO, "sample_rate": 16_000} | arguments)


def test_incomplete_arguments_are_explained(protector, profile_path, speech_wav_path):
    for call, expected_message in [
        (lambda: streamguard.check(AUDIO, voice=profile_path), "sample_rate is required"),
        (lambda: streamguard.check(AUDIO[:0], 16_000, voice=profile_path), "no samples"),
        (lambda: streamguard.check(AUDIO, 16_000, voice=[]), "voice is empty"),
        (lambda: streamguard.Protector(encoders="ge2e"), "a list"),
        (lambda: protector.protect_files([]), "inputs is empty"),
        (lambda: protector.protect_file(speech_wav_path.parent), "use protect_files"),
        (lambda: protector.protect_file(speech_wav_path, bit_rate=128), "bit/s"),
        (lambda: protector.protect_file("x" * 300 + ".wav"), "too long|no such file"),
    ]:
        with pytest.raises(streamguard.StreamGuardError, match=expected_message):
            call()


def test_public_names_do_not_import_torch():
    names = sorted(set(streamguard.__all__) - {"leakage"})
    code = f"import sys; from streamguard import {', '.join(names)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
