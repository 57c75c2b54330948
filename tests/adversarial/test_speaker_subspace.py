import numpy as np

import streamguard
from streamguard.encoders.cohort_embeddings import load_cohort_embeddings
from streamguard.encoders.encoder import l2_normalize


def test_subspace_loss_lowers_cosine_in_between_speaker_subspace(real_speaker_clips, ge2e_encoder, tmp_path):
    clip = real_speaker_clips[0][0][:48_000]
    cohort = load_cohort_embeddings(ge2e_encoder.weights_digest)
    cohort_mean = cohort.mean(axis=0)
    principal_directions = np.linalg.svd(cohort - cohort_mean)[2][:24]

    def project_embedding(waveform):
        return l2_normalize(principal_directions @ (ge2e_encoder.embed(waveform) - cohort_mean))

    def measure_subspace_cosine(subspace_weight):
        preset_path = tmp_path / "custom.yaml"
        preset_path.write_text(f"extends: balanced\noptimiser: {{retries: 0, contrast: {{ge2e: {subspace_weight}}}}}")
        protected, _ = streamguard.protect_and_report(clip, 16_000, preset=preset_path, encoders=[ge2e_encoder])
        return project_embedding(clip) @ project_embedding(protected)

    baseline_cosine = measure_subspace_cosine(0)
    assert measure_subspace_cosine(1) < baseline_cosine - 0.1
