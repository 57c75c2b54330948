"""Selects the sound system backend for this computer."""

import sys
from contextlib import suppress

from streamguard.errors import DeviceError
from streamguard.streaming.devices.portaudio import PortAudioSystem
from streamguard.streaming.devices.routing import SoundSystem


def detect_sound_system() -> SoundSystem:
    """Return the PulseAudio backend if a PulseAudio or PipeWire server responds, and otherwise PortAudio's."""
    if sys.platform == "linux":
        with suppress(OSError, DeviceError):  # libpulse is not installed, or no server is running.
            from streamguard.streaming.devices.pulse import PulseSystem

            sound_system = PulseSystem()
            sound_system.list_devices()
            return sound_system
    return PortAudioSystem()
