import numpy as np
import soundfile

from streamguard.encoders.encoder import l2_normalize
from streamguard.scoring.speakers import SegmentTiming, cluster_speakers
from tests.support.interference import SAMPLE_RATE, set_level


def test_speakers_are_clustered_across_many_blocks(ge2e_encoder):
    rng = np.random.default_rng(0)
    labels, centroids = np.repeat(np.tile([0, 1, 2], 60), 10), l2_normalize(rng.standard_normal((3, 256)))
    embeddings = l2_normalize(centroids[labels] + 0.02 * rng.standard_normal((len(labels), 256)))
    timings = [
        SegmentTiming((start, start + 3), [(start, start + 1.5)], 1, 3) for start in 1.5 * np.arange(len(labels))
    ]
    clusters = cluster_speakers({ge2e_encoder: embeddings}, timings)
    assert [cluster.tolist() for cluster in clusters] == [
        np.flatnonzero(labels == label).tolist() for label in range(3)
    ]


def test_enroll_rejects_second_speaker_and_locates_it(run_cli, tmp_path, speech, other_speech, default_profile_path):
    turns = [speech, other_speech[: 6 * SAMPLE_RATE], speech, speech]
    soundfile.write(tmp_path / "me.wav", np.concatenate([set_level(turn, -26) for turn in turns]), SAMPLE_RATE)
    exit_code, _, stderr = run_cli("enroll", tmp_path / "me.wav", "--encoder", "ge2e")
    assert (exit_code, default_profile_path.exists()) == (1, False)
    start_s = float(stderr.partition("me.wav at 0:")[2][:4])
    assert abs(start_s - len(speech) / SAMPLE_RATE) < 1.6
