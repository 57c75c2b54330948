"""The device backend for a PulseAudio or PipeWire server.

The virtual microphone is a null sink, which `live` plays to, and a source that remaps that sink's monitor.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import pulsectl

from streamguard.errors import DeviceError
from streamguard.runtime.atomic_write import write_atomically
from streamguard.streaming.devices.pulse_streams import PID_PROPERTY, SERVER_ERROR_MESSAGE, SERVER_SAMPLE_RATE
from streamguard.streaming.devices.routing import Device, DeviceStatus, Route, SoundSystem

_VIRTUAL_SINK = Device("output", "streamguard_feed", "StreamGuard-feed", on_server=True, is_virtual=True)
_VIRTUAL_SOURCE = Device("input", "streamguard", "StreamGuard", on_server=True, is_virtual=True)
_LOOPBACK_PREFIX = "streamguard_loop_"
# Without the mono format, each link adds 3 dB on PipeWire.
_FORMAT_ARGUMENTS = f"rate={SERVER_SAMPLE_RATE} channels=1 channel_map=mono format=float32le"
_STATUS_INTERVAL_S = 0.4
_SOURCE_TIMEOUT_S, _SOURCE_POLL_INTERVAL_S = 10, 0.02


@contextmanager
def _connect_to_server() -> Iterator[Any]:
    try:
        with pulsectl.Pulse("StreamGuard", connect=False) as server:
            server.connect()  # pulsectl would always wait for the whole of a timeout, and libpulse has its own.
            yield server
    except (pulsectl.PulseError, pulsectl.PulseDisconnected) as error:
        raise DeviceError(SERVER_ERROR_MESSAGE) from error


def _load_null_sink(server: Any, sink: Device) -> int:
    """Create `sink` without changing the default sink. Return the index of its module."""
    default_name = server.server_info().default_sink_name
    # Without norewinds, PulseAudio lets an idle null sink sleep for 2 s.
    arguments = f"sink_name={sink.name} sink_properties=device.description={sink.label} norewinds=1 {_FORMAT_ARGUMENTS}"
    module_index = int(server.module_load("module-null-sink", arguments))
    has_default_changed = server.server_info().default_sink_name != default_name
    if has_default_changed and any(existing.name == default_name for existing in server.sink_list()):
        server.sink_default_set(default_name)  # Otherwise all system audio would go to the virtual microphone.
    return module_index


def _find_modules(server: Any, argument: str) -> list[Any]:
    """Return the modules that were loaded with `argument`, which has the form key=value."""
    return [module for module in server.module_list() if f"{argument} " in (module.argument or "")]


def _load_remap_source(server: Any, source: Device, sink: Device) -> int:
    """Create `source`, which captures what is played to `sink`. Return the index of its module."""
    label_argument = f"source_properties=device.description={source.label}"
    arguments = f"master={sink.name}.monitor source_name={source.name} {label_argument} {_FORMAT_ARGUMENTS}"
    return int(server.module_load("module-remap-source", arguments))


def _load_missing_virtual_devices(server: Any) -> bool:
    """Return whether the virtual source had to be created."""
    if _VIRTUAL_SINK.name not in {sink.name for sink in server.sink_list()}:
        _load_null_sink(server, _VIRTUAL_SINK)
    if _find_modules(server, f"source_name={_VIRTUAL_SOURCE.name}"):
        return False
    _load_remap_source(server, _VIRTUAL_SOURCE, _VIRTUAL_SINK)
    return True


def _wait_for_source(server: Any, name: str) -> None:
    """PipeWire lists a source some time after its module has loaded."""
    deadline = time.monotonic() + _SOURCE_TIMEOUT_S
    while name not in {source.name for source in server.source_list()}:
        if time.monotonic() > deadline:
            raise DeviceError(f"the sound server did not create the source {name}")
        time.sleep(_SOURCE_POLL_INTERVAL_S)


def _get_previous_default_path() -> Path:
    return platformdirs.user_state_path("streamguard") / "previous-default-microphone"


def _require_no_recording_client(server: Any) -> None:
    source_indices = {source.index for source in server.source_list() if source.name == _VIRTUAL_SOURCE.name}
    if clients := _list_recording_clients(server, source_indices):
        raise DeviceError(f"{', '.join(clients)} would move to the raw microphone: stop recording there first")


def _is_virtual_source(source: Any) -> bool:
    return bool(
        source.name == _VIRTUAL_SOURCE.name
        or source.name.startswith(_LOOPBACK_PREFIX)
        or source.name.endswith(".monitor")
    )


def _list_recording_clients(server: Any, source_indices: set[int]) -> tuple[str, ...]:
    """Return the other apps that record these sources. Level meters and the server's filters store no audio."""
    names = {
        stream.proplist["application.name"]
        for stream in server.source_output_list()
        if stream.source in source_indices
        and not stream.corked
        and stream.resample_method != "peaks"
        and stream.proplist.get("resample.peaks") != "true"
        and "application.name" in stream.proplist
        and PID_PROPERTY not in stream.proplist
    }
    return tuple(sorted(names))


def _query_device_status(server: Any, route: Route) -> DeviceStatus:
    sources = server.source_list()
    endpoints = [
        (route.input, sources, [(stream, stream.source) for stream in server.source_output_list()]),
        (route.output, server.sink_list(), [(stream, stream.sink) for stream in server.sink_input_list()]),
    ]
    problem = None
    matches_by_pid: dict[int, list[bool]] = {}  # For each of our streams, whether it is on the expected device.
    for expected_device, devices, streams in endpoints:
        name_by_index = {device.index: device.name for device in devices}
        if expected_device.name not in name_by_index.values():
            problem = f"{expected_device.label} is not connected"
        for stream, device_index in streams:
            if PID_PROPERTY in stream.proplist and device_index in name_by_index:
                pid = int(stream.proplist[PID_PROPERTY])
                matches_by_pid.setdefault(pid, []).append(name_by_index[device_index] == expected_device.name)
    # A process that has only one stream, on the expected device, is undecided and gets no entry.
    is_on_route_by_pid = {
        pid: all(matches) for pid, matches in matches_by_pid.items() if len(matches) > 1 or not all(matches)
    }
    raw_source_indices = {
        source.index for source in sources if not _is_virtual_source(source) or source.name == route.input.name
    }
    output_names = {f"{route.output.name}.monitor", *([_VIRTUAL_SOURCE.name] if route.output == _VIRTUAL_SINK else [])}
    output_source_indices = {source.index for source in sources if source.name in output_names}
    return DeviceStatus(
        problem,
        is_on_route_by_pid,
        _list_recording_clients(server, raw_source_indices),
        _list_recording_clients(server, output_source_indices),
    )


def _stop_event_loop(_event: object) -> None:
    raise pulsectl.PulseLoopStop


class PulseSystem(SoundSystem):
    """Creates the virtual microphone itself, and observes the streams of other apps."""

    can_set_default = True
    _is_default_requested = False

    def list_devices(self) -> list[Device]:
        with _connect_to_server() as server:
            server_info = server.server_info()
            inputs = [
                Device(
                    "input",
                    source.name,
                    source.description,
                    on_server=True,
                    is_default=source.name == server_info.default_source_name,
                    is_virtual=_is_virtual_source(source),
                )
                for source in server.source_list()
            ]
            outputs = [
                Device(
                    "output",
                    sink.name,
                    sink.description,
                    on_server=True,
                    is_default=sink.name == server_info.default_sink_name,
                    is_virtual=sink.name == _VIRTUAL_SINK.name,
                )
                for sink in server.sink_list()
            ]
        return inputs + outputs

    def ensure_virtual_microphone(self) -> tuple[Device, Device]:
        """The devices persist after the stream ends: otherwise apps would silently fall back to the raw microphone."""
        with _connect_to_server() as server:
            _load_missing_virtual_devices(server)
        return _VIRTUAL_SINK, _VIRTUAL_SOURCE

    def require_unused_output(self, route: Route) -> None:
        with _connect_to_server() as server:
            sinks = server.sink_list()
            sink_indices = {sink.index for sink in sinks if sink.name == route.output.name == _VIRTUAL_SINK.name}
            streams = server.sink_input_list()
            if any(stream.sink in sink_indices and PID_PROPERTY in stream.proplist for stream in streams):
                raise DeviceError("another `streamguard live` is already feeding the virtual microphone")

    def make_virtual_microphone_default(self) -> None:
        self._is_default_requested = True
        with _connect_to_server() as server:
            default_name = server.server_info().default_source_name
            # After a crash the virtual microphone is still the default, and the saved name still applies.
            if default_name and default_name != _VIRTUAL_SOURCE.name:
                with write_atomically(_get_previous_default_path()) as temporary_path:
                    temporary_path.write_text(default_name, encoding="utf-8")
            _wait_for_source(server, _VIRTUAL_SOURCE.name)
            server.source_default_set(_VIRTUAL_SOURCE.name)

    def restore_default_microphone(self) -> bool:
        previous_name = self.get_previous_default_name()
        if previous_name is None:
            return False
        with _connect_to_server() as server:
            # A default that the user has chosen since then stays.
            should_restore = bool(server.server_info().default_source_name == _VIRTUAL_SOURCE.name)
            if should_restore:
                _require_no_recording_client(server)
                if previous_name not in {source.name for source in server.source_list()}:
                    raise DeviceError(f"the previous default microphone, {previous_name}, is not connected")
                server.source_default_set(previous_name)
        _get_previous_default_path().unlink(missing_ok=True)
        return should_restore

    def get_previous_default_name(self) -> str | None:
        with suppress(FileNotFoundError):
            return _get_previous_default_path().read_text(encoding="utf-8")
        return None

    def remove_virtual_microphone(self) -> bool:
        with _connect_to_server() as server:
            _require_no_recording_client(server)
            with suppress(DeviceError):  # If the previous default is not connected, the server selects another.
                self.restore_default_microphone()
            modules = [
                *_find_modules(server, f"source_name={_VIRTUAL_SOURCE.name}"),
                *_find_modules(server, f"sink_name={_VIRTUAL_SINK.name}"),
            ]
            for module in modules:
                server.module_unload(module.index)
        return bool(modules)

    @contextmanager
    def open_loopback(self) -> Iterator[Route]:
        """The devices are built like the virtual microphone, so they have its delay."""
        name = f"{_LOOPBACK_PREFIX}{secrets.token_hex(4)}"
        sink = Device("output", f"{name}_feed", "StreamGuard-loopback-feed", on_server=True)
        source = Device("input", name, "StreamGuard-loopback", on_server=True)
        with _connect_to_server() as server, ExitStack() as cleanup:
            cleanup.callback(server.module_unload, _load_null_sink(server, sink))
            cleanup.callback(server.module_unload, _load_remap_source(server, source, sink))
            _wait_for_source(server, source.name)
            yield Route(source, sink)

    def watch_devices(self, route: Route) -> Iterator[DeviceStatus]:
        """Also recreates the virtual microphone if it disappears, as it does when the server restarts."""
        while True:
            try:
                with _connect_to_server() as server:
                    server.event_mask_set("sink", "source", "sink_input", "source_output")
                    server.event_callback_set(_stop_event_loop)
                    while True:
                        yield _query_device_status(server, route)
                        was_created = route.output == _VIRTUAL_SINK and _load_missing_virtual_devices(server)
                        if was_created and self._is_default_requested:
                            _wait_for_source(server, _VIRTUAL_SOURCE.name)
                            server.source_default_set(_VIRTUAL_SOURCE.name)
                        server.event_listen(timeout=_STATUS_INTERVAL_S)
            except DeviceError as error:
                yield DeviceStatus(str(error), {}, (), ())
                time.sleep(_STATUS_INTERVAL_S)
