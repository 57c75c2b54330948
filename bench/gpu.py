"""Check that a GPU agrees with the CPU, and time both against the Voice Guard schedule. No corpus is needed.

Downloads ge2e, whisper-tiny and the Chinese-English CAM++ if they are not in the models directory.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import streamguard
from bench.common import add_encoders_option, describe_hardware, load_named_encoders, override_preset, print_table
from bench.speed import add_baseline_steps_option, estimate_voice_guard_rtf
from streamguard.adversarial.base_guard import load_base_guard
from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.differentiable_shaper import DifferentiableShaper
from streamguard.adversarial.gain_optimizer import GainOptimizer
from streamguard.adversarial.guard_trainer import GuardTrainer, TrainingSpeaker
from streamguard.adversarial.losses.asr_features import load_whisper_features
from streamguard.adversarial.losses.speaker import embed_with_grad
from streamguard.audio.reader import read_mono
from streamguard.audio.vad import VoiceDetector
from streamguard.config.constants import BENCHMARK_SPEECH_PATH, ENCODER_SAMPLE_RATE
from streamguard.config.preset import DEFAULT_PRESET, load_guard_preset, load_preset
from streamguard.encoders.encoder import l2_normalize
from streamguard.protection.enrollment import EnrollmentJob
from streamguard.runtime.asr_weights import fetch_asr_weights
from streamguard.runtime.onnx_sessions import open_session
from streamguard.runtime.parallel import retain_freed_memory
from streamguard.runtime.torch_device import choose_device
from streamguard.scoring.reference import CleanReference

CPU = torch.device("cpu")
COMPARISON_CLIP_LENGTH = 40_000
CPU_DURATION_DIVISOR = 10


class Comparison(NamedTuple):
    name: str
    cosine: float  # between the results on the two devices
    min_cosine: float


def compute_cosine(first, second):
    return float(l2_normalize(np.ravel(first)) @ l2_normalize(np.ravel(second)))


def compute_shaper_perturbation(clips, shaping, device):
    """Return what seeded random gains add to `clips` (clip_count, samples)."""
    shaper = DifferentiableShaper.from_clips(clips, ENCODER_SAMPLE_RATE, shaping, device)
    gain_shape = (*shaper.perturbation_bound.shape[:2], shaping.bands)
    gains_db = 4 * torch.randn(gain_shape, generator=torch.Generator().manual_seed(0))
    return shaper(shaper.compute_perturbation(gains_db.to(device))).cpu().numpy() - clips


def compute_embeddings_and_gradient(encoder, clips, device):
    """Return the embeddings of two clips, and the gradient of their similarity with respect to the clips."""
    waveforms = torch.tensor(clips, device=device, requires_grad=True)
    encoder.module.to(device)
    embeddings = embed_with_grad(encoder, waveforms)
    (embeddings * embeddings.detach().flip(0)).sum().backward()
    return embeddings.detach().cpu().numpy(), waveforms.grad.cpu().numpy()


def compare_devices(encoders, speech, device):
    """Yield a `Comparison` of `device` with the CPU for the shaper, and three for each encoder."""
    clips = speech[: 2 * COMPARISON_CLIP_LENGTH].reshape(2, -1)
    shaping = load_preset().shaping
    perturbations = [compute_shaper_perturbation(clips, shaping, test_device) for test_device in (CPU, device)]
    yield Comparison("differentiable shaper", compute_cosine(*perturbations), 0.9999)
    for encoder in encoders:
        cpu_embeddings, cpu_gradient = compute_embeddings_and_gradient(encoder, clips, CPU)
        embeddings, gradient = compute_embeddings_and_gradient(encoder, clips, device)
        yield Comparison(f"{encoder.name}: torch embeddings", compute_cosine(cpu_embeddings, embeddings), 0.995)
        yield Comparison(f"{encoder.name}: gradient", compute_cosine(cpu_gradient, gradient), 0.8)
        cpu_session, gpu_session = (open_session(encoder.onnx_path, gpu=gpu) for gpu in (False, True))
        inputs = {cpu_session.get_inputs()[0].name: clips}
        outputs = [session.run(None, inputs)[0] for session in (cpu_session, gpu_session)]
        provider = gpu_session.get_providers()[0]
        yield Comparison(f"{encoder.name}: ONNX embeddings on {provider}", compute_cosine(*outputs), 0.9999)


@contextmanager
def forbid_synchronization(device):
    """Make torch raise if the host waits for a CUDA `device`."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_steps_are_asynchronous(encoders, speech, device):
    """Raise RuntimeError if a step of the optimizer or of guard training synchronizes with the host."""
    preset, guard_preset = load_preset(), load_guard_preset("live")
    audio = speech[:, None]
    reference = CleanReference.from_audio(audio, encoders, VoiceDetector())
    whisper = load_whisper_features(fetch_asr_weights(), device)
    optimizer = GainOptimizer([ChunkState(audio, reference, preset, np.random.default_rng(0))], preset, device, whisper)
    optimizer.start_round(auxiliary_weight=1)
    speaker = TrainingSpeaker(speech, {encoder: encoder.embed(speech) for encoder in encoders})
    network = load_base_guard({})
    trainer = GuardTrainer(network, [speaker], guard_preset.shaping, guard_preset.enrollment, device)

    def run_steps():
        optimizer.run_step(optimizer.draw_inputs(0, np.full(2, 0.1)), uses_asr_loss=True)
        trainer.step()

    if device.type == "cuda":
        run_steps()  # The first steps allocate memory and select algorithms, which may synchronize.
    with forbid_synchronization(device):
        run_steps()


def time_protection(encoders, speech, device, preset_source, duration_s):
    """Return the real-time factor and the report of protecting `duration_s` of speech, after a warm-up call."""
    options = {"preset": preset_source, "encoders": encoders, "device": device.type}
    streamguard.protect_and_report(speech[: 2 * ENCODER_SAMPLE_RATE], ENCODER_SAMPLE_RATE, **options)
    audio = np.resize(speech, duration_s * ENCODER_SAMPLE_RATE)
    start_time = time.perf_counter()
    _, report = streamguard.protect_and_report(audio, ENCODER_SAMPLE_RATE, **options)
    return (time.perf_counter() - start_time) / duration_s, report


def time_enrollment(encoders, speech, device, step_count):
    """Return the seconds taken, the completed steps and the report. A `step_count` of 0 keeps that of `live`."""
    preset = load_guard_preset("live")
    if step_count:
        preset = override_preset(preset, "enrollment", steps=step_count)
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        job = EnrollmentJob(speech, Path(directory, "profile.sgp"), preset, encoders, {}, device)
        report = job.train_guard()
        return time.perf_counter() - start_time, job.completed_steps, report


def generate_timing_rows(encoders, speech, device, arguments):
    """Yield the rows for one device. The CPU gets smaller jobs."""
    is_cpu = device.type == "cpu"
    baseline_rtf = estimate_voice_guard_rtf(speech, arguments.baseline_steps, device)
    yield device, "Voice Guard schedule, ge2e", f"RTF {baseline_rtf:.1f}", "1×", ""

    duration_s = max(arguments.seconds // CPU_DURATION_DIVISOR, 1) if is_cpu else arguments.seconds
    rtf, report = time_protection(encoders, speech, device, arguments.preset, duration_s)
    yield device, f"protect, {duration_s} s", f"RTF {rtf:.4f}", f"{baseline_rtf / rtf:.0f}×", format_scores(report)

    enrollment_speech = np.resize(speech, arguments.enrollment_seconds * ENCODER_SAMPLE_RATE)
    step_count = arguments.cpu_enrollment_steps if is_cpu else 0
    elapsed_s, completed_steps, report = time_enrollment(encoders, enrollment_speech, device, step_count)
    yield device, f"enroll, {completed_steps} steps", f"{elapsed_s:.0f} s", "", format_scores(report)


def format_scores(report):
    return ", ".join(f"{scores.clean_mean:.2f} to {scores.output_mean:.2f}" for scores in report.scores)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="the device to compare with the CPU; cpu tests this script")
    add_encoders_option(parser, "target encoders")
    parser.add_argument("--preset", default=DEFAULT_PRESET, help="the preset to time")
    parser.add_argument("--seconds", type=int, default=600, help="duration to protect; the CPU protects a tenth")
    parser.add_argument("--enrollment-seconds", type=int, default=60, help="duration of the enrollment speech")
    parser.add_argument(
        "--cpu-enrollment-steps", type=int, default=25, help="steps per encoder on the CPU; 0 for those of `live`"
    )
    add_baseline_steps_option(parser)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    retain_freed_memory()
    device = choose_device(arguments.device)
    speech = read_mono(BENCHMARK_SPEECH_PATH)
    encoders = load_named_encoders(arguments.encoders)
    print(describe_hardware(), torch.cuda.get_device_name() if device.type == "cuda" else "", end="\n\n")

    comparisons = list(compare_devices(encoders, speech, device))
    rows = ([name, f"{cosine:.5f}", min_cosine] for name, cosine, min_cosine in comparisons)
    print_table(["Output", "Cosine", "Minimum"], rows)
    check_steps_are_asynchronous(encoders, speech[: 5 * ENCODER_SAMPLE_RATE], device)

    devices = dict.fromkeys([device, CPU])
    rows = (row for timed_device in devices for row in generate_timing_rows(encoders, speech, timed_device, arguments))
    print_table(["Device", "Job", "Time", "Speedup over Voice Guard", "Cosines to the speaker"], rows)
    # The negated comparison also fails a NaN.
    if failed_names := [name for name, cosine, min_cosine in comparisons if not cosine >= min_cosine]:
        raise SystemExit(f"{device} disagrees with the CPU in: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
