"""The live path on a real sound server: a soak test next to a pass-through control, or its delay by chirps.

With --simulate, a soak test of the PortAudio path on simulated clocks.
"""

import argparse
import multiprocessing
import os
import shlex
import subprocess
import time
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import scipy.signal

from bench.common import concatenate_utterances, describe_hardware, print_table, read_speakers
from streamguard.audio.arrays import resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.engine.guard import Guard
from streamguard.streaming.live.chirps import CHIRP_PERIOD_S, measure_chirp_delays
from tests.support.polling import wait_until
from tests.support.simulated_devices import SimulatedDevices
from tests.support.sound_server import LIVE_COMMAND, SAMPLE_RATE, SERVER_PROGRAMS, LiveProcess, SoundServer

SOAK_MINUTES, SIMULATION_MINUTES = 10, 480
NOISE_FLOOR_RMS = 1e-4
MIN_DROPOUT_LENGTH = 96  # Consecutive zero samples. The input has a noise floor, so it never contains these.
MAX_CLOCK_DRIFT = 2e-4
DELAY_MINUTES = 0.5
STALL_COUNT, STALL_INTERVAL_S = 5, 2
# Without this capability and with the usual RLIMIT_RTPRIO of 0, root cannot get real-time scheduling either.
NO_REALTIME_PREFIX = ("setpriv", "--bounding-set=-sys_nice", "--inh-caps=-sys_nice")


class AnalysisLengths(NamedTuple):
    """Sample counts for the analysis of a soak test."""

    warm_up: int
    window: int  # of the cross-correlation
    max_lead: int
    max_lag: int
    tail: int  # from the start of the last window to the end of the recording

    @classmethod
    def from_duration(cls, duration_s):
        """Runs shorter than a minute get proportionally shorter lengths."""
        samples_per_unit = round(SAMPLE_RATE * min(duration_s / 60, 1))
        return cls(*(seconds * samples_per_unit for seconds in (20, 8, 1, 6, 18)))


class SoakRecording(NamedTuple):
    paths: dict[str, tuple[np.ndarray, np.ndarray]]  # input and output, by table label
    statuses: list[dict]  # of `live --json`, one per second
    memory_mb: list[float]  # RSS of all processes of `live`, once per second
    cpu_percent: float  # mean over all cores


def read_input_speech(speaker_name, duration_s):
    """Return the speaker's trials, looped to `duration_s`, mono at `SAMPLE_RATE` with a noise floor."""
    trials = [utterance for utterance in read_speakers("eval")[speaker_name] if utterance.role == "trial"]
    speech = resample(concatenate_utterances(trials), ENCODER_SAMPLE_RATE, SAMPLE_RATE)
    sample_count = duration_s * SAMPLE_RATE
    noise = np.random.default_rng(0).normal(0, NOISE_FLOOR_RMS, sample_count).astype(np.float32)
    return np.resize(speech, sample_count) + noise


def run_pass_through(server_environment):
    """Copy the mock microphone to the sink `control` through one duplex stream, until the process is killed."""
    os.setsid()
    os.environ.update(server_environment, PULSE_SOURCE="fake_mic", PULSE_SINK="control")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # ALSA prints a line for each underrun.
    import sounddevice  # PortAudio connects to the sound server on import.

    def copy_block(input_block, output_block, *_):
        output_block[:] = input_block

    with sounddevice.Stream(SAMPLE_RATE, 480, "pulse", 1, "float32", 0.06, callback=copy_block):
        time.sleep(86_400)


@contextmanager
def start_live(arguments, live_arguments):
    """Yield a sound server and `streamguard live` on it, with `arguments.busy` busy loops beside them."""
    with ExitStack() as stack:
        for _ in range(arguments.busy):
            busy_loop = stack.enter_context(subprocess.Popen(["nice", "sh", "-c", "while :; do :; done"]))
            stack.callback(busy_loop.kill)
        server = stack.enter_context(SoundServer(arguments.server, start_new_session=True))
        command = [*(NO_REALTIME_PREFIX if arguments.no_realtime else ()), *arguments.command]
        live = stack.enter_context(LiveProcess(server, "--input", "fake_mic", *live_arguments, command=command))
        yield server, live


def generate_delay_rows(server, live, duration_s, stalls_s):
    """Yield the delay by chirps, at first and after `STALL_COUNT` stalls of each duration in `stalls_s`."""

    def measure_row(label):
        delays = measure_chirp_delays("room", "fake_mic", "streamguard", round(duration_s / CHIRP_PERIOD_S))
        totals_ms = [delay.total_ms for delay in delays]
        status = live.statuses[-1]
        values_ms = [totals_ms[0], np.median(totals_ms), max(totals_ms), totals_ms[-1]]
        values_ms += [status["latency_ms"], delays[0].app_buffer_ms]
        return [label, len(delays), *(f"{value_ms:.1f} ms" for value_ms in values_ms), status["dropouts"]]

    os.environ.update(server.server_env)
    live.wait_until_sending()
    yield measure_row("no stall")
    for stall_s in stalls_s:
        audio_process = live.find_worker("audio")
        for _ in range(STALL_COUNT):
            audio_process.suspend()
            time.sleep(stall_s)
            audio_process.resume()
            time.sleep(STALL_INTERVAL_S)
        yield measure_row(f"after {STALL_COUNT} stalls of {stall_s} s")


def record_soak_test(server, live, speech):
    """Play `speech` into `streamguard live` and the control at the same time, and return a `SoakRecording`.

    The control has its own server, where the small blocks of `live` cannot cause it gaps.
    """
    with SoundServer(server.kind, start_new_session=True) as control_server:
        control_server.add_sink("control")
        spawn_context = multiprocessing.get_context("spawn")
        control = spawn_context.Process(target=run_pass_through, args=(control_server.server_env,), daemon=True)
        control.start()
        try:
            live.wait_until_sending()
            wait_until(lambda: control_server.run_pactl("list", "short", "sink-inputs"))
            sources = {"`live`": (server, "streamguard"), "pass-through": (control_server, "control.monitor")}
            readers = {
                label: [path_server.start_recording(name) for name in ("room.monitor", source_name)]
                for label, (path_server, source_name) in sources.items()
            }
            control_server.play_audio(speech)
            player = server.play_audio(speech)
            memory_mb = []
            psutil.cpu_percent()
            while player.poll() is None:
                processes = [psutil.Process(live.process.pid), *live.list_descendants()]
                memory_mb.append(sum(process.memory_info().rss for process in processes) / 1e6)
                time.sleep(1)
            paths = {label: (read_input(), read_output()) for label, (read_input, read_output) in readers.items()}
        finally:
            control.kill()
            control.join()
    return SoakRecording(paths, live.statuses[-len(memory_mb) :], memory_mb, psutil.cpu_percent())


def measure_delay_ms(input_audio, output_audio, start, lengths):
    """Return the delay of the window at sample `start`. It includes the constant offset between the two recorders."""
    window = input_audio[start : start + lengths.window]
    search_region = output_audio[start - lengths.max_lead : start + lengths.window + lengths.max_lag]
    lag = scipy.signal.correlate(search_region, window, "valid").argmax() - lengths.max_lead
    return lag / SAMPLE_RATE * 1000


def measure_dropouts(audio):
    """Return the number of dropouts and their total duration in seconds."""
    zero_run_edges = np.flatnonzero(np.diff(audio == 0, prepend=False, append=False)).reshape(-1, 2)
    run_lengths = np.diff(zero_run_edges).ravel()
    dropout_lengths = run_lengths[run_lengths >= MIN_DROPOUT_LENGTH]
    return len(dropout_lengths), dropout_lengths.sum() / SAMPLE_RATE


def generate_soak_rows(server_kind, recording, lengths):
    for name, (input_audio, output_audio) in recording.paths.items():
        sample_count = min(len(input_audio), len(output_audio))
        first_start, last_start = lengths.warm_up, sample_count - lengths.tail
        dropout_count, dropout_s = measure_dropouts(output_audio[first_start : sample_count - lengths.window])
        first_delay_ms = measure_delay_ms(input_audio, output_audio, first_start, lengths)
        last_delay_ms = measure_delay_ms(input_audio, output_audio, last_start, lengths)
        delay_change = f"{last_delay_ms - first_delay_ms:+.0f} ms"
        yield [f"{server_kind}, {name}", delay_change, f"{dropout_count} ({dropout_s:.2f} s)"]


def format_soak_summary(recording, lengths):
    statuses = recording.statuses[lengths.warm_up // SAMPLE_RATE :] or recording.statuses
    # Consecutive statuses repeat a reading, so the scores serve as its key.
    is_accepted = {str(status["resemblances"]): "recognises you" in status["state"] for status in statuses}
    latencies_ms = [status["latency_ms"] for status in statuses]
    early_second = min(60, len(recording.memory_mb) // 2)
    return (
        f"CPU utilization {recording.cpu_percent:.0f}%, "
        f"memory {recording.memory_mb[early_second]:.0f} MB after {early_second} s "
        f"and {recording.memory_mb[-1]:.0f} MB at the end. "
        f"Reported: latency {min(latencies_ms):.0f} to {max(latencies_ms):.0f} ms "
        f"(median {np.median(latencies_ms):.0f}), "
        f"{statuses[-1]['dropouts']} dropouts ({statuses[0]['dropouts']} in the warm-up), "
        f"maximum load {max(status['load'] for status in statuses):.0%}, "
        f"mean strength {np.mean([status['strength'] for status in statuses]):.2f}, "
        f"{sum(is_accepted.values())} of {len(is_accepted)} readings accepted"
    )


def generate_simulation_rows(profile_path, speech, duration_s):
    """Yield one row per simulated hour. The input clock drifts by ±200 ppm, with a period of two hours."""
    devices = SimulatedDevices(Guard(profile_path), burst_size=2, jitter_s=0.005)
    devices.control.gate_open = True
    for hour, minute_starts_s in groupby(range(0, duration_s, 60), key=lambda start_s: start_s // 3600 + 1):
        delays_ms = []
        for minute, start_s in enumerate(minute_starts_s):
            devices.drift = MAX_CLOCK_DRIFT * np.cos(np.pi * (hour + minute / 60))
            devices.stream_audio(speech, min(60, duration_s - start_s))
            delays_ms.append(devices.control.latency_s * 1000)
        if devices.callbacks.error is not None:
            raise SystemExit(f"an audio callback failed in hour {hour}: {devices.callbacks.error!r}")
        memory = f"{psutil.Process().memory_info().rss / 1e6:.0f} MB"
        yield [hour, f"{min(delays_ms):.1f} to {max(delays_ms):.1f} ms", devices.control.dropout_count, memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed to `streamguard live`.")
    parser.add_argument("--speaker", default="61", help="a speaker of the test set")
    defaults = f"{SOAK_MINUTES}; {DELAY_MINUTES} for each row of --delay; {SIMULATION_MINUTES} with --simulate"
    parser.add_argument("--minutes", type=float, help=f"duration (default: {defaults})")
    parser.add_argument("--server", choices=SERVER_PROGRAMS, default="pulseaudio")
    parser.add_argument("--simulate", type=Path, metavar="PROFILE", help="run this profile's guard on simulated clocks")
    parser.add_argument(
        "--delay", type=float, nargs="*", metavar="STALL_S", help="time chirps, also after stalls of these durations"
    )
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="run N busy loops at niceness 10")
    parser.add_argument("--no-realtime", action="store_true", help="as root, deny `live` real-time scheduling")
    parser.add_argument("--command", type=shlex.split, default=LIVE_COMMAND, help="that starts another `live`")
    arguments, live_arguments = parser.parse_known_args()
    is_delay_test = arguments.delay is not None
    default_minutes = SIMULATION_MINUTES if arguments.simulate else DELAY_MINUTES if is_delay_test else SOAK_MINUTES
    duration_s = round(60 * (arguments.minutes or default_minutes))
    print(describe_hardware(), end="\n\n")
    if arguments.simulate:
        rows = generate_simulation_rows(arguments.simulate, read_input_speech(arguments.speaker, 60), duration_s)
        print_table(["Hour", "Delay", "Cumulative dropouts", "Memory"], rows)
    elif is_delay_test:
        with start_live(arguments, live_arguments) as (server, live):
            headings = [arguments.server, "Chirps", "First", "Median", "Maximum", "Last"]
            headings += ["Reported at the end", "App's block", "Dropouts"]
            print_table(headings, generate_delay_rows(server, live, duration_s, arguments.delay))
    else:
        speech = read_input_speech(arguments.speaker, duration_s)
        with start_live(arguments, live_arguments) as (server, live):
            recording = record_soak_test(server, live, speech)
        lengths = AnalysisLengths.from_duration(duration_s)
        print(f"{arguments.server}: {format_soak_summary(recording, lengths)}", end="\n\n")
        rows = generate_soak_rows(arguments.server, recording, lengths)
        print_table(["Path", "Change of delay", "Dropouts in the recording"], rows)


if __name__ == "__main__":
    main()
