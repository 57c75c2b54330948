import numpy as np
import pytest
import scipy.signal
import soundfile
import torch

from streamguard.errors import UsageError
from streamguard.research.evaluation.purifier import training
from streamguard.research.evaluation.purifier.dataset import PurifierConfig, select_training_clips


def apply_tilt(speech):
    return scipy.signal.filtfilt([1, 0.5], [1.5], speech).astype(np.float32)


def test_purifier_inverts_filter_for_unseen_speaker_and_is_cached(speech, other_speech, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CROP_FRAMES", 24)  # for speed
    clips = {"training": other_speech[:96_000], "validation": other_speech[96_000:144_000]}
    pairs = [training.TrainingPair(name, clip, apply_tilt(clip)) for name, clip in clips.items()]
    arguments = (pairs, 30, 0, torch.device("cpu"), tmp_path)
    purifier = training.get_or_train_purifier(*arguments)
    assert purifier.final_error_db < 0.7 * purifier.initial_error_db

    def measure_error_db(waveform):
        actual, expected = (purifier.network.compute_levels_db(each, speech) for each in (waveform, speech))
        return (actual - expected).abs().mean()

    purified = purifier.network.purify_speech(apply_tilt(speech))
    assert measure_error_db(purified) < 0.7 * measure_error_db(apply_tilt(speech))

    monkeypatch.setattr(training, "_train_network", None)
    cached = training.get_or_train_purifier(*arguments)
    np.testing.assert_array_equal(cached.network.purify_speech(apply_tilt(speech)), purified)


def test_training_clips_alternate_between_other_speakers(speech, tmp_path):
    rows = ["path,speaker,split", "clip.wav,a,eval", *(f"clip.wav,{speaker},train" for speaker in "abbccd")]
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    soundfile.write(tmp_path / "clip.wav", speech[:48_000], 16_000)

    def select_speakers(**options):
        clips = select_training_clips(PurifierConfig(**options), tmp_path, {"a"})
        return "".join(clip.utterance.speaker for clip in clips)

    assert select_speakers(duration_s=12) == "bcdb"
    (tmp_path / "c.sgp").touch()
    with pytest.raises(UsageError, match="has 1 with a profile"):
        select_speakers(profile_directory=tmp_path)
    (tmp_path / "d.sgp").touch()
    assert select_speakers(profile_directory=tmp_path) == "cdc"
