"""Plays audio to the user."""

import threading
import time
from contextlib import closing

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import resample
from streamguard.errors import DeviceError
from streamguard.streaming.devices.portaudio import open_stream, run_stream
from streamguard.streaming.devices.pulse_streams import SERVER_SAMPLE_RATE, PulseConnection
from streamguard.streaming.devices.routing import Device, SoundSystem

_WRITE_SIZE = SERVER_SAMPLE_RATE // 4
_TAIL_S = 0.25  # Silence after the audio, since closing a stream discards what the device has buffered.
_TIMEOUT_S = 5  # in addition to the audio's duration


def play_audio(sound_system: SoundSystem, waveform: Floats, sample_rate: int) -> None:
    """Play `waveform`, (samples,), on the default output, and return when it has ended.

    Raises:
        DeviceError: The default output is missing, has stopped, or feeds the virtual microphone.
    """
    outputs = [device for device in sound_system.list_devices() if device.direction == "output" and device.is_default]
    if not outputs or outputs[0].is_virtual:
        raise DeviceError("set the default output to speakers or headphones")
    waveform = np.pad(waveform.clip(-1, 1), (0, round(_TAIL_S * sample_rate)))
    play = _play_on_server if outputs[0].on_server else _play_on_portaudio
    if not play(outputs[0], waveform, sample_rate, len(waveform) / sample_rate + _TIMEOUT_S):
        raise DeviceError(f"{outputs[0].label} has stopped playing")


def _play_on_server(device: Device, waveform: Floats, sample_rate: int, timeout_s: float) -> bool:
    remaining = resample(waveform, sample_rate, SERVER_SAMPLE_RATE)
    deadline = time.monotonic() + timeout_s
    with closing(PulseConnection()) as connection:
        stream = connection.open_playback(device.name, _WRITE_SIZE // 4)
        while len(remaining) or stream.get_queued_count() > _WRITE_SIZE // 2:
            if time.monotonic() > deadline:
                return False
            if stream.get_queued_count() < 2 * _WRITE_SIZE:
                stream.write_samples(remaining[:_WRITE_SIZE])
                remaining = remaining[_WRITE_SIZE:]
            connection.process_events(_TAIL_S)
    return True


def _play_on_portaudio(device: Device, waveform: Floats, sample_rate: int, timeout_s: float) -> bool:
    end_event, remaining = threading.Event(), waveform

    def fill_block(output: Floats, *_: object) -> None:
        nonlocal remaining
        block, remaining = remaining[: len(output)], remaining[len(output) :]
        output[:] = np.pad(block, (0, len(output) - len(block)))[:, None]
        if not len(remaining):
            end_event.set()

    stream = open_stream(device, fill_block)
    remaining = resample(waveform, sample_rate, round(stream.samplerate))
    with run_stream(stream):
        return end_event.wait(timeout_s)
