from pathlib import Path

import numpy as np

from streamguard.research.evaluation.corpus import Utterance
from streamguard.research.evaluation.references import build_references
from streamguard.research.evaluation.split import Clip


def test_reference_starts_at_its_trial_and_holds_only_its_speaker():
    clips = [np.full(32_000, index, np.float32) for index in range(5)]
    trials = [Clip(Utterance(Path(), ""), index // 3, clip) for index, clip in enumerate(clips)]
    references = build_references(trials, clips, 3)
    assert [reference[::16_000].tolist() for reference in references] == [
        [0, 0, 1],
        [1, 1, 2],
        [2, 2, 0],
        [3, 3, 4],
        [4, 4, 3],
    ]
    assert {len(reference) for reference in references} == {48_000}
