"""Device selection on macOS and Windows, which cannot be run here, through a mock of `sounddevice`."""

import sys
from types import SimpleNamespace

import pytest

from streamguard.errors import DeviceError, UsageError
from streamguard.streaming.devices.portaudio import PortAudioSystem, open_stream
from tests.support.mock_sounddevice import install_mock_sounddevice

# (name, input channel count, output channel count)
MACOS_DEVICES = [("MacBook Microphone", 1, 0), ("BlackHole 16ch", 16, 16), ("BlackHole 2ch", 2, 2), ("Speakers", 0, 2)]
WINDOWS_DEVICES = [("Headset", 1, 0), ("CABLE Output (VB-Audio)", 2, 0), ("CABLE Input (VB-Audio)", 0, 2)]


@pytest.mark.parametrize(
    ("devices", "expected_output", "expected_label"),
    [
        (MACOS_DEVICES, "BlackHole 2ch", "BlackHole 2ch"),
        (WINDOWS_DEVICES, "CABLE Input (VB-Audio)", "CABLE Output (VB-Audio)"),
    ],
)
def test_virtual_cable_is_selected_as_output_and_rejected_as_input(
    monkeypatch, devices, expected_output, expected_label
):
    install_mock_sounddevice(monkeypatch, devices, default_input=1)
    route = PortAudioSystem().select_route(None, None)
    assert (route.input.name, route.output.name) == (devices[0][0], expected_output)
    assert route.virtual_microphone_label == expected_label
    with pytest.raises(UsageError, match="own output"):
        PortAudioSystem().select_route(expected_label, None)


@pytest.mark.parametrize(
    ("platform", "expected_advice"), [("darwin", "BlackHole"), ("win32", "VB-Cable"), ("linux", "PipeWire")]
)
def test_missing_virtual_cable_error_names_what_to_install(monkeypatch, platform, expected_advice):
    install_mock_sounddevice(monkeypatch, MACOS_DEVICES[:1])
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(DeviceError, match=expected_advice):
        PortAudioSystem().select_route(None, None)


def test_open_stream_uses_native_rate_and_never_falls_back_to_another_device(monkeypatch):
    install_mock_sounddevice(monkeypatch, MACOS_DEVICES)
    microphone = PortAudioSystem().select_microphone("macbook")
    stream = open_stream(microphone, print)
    assert (stream.samplerate, stream.blocksize, stream.device) == (44_100, 441, 0)
    install_mock_sounddevice(monkeypatch, WINDOWS_DEVICES)
    with pytest.raises(DeviceError, match="MacBook Microphone is not connected"):
        open_stream(microphone, print)


@pytest.mark.parametrize(("host_api_name", "expects_conversion"), [("Windows WASAPI", True), ("Core Audio", False)])
def test_only_wasapi_is_asked_to_convert_channels(monkeypatch, host_api_name, expects_conversion):
    install_mock_sounddevice(monkeypatch, [("Microphone Array", 4, 0), ("Speakers", 0, 6)], host_api_name=host_api_name)
    streams = [open_stream(device, print) for device in PortAudioSystem().list_devices()]
    expected_settings = SimpleNamespace(auto_convert=True) if expects_conversion else None
    assert [(stream.channels, stream.extra_settings) for stream in streams] == [(2, expected_settings)] * 2


def test_ambiguous_device_query_is_usage_error(monkeypatch):
    install_mock_sounddevice(monkeypatch, MACOS_DEVICES)
    with pytest.raises(UsageError, match="matches several"):
        PortAudioSystem().select_route(None, "blackhole")


def test_missing_portaudio_fails_only_device_commands(run_cli, speech_wav_path, profile_args, tmp_path, monkeypatch):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sounddevice", raising=False)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    for arguments in (["live", *profile_args], ["devices"], ["enroll", "--encoder", "ge2e"]):
        exit_code, _, stderr = run_cli(*arguments)
        assert (exit_code, "install libportaudio2" in stderr) == (1, True)
    assert run_cli("protect", speech_wav_path, *profile_args)[0] == 0
    assert run_cli("bench", "--blocks", 100)[0] == 0
