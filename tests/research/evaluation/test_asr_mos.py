import numpy as np

from streamguard.anonymize.transcribe import compute_error_rates
from streamguard.research.evaluation.asr_mos import AsrMosScores


def test_error_rates_ignore_case_and_punctuation():
    assert compute_error_rates(["THE CAT SAT", "ON A MAT"], ["The cat sat.", "On a hat!"]) == (1 / 19, 1 / 6)


def test_quality_mask_requires_both_mos_and_cer_thresholds():
    text = "cat sat up"
    scores = AsrMosScores(
        dnsmos=np.array([3, 1.9, 3, 3]),
        reference_texts=[text, text, text, ""],
        hypotheses=["hat sat up", text, "hat sit up", "anything"],
    )
    unprotected = AsrMosScores(np.full(20, 2), [], [])
    assert scores.compute_quality_mask(unprotected).tolist() == [True, False, False, True]
    assert scores.compute_error_rates() == (3 / 30, 3 / 9)
