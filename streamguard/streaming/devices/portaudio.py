"""PortAudio streams and the device backend, for systems without PulseAudio or PipeWire."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from streamguard.engine.processor import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from streamguard.errors import DeviceError
from streamguard.streaming.devices.routing import Device, DeviceStatus, Direction, Route, SoundSystem

BLOCK_DURATION_S = 0.01
_DEVICE_BUFFER_S = 0.06
_STATUS_INTERVAL_S = 0.5
_VIRTUAL_CABLE_PREFIXES = {"BlackHole": "BlackHole", "CABLE Input": "CABLE Output"}  # output name -> input name
_INSTALL_ADVICE_BY_PLATFORM = {
    "darwin": "install BlackHole (brew install blackhole-2ch)",
    "win32": "install VB-Cable (https://vb-audio.com/Cable/)",
}
_DEFAULT_INSTALL_ADVICE = "start PipeWire or PulseAudio, or pass an ALSA loopback device as --output"


def _import_sounddevice() -> Any:
    try:
        import sounddevice
    except OSError as error:
        raise DeviceError(
            "sound devices require PortAudio: install libportaudio2 (Debian, Ubuntu) or portaudio"
        ) from error
    return sounddevice


def _is_wasapi(host_api: dict[str, Any]) -> bool:
    return "WASAPI" in host_api["name"]


def _get_host_api() -> dict[str, Any]:
    """Prefer WASAPI: Windows lists each device once per API, and only WASAPI has full names and low latency."""
    sounddevice = _import_sounddevice()
    host_apis = sounddevice.query_hostapis()
    default_api = host_apis[sounddevice.default.hostapi]
    return dict(next((api for api in host_apis if _is_wasapi(api)), default_api))


def _query_device_infos(direction: Direction) -> list[dict[str, Any]]:
    infos = (_import_sounddevice().query_devices(index) for index in _get_host_api()["devices"])
    return [info for info in infos if info[f"max_{direction}_channels"]]


def open_stream(device: Device, callback: Callable[..., None]) -> Any:
    """Return a `sounddevice` stream at the native sample rate of `device`, not yet started.

    `callback` receives float32 blocks, (samples, channels), of `BLOCK_DURATION_S`.

    Raises:
        DeviceError: PortAudio is not installed, or the device is not connected or cannot be opened.
    """
    sounddevice = _import_sounddevice()
    info = next((info for info in _query_device_infos(device.direction) if info["name"] == device.name), None)
    if info is None:
        raise DeviceError(f"{device.label} is not connected")
    sample_rate = min(max(round(info["default_samplerate"]), MIN_SAMPLE_RATE), MAX_SAMPLE_RATE)
    channel_count = min(info[f"max_{device.direction}_channels"], 2)
    # Without auto_convert, WASAPI accepts only its mixer's format, such as all four channels of a microphone array.
    extra_settings = sounddevice.WasapiSettings(auto_convert=True) if _is_wasapi(_get_host_api()) else None
    stream_class = sounddevice.InputStream if device.direction == "input" else sounddevice.OutputStream
    try:
        return stream_class(
            device=info["index"],
            samplerate=sample_rate,
            blocksize=round(BLOCK_DURATION_S * sample_rate),
            channels=channel_count,
            dtype="float32",
            latency=_DEVICE_BUFFER_S,
            extra_settings=extra_settings,
            callback=callback,
        )
    except sounddevice.PortAudioError as error:
        raise DeviceError(f"cannot open {device.label}: {error}") from error


@contextmanager
def run_stream(stream: Any) -> Iterator[None]:
    """Start `stream`, and close it on exit. PortAudio's errors are raised as `DeviceError`."""
    try:
        with stream:
            yield
    except _import_sounddevice().PortAudioError as error:
        raise DeviceError(str(error)) from error


class PortAudioSystem(SoundSystem):
    """Uses an installed virtual cable as the virtual microphone. It cannot observe other apps' streams."""

    def list_devices(self) -> list[Device]:
        directions: tuple[Direction, ...] = ("input", "output")
        cable_prefixes = (*_VIRTUAL_CABLE_PREFIXES, *_VIRTUAL_CABLE_PREFIXES.values())
        return [
            Device(
                direction,
                name=info["name"],
                label=info["name"],
                on_server=False,
                is_default=info["index"] == _get_host_api()[f"default_{direction}_device"],
                is_virtual=info["name"].startswith(cable_prefixes),
            )
            for direction in directions
            for info in _query_device_infos(direction)
        ]

    def ensure_virtual_microphone(self) -> tuple[Device, Device]:
        devices = sorted(self.list_devices(), key=lambda device: len(device.name))  # "2ch" before "16ch"

        def find_by_prefix(direction: Direction, prefix: str) -> list[Device]:
            return [device for device in devices if device.direction == direction and device.name.startswith(prefix)]

        for output_prefix, input_prefix in _VIRTUAL_CABLE_PREFIXES.items():
            outputs, inputs = find_by_prefix("output", output_prefix), find_by_prefix("input", input_prefix)
            if outputs and inputs:
                return outputs[0], inputs[0]
        advice = _INSTALL_ADVICE_BY_PLATFORM.get(sys.platform, _DEFAULT_INSTALL_ADVICE)
        raise DeviceError(f"no virtual microphone was found: {advice}")

    @contextmanager
    def open_loopback(self) -> Iterator[Route]:
        output, virtual_input = self.ensure_virtual_microphone()
        yield Route(virtual_input, output)

    def watch_devices(self, route: Route) -> Iterator[DeviceStatus]:
        while True:
            yield DeviceStatus()
            time.sleep(_STATUS_INTERVAL_S)
