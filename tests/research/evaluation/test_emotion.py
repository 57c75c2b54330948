import numpy as np

from streamguard.research.evaluation.emotion import compute_unweighted_recall, extract_emotion_features


def test_recall_is_unweighted_and_leaves_one_speaker_out():
    emotions, speakers = np.tile([0, 0, 0, 1], 6), np.arange(6).repeat(4)
    features = emotions[:, None] * 3.0
    assert compute_unweighted_recall(features, features, emotions, speakers) == 1
    assert compute_unweighted_recall(features, 0 * features, emotions, speakers) == 0.5
    one_hot_speakers = np.eye(6)[speakers]
    assert compute_unweighted_recall(one_hot_speakers, one_hot_speakers, speakers % 2, speakers) <= 0.5


def test_emotion_features_are_gain_invariant(speech):
    np.testing.assert_allclose(extract_emotion_features(speech), extract_emotion_features(speech / 4), atol=0.05)
