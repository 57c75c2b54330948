"""`protect --profile`: the guard first, and the optimizer only where the voice is still recognized."""

import subprocess
import sys

import numpy as np

import streamguard
from streamguard.protection.renderers import optimizer as optimizer_renderer
from streamguard.protection.renderers import profile as profile_renderer
from tests.support.interference import set_level


def test_enrolled_speaker_is_protected_without_torch(speech_wav_path, profile_path, ge2e_encoder):
    code = (
        "import sys, soundfile, streamguard; "
        "streamguard.protect(*soundfile.read(sys.argv[1]), profile=sys.argv[2]); print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, speech_wav_path, profile_path], text=True)
    assert output == "False\n"


def test_only_other_speaker_is_optimized(speech, other_speech, profile_path, monkeypatch):
    audio = np.concatenate([set_level(speech[:128_000], -24), set_level(other_speech[:64_000], -24)])
    predict_gains_db = profile_renderer.predict_gains_db

    def predict_gains_for_first_speaker(*arguments):
        gains_db = predict_gains_db(*arguments)
        gains_db[1000:] *= 0.1  # The stored guard is strong enough to change any voice.
        return gains_db

    monkeypatch.setattr(profile_renderer, "predict_gains_db", predict_gains_for_first_speaker)
    refined, report = streamguard.protect_and_report(audio, 16_000, profile=profile_path)
    monkeypatch.setattr(optimizer_renderer, "optimize_chunks", lambda *_: None)
    guarded, guard_report = streamguard.protect_and_report(audio, 16_000, profile=profile_path)
    assert (len(report.speakers), report.fully_protected, guard_report.fully_protected) == (2, True, False)
    assert np.corrcoef(refined[:48_000], guarded[:48_000])[0, 1] > 0.9999
