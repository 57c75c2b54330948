"""A mock of the `sounddevice` package."""

import sys
from types import SimpleNamespace


def install_mock_sounddevice(monkeypatch, devices, default_input=0, input_blocks=(), host_api_name=""):
    """Replace `sounddevice` in `sys.modules` for the duration of the test.

    Args:
        devices: One (name, input channel count, output channel count) tuple for each device.
        default_input: Index of the default input device.
        input_blocks: Blocks that a stream passes to its callback when it is entered.
        host_api_name: Name of the only host API.
    """
    keys = ("name", "max_input_channels", "max_output_channels")
    device_infos = [
        dict(zip(keys, device, strict=True), index=index, default_samplerate=44_100.0)
        for index, device in enumerate(devices)
    ]
    host_api = {
        "name": host_api_name,
        "devices": range(len(devices)),
        "default_input_device": default_input,
        "default_output_device": 0,
    }

    class MockStream(SimpleNamespace):
        def __enter__(self):
            for block in input_blocks:
                self.callback(block, len(block), None, None)

        def __exit__(self, *_):
            pass

    mock_module = SimpleNamespace(
        query_hostapis=lambda: [host_api],
        query_devices=device_infos.__getitem__,
        default=SimpleNamespace(hostapi=0),
        InputStream=MockStream,
        OutputStream=MockStream,
        WasapiSettings=SimpleNamespace,
        PortAudioError=OSError,
    )
    monkeypatch.setitem(sys.modules, "sounddevice", mock_module)
