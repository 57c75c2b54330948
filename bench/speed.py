"""Time the masking threshold, `protect` and the guard against their baselines, in one run. Use an idle machine."""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

import streamguard
from bench.common import (
    COMPLETED_EXIT_CODES,
    STREAMGUARD_COMMAND,
    build_encoder_arguments,
    concatenate_utterances,
    describe_hardware,
    print_table,
    read_speakers,
)
from streamguard.audio.masking_threshold import compute_power_spectrogram
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.config import load_catalog
from streamguard.encoders.ge2e import GE2E
from streamguard.engine.masking import MaskingModel
from streamguard.runtime import model_store
from streamguard.streaming.latency import benchmark_guard, list_live_presets
from tests.support.reference_models import fetch_unpacked_wheel

VOICE_GUARD_STEP_COUNT, VOICE_GUARD_CLIP_S = 9000, 4
FRAME_LENGTH, HOP_LENGTH, MASKING_CLIP_S = 512, 128, 10
DEFAULT_JOBS = ["balanced:ge2e", "balanced:ge2e+campplus-test", "max:ge2e"]


def measure_median_time(function, repeat_count=1):
    """Return the median wall-clock time of `function()` in seconds."""
    times_s = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - start_time)
    return float(np.median(times_s))


def run_command(*arguments, command=STREAMGUARD_COMMAND):
    result = subprocess.run([*command, *arguments], capture_output=True, text=True)
    message = f"{arguments[0]} exited with code {result.returncode}: {result.stdout}{result.stderr}"
    if result.returncode not in COMPLETED_EXIT_CODES:
        raise SystemExit(message)
    if result.returncode:
        print(message, file=sys.stderr)


def compute_masking_rows(speech):
    """Return the time per STFT frame of three implementations of the masking threshold."""
    sys.path.append(str(fetch_unpacked_wheel("adversarial")))
    art = importlib.import_module("art.attacks.evasion.imperceptible_asr.imperceptible_asr")
    art_masker = art.PsychoacousticMasker(FRAME_LENGTH, HOP_LENGTH, ENCODER_SAMPLE_RATE)
    power = compute_power_spectrogram(speech[:, None], FRAME_LENGTH, HOP_LENGTH)
    masking_model = MaskingModel(
        np.fft.rfftfreq(FRAME_LENGTH, 1 / ENCODER_SAMPLE_RATE),
        hop_s=HOP_LENGTH / ENCODER_SAMPLE_RATE,
        full_scale_power=1,
        max_shape=power.shape[:2],
        peak_power=power.max(),
    )
    implementations = {
        "ART 1.20.1 `PsychoacousticMasker`": lambda: art_masker.calculate_threshold_and_psd_maximum(speech),
        "the kernel": lambda: masking_model.compute_threshold(power),
        "`masking_threshold`, with its STFT": lambda: streamguard.masking_threshold(speech, ENCODER_SAMPLE_RATE),
    }
    frame_times_s = {name: measure_median_time(function, 7) / len(power) for name, function in implementations.items()}
    slowest_s = max(frame_times_s.values())
    return [[name, f"{time_s * 1e6:.1f}", f"{slowest_s / time_s:.0f}×"] for name, time_s in frame_times_s.items()]


def add_baseline_steps_option(parser):
    help_text = f"number of timed Voice Guard steps, from which its {VOICE_GUARD_STEP_COUNT} steps are extrapolated"
    parser.add_argument("--baseline-steps", type=int, default=100, help=help_text)


def estimate_voice_guard_rtf(speech, timed_step_count, device="cpu"):
    """Return the real-time factor of the Voice Guard schedule, extrapolated from stage 1 on GE2E and a 4 s clip."""
    weights_path = model_store.fetch_weights("ge2e", load_catalog()["ge2e"].source)
    model = GE2E.from_checkpoint(weights_path).requires_grad_(False).to(device)
    clip = torch.from_numpy(np.resize(speech, VOICE_GUARD_CLIP_S * ENCODER_SAMPLE_RATE))[None].to(device)
    source_embedding, target_embedding = model(clip), model(clip.flip(1))
    unbounded_noise = torch.zeros_like(clip, requires_grad=True)
    optimizer = torch.optim.Adam([unbounded_noise], 1e-3)
    mse_loss = torch.nn.functional.mse_loss

    def run_step():
        embedding = model(clip + 0.01 * unbounded_noise.tanh())
        loss = mse_loss(embedding, target_embedding) - 0.1 * mse_loss(embedding, source_embedding)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        unbounded_noise.sum().item()  # Synchronizes with a GPU.

    return measure_median_time(run_step, timed_step_count) * VOICE_GUARD_STEP_COUNT / VOICE_GUARD_CLIP_S


def generate_protect_rows(speech, jobs, baseline_step_count):
    """Yield the baseline's row, and one row for each job `PRESET:ENCODER+ENCODER`."""
    baseline_rtf = estimate_voice_guard_rtf(speech, baseline_step_count)
    baseline_time = f"{baseline_rtf * VOICE_GUARD_CLIP_S:.0f} s"
    yield ["Voice Guard schedule, `ge2e`", f"{VOICE_GUARD_CLIP_S} s", baseline_time, f"{baseline_rtf:.0f}", "1×"]
    duration_s = len(speech) / ENCODER_SAMPLE_RATE
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "input.wav")
        soundfile.write(input_path, speech, ENCODER_SAMPLE_RATE)
        for job in jobs:
            preset_source, _, joined_names = job.rpartition(":")
            encoder_names = joined_names.split("+")
            options = ["--overwrite", "--preset", preset_source, *build_encoder_arguments(encoder_names)]
            elapsed_s = measure_median_time(partial(run_command, "protect", input_path, *options))
            label = f"`{Path(preset_source).stem}`, " + " + ".join(f"`{name}`" for name in encoder_names)
            rtf = elapsed_s / duration_s
            yield [label, f"{duration_s:.0f} s", f"{elapsed_s:.1f} s", f"{rtf:.3f}", f"{baseline_rtf / rtf:.0f}×"]


def measure_voiceblock_rtf(repeat_count):
    """Return the single-thread real-time factor of a network of VoiceBlock's size.

    It has 6.4 M weights in three LSTM layers and a hop of 8 ms, and runs on chunks of 40 ms.
    """
    input_layer, lstm = torch.nn.Linear(257, 512), torch.nn.LSTM(512, 512, 3)
    chunk, state = torch.rand(5, 1, 257), (torch.zeros(3, 1, 512),) * 2
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        chunk_time_s = measure_median_time(lambda: lstm(input_layer(chunk), state), repeat_count)
    torch.set_num_threads(thread_count)
    return chunk_time_s / 0.04


def generate_guard_rows(block_count):
    baseline_rtf = measure_voiceblock_rtf(max(block_count // 50, 1))
    yield ["a network of VoiceBlock's size, without STFT", "", "", "", f"{baseline_rtf:.3f}", "1×"]
    for preset_name in list_live_presets():
        result = benchmark_guard(preset_name, 48_000, 480, block_count)
        label = f"`{preset_name}`, {result.latency_ms:.1f} ms latency"
        block_times = [f"{time_ms:.2f} ms" for time_ms in (result.median_ms, result.p999_ms, result.max_ms)]
        yield [label, *block_times, f"{result.rtf:.3f}", f"{baseline_rtf / result.rtf:.1f}×"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speaker", default="4406", help="a speaker of the training split")
    parser.add_argument("--seconds", type=int, default=120, help="duration of the speech to protect")
    parser.add_argument(
        "--jobs", nargs="+", default=DEFAULT_JOBS, metavar="PRESET:ENCODER+ENCODER", help="runs to time"
    )
    parser.add_argument("--blocks", type=int, default=10_000, help="number of timed blocks per guard preset")
    add_baseline_steps_option(parser)
    arguments = parser.parse_args()
    sample_count = arguments.seconds * ENCODER_SAMPLE_RATE
    speech = concatenate_utterances(read_speakers("train")[arguments.speaker])[:sample_count]
    if len(speech) < sample_count:
        available_s = len(speech) / ENCODER_SAMPLE_RATE
        parser.error(f"--seconds is {arguments.seconds}, but speaker {arguments.speaker} has {available_s:.1f} s")
    print(describe_hardware(), end="\n\n")
    rows = compute_masking_rows(speech[: MASKING_CLIP_S * ENCODER_SAMPLE_RATE])
    print_table(["Masking threshold", "µs per frame", "Speedup over ART"], rows)
    rows = generate_protect_rows(speech, arguments.jobs, arguments.baseline_steps)
    print_table(["Job", "Audio", "Time", "RTF", "Speedup over Voice Guard"], rows)
    rows = generate_guard_rows(arguments.blocks)
    print_table(["48 kHz, 480-sample blocks", "Median", "99.9th percentile", "Maximum", "RTF", "Speedup"], rows)


if __name__ == "__main__":
    main()
