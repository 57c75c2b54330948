from unittest.mock import Mock

import numpy as np
import pytest
import torch

import streamguard
from streamguard.audio.reader import read_mono
from streamguard.config.constants import BENCHMARK_SPEECH_PATH
from streamguard.config.profile import Profile
from streamguard.protection import speaker_guards
from streamguard.protection.speaker_guards import SpeakerGuards


@pytest.fixture(scope="module")
def other_speech():
    return read_mono(BENCHMARK_SPEECH_PATH)[:80_000]


def test_each_speaker_of_a_conversation_gets_a_guard(speech, other_speech, ge2e_encoder, monkeypatch):
    load_base_guard = Mock(wraps=speaker_guards.load_base_guard)
    monkeypatch.setattr(speaker_guards, "load_base_guard", load_base_guard)
    audio = np.concatenate([speech[:80_000], other_speech])
    with torch.inference_mode():
        output, report = streamguard.protect_and_report(audio, 16_000, preset="adaptive", encoders=[ge2e_encoder])
    assert (report.fully_protected, len(report.speakers), load_base_guard.call_count) == (True, 2, 2)
    assert report.quality["pesq"] > 3.6
    assert output.std() == pytest.approx(audio.std(), rel=0.05)


def test_only_a_speaker_who_talks_long_enough_is_adapted_and_only_once(speech, other_speech, ge2e_encoder, monkeypatch):
    trained_lengths, adapted_profile = [], Profile((), b"adapted")

    def train_profile(_, kept_speech, on_step):
        trained_lengths.append(len(kept_speech))
        return adapted_profile

    monkeypatch.setattr(SpeakerGuards, "_train_profile", train_profile)
    guards = SpeakerGuards([ge2e_encoder], adapt_after_s=15, device=torch.device("cpu"))
    turns = [speech[:80_000], other_speech, speech[80_000:160_000], other_speech, speech[:80_000], speech[:80_000]]
    profiles = [guards.add_speech(turn, {ge2e_encoder: ge2e_encoder.embed(turn)}, lambda: None) for turn in turns]
    assert [profile == adapted_profile for profile in profiles] == [False] * 4 + [True] * 2
    assert profiles[0] == profiles[2] != profiles[1]
    assert trained_lengths == [240_000]
