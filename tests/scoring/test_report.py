from dataclasses import astuple, replace

import pytest

from streamguard.scoring.advice import AdviceKind, Operation, get_advice, get_not_covered_advice
from streamguard.scoring.report import EncoderScores, InconclusiveReason, Report, SegmentScore, SpeakerResult


def make_speaker(similarities, pooled_score=0.1, reason=None):
    """Return a speaker with segments of 3 s from 0, 2 and 8 s, and a threshold of 0.5."""
    segments = [SegmentScore(start, start + 3, score) for start, score in zip((0, 2, 8), similarities, strict=True)]
    scores = EncoderScores("ge2e", 0.5, "", "SV2TTS", 0.9, 0.1, pooled_score, segments, reason)
    return SpeakerResult(1, [(0, 5), (8, 10)], 7, "", [scores])


@pytest.mark.parametrize(
    ("speaker", "expected"),
    [
        (make_speaker([0, 0, 0]), [(0, 5, "protected"), (8, 10, "protected")]),
        (make_speaker([0, 0.6, 0]), [(0, 2, "protected"), (2, 5, "recognized"), (8, 10, "protected")]),
        (make_speaker([0, 0, 0.6], pooled_score=0.6), [(0, 5, "inconclusive"), (8, 11, "recognized")]),
        (make_speaker([0, 0, 0], pooled_score=0.6), [(0, 5, "recognized"), (8, 10, "recognized")]),
        (
            make_speaker([0, 0, 0], reason=InconclusiveReason.UNCHANGED),
            [(0, 5, "inconclusive"), (8, 10, "inconclusive")],
        ),
        (replace(make_speaker([0, 0, 0]), times=[], speech_s=0), [(0, 5, "protected"), (8, 11, "protected")]),
    ],
    ids=["protected", "segment", "segment and pool", "pool", "inconclusive", "no original"],
)
def test_timeline_claims_no_more_than_the_scores(speaker, expected):
    assert list(map(astuple, speaker.timeline)) == expected


def test_coverage_and_advice_include_unavailable_encoder():
    speakers = [make_speaker([0, 0, 0]), make_speaker([0, 0.6, 0])]
    report = Report(11, 7, speakers, {"campplus": "offline"})
    assert [entry.status for entry in report.get_coverage()] == ["recognized", "not_covered"]
    scored, unavailable = report.get_coverage(speakers[0])
    assert astuple(scored) == ("ge2e", "SV2TTS", "protected", "")
    assert "CosyVoice" in unavailable.cloners and unavailable.cause == "offline"
    assert [advice.kind for advice in report.advice] == ["recognized", "not_covered"]


def test_unscored_track_makes_coverage_inconclusive():
    report = Report(11, 7, [make_speaker([0, 0, 0])], {}, unscored_tracks=("track 2, without a decoder",))
    assert [entry.status for entry in report.get_coverage()] == ["inconclusive"]
    assert [advice.kind for advice in report.advice] == ["unscored_track"]


def test_advice_text_has_no_command_line_syntax():
    kinds = set(AdviceKind) - {AdviceKind.NOT_COVERED}
    all_advice = [get_advice(kind, operation) for kind in kinds for operation in Operation]
    all_advice += map(get_not_covered_advice, ["campplus", "own.onnx"])
    assert [advice.text for advice in all_advice if "--" in advice.text or "`" in advice.text] == []
