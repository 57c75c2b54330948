from pathlib import Path

import numpy as np
import pytest

from streamguard.research.evaluation.corpus import Utterance
from streamguard.research.evaluation.degradations import DEGRADATIONS, assign_degradations
from streamguard.research.evaluation.split import Clip


@pytest.mark.parametrize("degradation", DEGRADATIONS, ids=lambda degradation: degradation.name)
def test_degradation_dominates_speech_and_is_removed(speech, degradation):
    clip = speech[:48_000]
    degraded = degradation.degrade_speech(clip)
    assert np.abs(degraded).max() < 1
    assert np.linalg.norm(degraded - clip) > 0.9 * np.linalg.norm(clip)
    assert np.linalg.norm(degradation.restore_speech(degraded, clip) - clip) < 0.15 * np.linalg.norm(clip)


def test_assignment_does_not_depend_on_measured_trials():
    trials = [Clip(Utterance(Path(str(index)), speaker), 0, np.zeros(1)) for speaker in "ab" for index in range(4)]
    expected = dict(zip(trials, assign_degradations(trials), strict=True))
    reordered = [trials[4], *trials[:4], *trials[5:]]  # as with `--speaker b --trials 1`
    assert dict(zip(reordered, assign_degradations(reordered), strict=True)) == expected
    assert [expected[trial].name for trial in trials[4:]] == ["tone", "dc", "quiet", "hum"]
