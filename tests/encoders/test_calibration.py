from streamguard.encoders.calibration import calibrate_on_cohort
from streamguard.encoders.loading import load_encoder


def test_cohort_threshold_is_slightly_below_real_speaker_threshold(ge2e_encoder):
    real_threshold = ge2e_encoder.calibration.threshold
    assert real_threshold - 0.1 < calibrate_on_cohort(ge2e_encoder).threshold < real_threshold


def test_calibration_on_directory_is_saved(run_cli, corpus_directory, campplus_path, tmp_path, empty_models_directory):
    speakers_directory = tmp_path / "speakers"
    speakers_directory.mkdir()
    assert run_cli("models", "calibrate", campplus_path, "--corpus", speakers_directory)[0] == 2
    for speaker_path in sorted((corpus_directory / "studio48k").glob("p2[3-9]*"))[:10]:
        (speakers_directory / speaker_path.name).symlink_to(speaker_path)
    assert run_cli("models", "calibrate", campplus_path, "--corpus", speakers_directory)[0] == 0
    calibration = load_encoder(campplus_path).calibration
    assert calibration.source == "10 speakers in speakers"
    assert calibration.nontarget_mean < calibration.threshold < 0.85
