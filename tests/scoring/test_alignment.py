import numpy as np

from streamguard.scoring.alignment import align_original


def test_original_is_aligned_after_trimming_or_leading_silence(speech):
    audio = speech[:, None]
    offset, aligned = align_original(audio[5001:90_000] / 2, audio)
    assert offset == 5001
    np.testing.assert_allclose(aligned, audio[5001:90_000] / 2, atol=1e-5)
    _, aligned = align_original(np.pad(audio, ((777, 0), (0, 0))), audio)
    np.testing.assert_allclose(aligned[777:], audio, atol=1e-5)
    assert align_original(audio[:60_000], audio[60_000:]) is None
