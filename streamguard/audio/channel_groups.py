"""Groups the channels that contain the same speech."""

import numpy as np
import scipy.sparse.csgraph
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import WEBRTC_FRAME_LENGTH

_MIN_ENVELOPE_CORRELATION = 0.7  # Unlike waveforms, envelopes also correlate between spaced microphones.


def compute_downmix_matrix(audio: Floats) -> Floats:
    """Return the weights (groups, channels) that downmix each group of channels in `audio` (samples, channels).

    Each channel is in exactly one group, and has the polarity that does not cancel the group's reference channel.
    """
    channel_count = audio.shape[1]
    if not len(audio):
        return np.zeros((0, channel_count), np.float32)
    padded = np.pad(audio, ((0, -len(audio) % WEBRTC_FRAME_LENGTH), (0, 0)))
    frames = padded.T.reshape(channel_count, -1, WEBRTC_FRAME_LENGTH)
    envelopes = frames.std(axis=2, dtype=np.float64)
    envelopes -= envelopes.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(envelopes, axis=1)

    is_correlated = envelopes @ envelopes.T > _MIN_ENVELOPE_CORRELATION * np.outer(norms, norms)
    group_count, group_labels = scipy.sparse.csgraph.connected_components(is_correlated)
    membership = group_labels == np.arange(group_count)[:, None]
    reference_channels = (membership * (norms + 1)).argmax(axis=1)  # the loudest of each group
    polarities = np.where(audio[:, reference_channels].T @ audio < 0, -1, 1)
    return np.asarray(membership * polarities / membership.sum(axis=1, keepdims=True), np.float32)
