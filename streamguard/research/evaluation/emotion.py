"""Emotion preservation, measured by a small classifier. All waveforms are mono at 16 kHz."""

import numpy as np
import scipy.fft
from streamguard_kernels.jit import Floats

from streamguard.audio.pitch import estimate_f0
from streamguard.config.constants import ENCODER_SAMPLE_RATE

_HOP_LENGTH = 160
_MFCC_COUNT = 13  # including c0, which is dropped
_ACTIVE_RANGE_DB = 35  # below the loudest frame


def extract_emotion_features(speech: Floats) -> Floats:
    """Return a fixed-size vector of statistics of the log F0, the level, the MFCCs and their deltas."""
    from librosa.feature import melspectrogram

    normalized = speech / (speech.std() + 1e-9)
    mels = melspectrogram(y=normalized, sr=ENCODER_SAMPLE_RATE, n_fft=512, hop_length=_HOP_LENGTH, n_mels=40)
    level_db = 10 * np.log10(mels.sum(axis=0) + 1e-6)
    active_mask = level_db > level_db.max() - _ACTIVE_RANGE_DB
    mfccs = scipy.fft.dct(np.log(mels[:, active_mask] + 1e-4), axis=0, norm="ortho")[1:_MFCC_COUNT]
    f0_hz = estimate_f0(speech, _HOP_LENGTH)
    voiced_mask = f0_hz > 0
    log_f0 = np.log(f0_hz[voiced_mask]) if voiced_mask.sum() > 1 else np.full(2, np.log(150))
    statistics = [voiced_mask.mean(), active_mask.mean(), *np.quantile(log_f0, [0.1, 0.9])]
    for trajectory in (log_f0, level_db[active_mask], *mfccs):
        statistics += [trajectory.mean(), trajectory.std(), np.abs(np.diff(trajectory)).mean()]
    return np.array(statistics, np.float32)


def compute_unweighted_recall(
    clean_features: Floats, processed_features: Floats, emotions: np.ndarray, speakers: np.ndarray
) -> float:
    """Return the unweighted average recall of emotions, by leave-one-speaker-out cross-validation.

    Args:
        clean_features: (clips, size), on which the classifier is trained.
        processed_features: (clips, size) of the same clips after processing, on which it is tested.
        emotions: The emotion label of each clip.
        speakers: The speaker label of each clip.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    predictions = np.empty_like(emotions)
    for speaker in np.unique(speakers):
        test_mask = speakers == speaker
        classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, class_weight="balanced"))
        classifier.fit(clean_features[~test_mask], emotions[~test_mask])
        predictions[test_mask] = classifier.predict(processed_features[test_mask])
    recalls = [(predictions[emotions == emotion] == emotion).mean() for emotion in np.unique(emotions)]
    return float(np.mean(recalls))
