import shutil

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch

import streamguard
from streamguard.anonymize.alignment import align_tokens
from streamguard.anonymize.factory import load_anonymizer
from streamguard.anonymize.mcadams import apply_mcadams
from streamguard.anonymize.piper_vits import LATENT_SIZE, VITS_SAMPLE_RATE, PiperVits
from streamguard.anonymize.resynthesis import Resynthesizer, _split_at_pauses
from streamguard.anonymize.transcribe import compute_error_rates, transcribe_speech
from streamguard.audio.arrays import resample
from streamguard.audio.channel_groups import compute_downmix_matrix
from streamguard.audio.pitch import estimate_f0
from streamguard.audio.reader import read_mono
from streamguard.config.constants import DATA_DIRECTORY
from streamguard.config.system import DEFAULT_SYSTEM, SYSTEMS_DIRECTORY, list_builtin_systems, load_system
from streamguard.runtime.hub_models import WAV2VEC2
from streamguard.scoring.quality import compute_pitch_correlation
from tests.support.cli import parse_json_lines
from tests.support.ffmpeg import decode_with_ffmpeg, run_ffmpeg, run_ffprobe
from tests.support.signals import make_noise

CPU = torch.device("cpu")
SOURCE_TRANSCRIPT = "The ferry left at six, while the harbour was still full of"


@pytest.fixture(scope="module")
def source_speech():
    """A speaker other than the anonymizer's synthetic voice, which is the speaker of the fixture `speech`."""
    return read_mono(DATA_DIRECTORY / "cohort" / "john.opus")[:68_000]


def anonymize_speech(speech, system=DEFAULT_SYSTEM, speaker=None, seed=0):
    anonymizer = load_anonymizer(load_system(system, speaker), CPU)
    return resample(anonymizer(speech, seed), VITS_SAMPLE_RATE, 16_000)


def compute_median_f0(speech):
    f0_hz = estimate_f0(speech, 160)
    return np.median(f0_hz[f0_hz > 0])


@pytest.mark.parametrize("system", sorted(list_builtin_systems().keys() - {"mcadams"}))
def test_system_preserves_words_and_timing_in_synthetic_voice(system, source_speech, speech, ge2e_encoder):
    if system == "cascade" and not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    output = anonymize_speech(source_speech, system)
    character_error_rate, _ = compute_error_rates([SOURCE_TRANSCRIPT], [transcribe_speech(output, WAV2VEC2, "cpu")])
    assert character_error_rate < (0.2 if system == "logits" else 0.05)
    output_embedding = ge2e_encoder.embed(output)
    assert output_embedding @ ge2e_encoder.embed(source_speech) < 0.65
    assert output_embedding @ ge2e_encoder.embed(speech) > 0.8
    assert abs(len(output) - len(source_speech)) <= 1
    envelopes = [np.sqrt(waveform[:67_200].reshape(-1, 800).std(axis=1)) for waveform in (source_speech, output)]
    assert np.corrcoef(envelopes)[0, 1] > 0.6


@pytest.mark.model_download
def test_second_load_reuses_models():
    first, second = (load_anonymizer(load_system(DEFAULT_SYSTEM, speaker), CPU) for speaker in ("fixed", "random"))
    assert isinstance(first, Resynthesizer) and isinstance(second, Resynthesizer)
    assert first.extract_content is second.extract_content
    assert first.prior_encoder is second.prior_encoder
    assert first.f0_controller is second.f0_controller


@pytest.mark.model_download
def test_f0_contour_is_preserved_and_f0_range_is_replaced(source_speech):
    output = anonymize_speech(source_speech)
    output_for_lower_f0 = anonymize_speech(resample(source_speech, 14_000, 16_000))
    output_without_f0_control = anonymize_speech(source_speech, "features")
    assert compute_pitch_correlation(source_speech, output) > 0.7
    assert compute_pitch_correlation(source_speech, output_without_f0_control) < 0.7
    output_f0_hz = compute_median_f0(output)
    assert output_f0_hz == pytest.approx(compute_median_f0(output_for_lower_f0), rel=0.06)
    assert output_f0_hz > 1.4 * compute_median_f0(source_speech)


@pytest.mark.model_download
def test_seed_changes_speaker_only_with_random_strategy(source_speech):
    def measure_log_f0_range(speaker):
        outputs = [anonymize_speech(source_speech, speaker=speaker, seed=seed) for seed in (0, 1, 3)]
        return np.ptp(np.log([compute_median_f0(output) for output in outputs]))

    assert measure_log_f0_range("fixed") < 0.04
    assert measure_log_f0_range("random") > 0.15


def test_align_tokens_recovers_token_of_each_frame():
    token_means, durations = 3 * np.eye(4, dtype=np.float32), np.full(4, 2.0)
    expected = [0, 0, 1, 2, 2, 2, 2, 3, 3]
    assert align_tokens(token_means[expected], token_means, durations).tolist() == expected
    assert align_tokens(token_means[[0, 3]], token_means, durations).tolist() == [0, 3]


def test_speech_over_whisper_limit_is_split_at_pause():
    speech = make_noise(32 * 16_000)[:, 0]
    speech[200_000:208_000] = 0
    first, second = _split_at_pauses(speech)
    assert 200_000 < len(first) < 208_000
    assert len(first) + len(second) == len(speech)


def test_mcadams_raises_pole_angle_to_coefficient(speech):
    np.testing.assert_allclose(apply_mcadams(speech, 1), speech, atol=1e-4)
    resonator_denominator = [1, -1.96 * np.cos(0.4), 0.98**2]
    resonance = scipy.signal.lfilter([1], resonator_denominator, make_noise(32_000)[:, 0]).astype(np.float32)
    angles, power = scipy.signal.welch(apply_mcadams(resonance, 0.7), 2 * np.pi)
    assert angles[power.argmax()] == pytest.approx(0.4**0.7, abs=0.04)


def test_channels_are_grouped_only_if_they_contain_the_same_speech(source_speech, speech):
    delayed, unrelated = np.roll(source_speech, 30), speech[: len(source_speech)]
    downmix_matrix = compute_downmix_matrix(np.stack([source_speech, -source_speech, unrelated, 0 * unrelated], axis=1))
    assert np.abs(downmix_matrix).tolist() == [[0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert downmix_matrix[0].sum() == 0
    assert len(compute_downmix_matrix(np.stack([source_speech, delayed / 3], axis=1))) == 1


@pytest.mark.model_download
def test_command_preserves_format_and_level_and_replaces_all_audio(run_cli, tmp_path, source_speech):
    speech_then_noise = np.concatenate([source_speech, np.zeros(24_000, np.float32), make_noise(16_000)[:, 0] / 50])
    mono = resample(speech_then_noise, 16_000, 44_100)
    input_path, output_path = tmp_path / "speech.wav", tmp_path / "speech.anonymized.wav"
    soundfile.write(input_path, np.stack([mono, -mono / 2], axis=1), 44_100, "PCM_24")
    exit_code, stdout, _ = run_cli("anonymize", input_path, "--json")
    assert exit_code == 0
    assert parse_json_lines(stdout)[0]["fully_protected"]
    output, sample_rate = soundfile.read(output_path)
    assert (sample_rate, output.shape, soundfile.info(output_path).subtype) == (44_100, (len(mono), 2), "PCM_24")
    assert abs(np.corrcoef(output[:, 0], mono)[0, 1]) < 0.05
    assert output.std(axis=0) == pytest.approx([mono.std(), mono.std() / 2], rel=0.1)
    assert not output[-9000:].any()
    assert run_cli("anonymize", input_path)[0] == 2  # The output exists.


@pytest.mark.model_download
@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "m4a", "opus", "mkv"])
def test_tags_chapters_and_subtitles_are_dropped(run_cli, speech_wav_path, tmp_path, suffix):
    metadata_path, subtitles_path = tmp_path / "metadata", tmp_path / "subtitles.srt"
    metadata_path.write_text(";FFMETADATA1\nartist=Secret\n[CHAPTER]\nTIMEBASE=1/1\nSTART=0\nEND=1\ntitle=Secret\n")
    subtitles_path.write_text("1\n00:00:00,000 --> 00:00:01,000\nSecret\n")
    video_args = ["-f", "lavfi", "-i", "color=s=32x32:d=3", "-i", subtitles_path] if suffix == "mkv" else []
    metadata_args = ["-map_metadata", 1, "-metadata:s", "title=Secret"]
    input_path, output_path = tmp_path / f"tagged.{suffix}", tmp_path / f"output.{suffix}"
    run_ffmpeg("-i", speech_wav_path, "-i", metadata_path, *video_args, *metadata_args, input_path)
    _, stdout, _ = run_cli("anonymize", input_path, "-o", output_path, "--system", "mcadams")
    assert b"Secret" in input_path.read_bytes()
    assert b"Secret" not in output_path.read_bytes()
    assert "Not kept" in stdout
    probe = run_ffprobe(output_path)
    expected_stream_types = ["audio", "video"] if video_args else ["audio"]
    assert sorted(stream["codec_type"] for stream in probe["streams"]) == expected_stream_types
    assert not probe["chapters"]
    assert decode_with_ffmpeg(output_path).any()


@pytest.mark.model_download
def test_random_speaker_is_constant_within_file_and_differs_between_files(
    run_cli, tmp_path, source_speech, monkeypatch
):
    seeds = []

    def record_seed(speech, seed):
        seeds.append(seed)
        return make_noise(len(speech) * 2)[:, 0]

    monkeypatch.setattr("streamguard.anonymize.renderer.load_anonymizer", lambda *_: record_seed)
    monkeypatch.setattr("streamguard.audio.chunks._MAX_CHUNK_S", 2)
    input_directory = tmp_path / "input"
    input_directory.mkdir()
    for name, clip in {"a": source_speech, "b": source_speech[500:]}.items():
        soundfile.write(input_directory / f"{name}.wav", clip, 16_000)
    args = ["anonymize", input_directory, "-o", tmp_path / "output", "--speaker", "random"]
    assert run_cli(*args)[0] == 0
    assert (len(seeds), len(set(seeds))) == (6, 2)
    assert run_cli(*args)[1].count("earlier") == 2


@pytest.mark.model_download
@pytest.mark.parametrize("sample_count", [0, 1, 300, 4000])
def test_short_input_keeps_its_length_and_silence_stays_silent(sample_count, source_speech):
    try:
        output = streamguard.anonymize_audio(source_speech[20_000:][:sample_count], 16_000, system="logits")
    except streamguard.InconclusiveError as error:
        output = error.audio
    assert output.shape == (sample_count,)
    assert not streamguard.anonymize_audio(np.zeros((sample_count, 2)), 8000).any()


@pytest.mark.model_download
def test_input_in_synthetic_voice_is_reported_as_recognized(run_cli, speech_wav_path):
    exit_code, stdout, _ = run_cli("anonymize", speech_wav_path)
    assert exit_code == 3
    assert "recognises the speaker" in stdout


def test_unusable_system_prints_reason_and_writes_nothing(run_cli, speech_wav_path, tmp_path, monkeypatch):
    def capture_error(*args):
        return run_cli("anonymize", speech_wav_path, *args)[2]

    system_yaml, system_path = (SYSTEMS_DIRECTORY / "units.yaml").read_text(), tmp_path / "custom.yaml"
    system_path.write_text(system_yaml)
    assert "cannot read the weights of custom" in capture_error("--system", system_path)
    system_path.write_text(system_yaml.replace("weights: ", f"weights: {SYSTEMS_DIRECTORY}/").replace("[8]", "[6]"))
    assert "trained for another bottleneck" in capture_error("--system", system_path)
    assert "no system 'best'" in capture_error("--system", "best")
    assert "'fixed' or 'random'" in capture_error("--speaker", "me")
    monkeypatch.setenv("PATH", "")
    assert "espeak-ng" in capture_error("--system", "cascade")
    assert not list(tmp_path.glob("*.anonymized.*"))


def test_presets_command_prints_loadable_system(run_cli, tmp_path):
    system_path = tmp_path / "cascade.yaml"
    system_path.write_text(run_cli("presets", "cascade")[1])
    assert load_system(system_path) == load_system("cascade")


@pytest.mark.model_download
def test_blockwise_decoding_matches_single_pass():
    vits, latent = PiperVits(), np.random.default_rng(0).standard_normal((600, LATENT_SIZE), np.float32)
    expected = vits._run_subgraph("decoder", latent.T[None])[0].reshape(-1)
    np.testing.assert_allclose(vits.decode_latent(latent), expected, atol=1e-5)
