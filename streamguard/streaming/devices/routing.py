"""The interface of a sound system backend, and the selection of a stream's input and output devices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

from streamguard.errors import DeviceError, UsageError

Direction = Literal["input", "output"]


@dataclass(frozen=True)
class Device:
    direction: Direction
    name: str  # The identifier, which is stable when the device is reconnected.
    label: str  # The display name in apps.
    on_server: bool  # Whether it belongs to a PulseAudio or PipeWire server.
    is_default: bool = field(default=False, compare=False)
    is_virtual: bool = False  # Whether it is an end of a virtual cable, or the monitor source of an output.

    def to_dict(self) -> dict[str, object]:
        """Return the record of `devices --json`. Its keys are released."""
        return {
            "role": self.direction,
            "name": self.name,
            "label": self.label,
            "on_server": self.on_server,
            "default": self.is_default,
            "looped": self.is_virtual,
        }


@dataclass(frozen=True)
class Route:
    """The devices that a stream captures from and plays to."""

    input: Device
    output: Device
    virtual_microphone_label: str | None = None  # The input from which apps record `output`, if it is known.


@dataclass(frozen=True)
class DeviceStatus:
    """A snapshot of the sound system. The last three fields are None if the backend cannot observe other streams."""

    problem: str | None = None
    is_on_route_by_pid: dict[int, bool] | None = None  # Whether each audio process is connected to the route's devices.
    raw_input_clients: tuple[str, ...] | None = None  # Other apps that are recording an unprotected microphone.
    output_clients: tuple[str, ...] | None = None  # Apps that are recording the route's output.


class SoundSystem(ABC):
    """A backend. Its methods raise `DeviceError` if the system is unavailable."""

    can_set_default = False  # Whether `make_virtual_microphone_default` is implemented.

    @abstractmethod
    def list_devices(self) -> list[Device]:
        """Return the input devices, then the output devices."""

    @abstractmethod
    def ensure_virtual_microphone(self) -> tuple[Device, Device]:
        """Return the output to play to and the input that apps record it from. Create them if the backend can."""

    @abstractmethod
    def open_loopback(self) -> AbstractContextManager[Route]:
        """Provide a route whose input receives its own output."""

    @abstractmethod
    def watch_devices(self, route: Route) -> Iterator[DeviceStatus]:
        """Yield the status of `route` indefinitely, at least twice a second while the system responds."""

    def require_unused_output(self, route: Route) -> None:
        """Raise `DeviceError` if another instance is known to feed the virtual microphone of `route`."""
        return

    def remove_virtual_microphone(self) -> bool:
        """Remove the virtual microphone that streamguard created. Return whether it existed."""
        return False

    def make_virtual_microphone_default(self) -> None:
        """Make the virtual microphone the default input, and save the name of the previous default."""
        raise NotImplementedError

    def restore_default_microphone(self) -> bool:
        """Undo `make_virtual_microphone_default`, also that of another process. Return whether the default changed.

        Raises:
            DeviceError: An app records the virtual microphone, and might follow the default to the raw one.
        """
        return False

    def get_previous_default_name(self) -> str | None:
        """Return the name of the input that the virtual microphone has replaced as the default, if any."""
        return None

    def select_microphone(self, query: str | None) -> Device:
        """Return the input that matches `query`, or else the default or only physical microphone.

        Virtual inputs are never selected implicitly, because the virtual microphone may be the system's default.

        Raises:
            UsageError: `query` does not identify one input, or is None when the choice is ambiguous.
            DeviceError: There is no physical microphone.
        """
        if query is not None:
            return self._find_device("input", query)
        microphones = [
            device for device in self.list_devices() if device.direction == "input" and not device.is_virtual
        ]
        if not microphones:
            raise DeviceError("no microphone was found: `streamguard devices` lists the available devices")
        candidates = (
            [device for device in microphones if device.is_default]
            or [device for device in microphones if device.name == self.get_previous_default_name()]
            or microphones
        )
        if len(candidates) > 1:
            raise UsageError(f"choose a microphone with --input: {', '.join(device.label for device in candidates)}")
        return candidates[0]

    def select_route(self, input_query: str | None, output_query: str | None) -> Route:
        """Return the route between two devices. The default output is the virtual microphone.

        Raises:
            UsageError: A query does not identify one device, or the route would be a feedback loop.
        """
        microphone = self.select_microphone(input_query)
        if output_query is None:
            output, virtual_input = self.ensure_virtual_microphone()
            route = Route(microphone, output, virtual_input.label)
            feedback_names = {virtual_input.name}
        else:
            route = Route(microphone, self._find_device("output", output_query))
            feedback_names = set()
        feedback_names.add(f"{route.output.name}.monitor")
        if microphone.name in feedback_names:
            raise UsageError(f"{microphone.label} receives streamguard's own output: choose another --input")
        return route

    def _find_device(self, direction: Direction, query: str) -> Device:
        """Match the name or label, ignoring case. Prefer an exact match, then a substring of a physical device."""
        devices = [device for device in self.list_devices() if device.direction == direction]
        text = query.casefold()
        exact_matches = [device for device in devices if text in (device.name.casefold(), device.label.casefold())]
        partial_matches = [device for device in devices if text in f"{device.name}\n{device.label}".casefold()]
        physical_matches = [device for device in partial_matches if not device.is_virtual]
        matches = exact_matches or physical_matches or partial_matches
        if not matches:
            raise UsageError(f"no {direction} device {query!r}: `streamguard devices` lists the available devices")
        if len(matches) > 1:
            raise UsageError(f"{query!r} matches several devices: {', '.join(device.name for device in matches)}")
        return matches[0]
