"""A minimal LV2 host, with which installation verifies the library and `streamguard bench` times it."""

import ctypes
import weakref
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_uint32, c_void_p
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.engine.processor import Processor
from streamguard.errors import AudioError
from streamguard.plugin.errors import PluginError
from streamguard.plugin.ports import FIRST_AUDIO_PORT, LATENCY_PORT, STRENGTH_PORT


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("uri", c_char_p),
        ("instantiate", CFUNCTYPE(c_void_p, c_void_p, c_double, c_char_p, c_void_p)),
        ("connect_port", CFUNCTYPE(None, c_void_p, c_uint32, c_void_p)),
        ("activate", CFUNCTYPE(None, c_void_p)),
        ("run", CFUNCTYPE(None, c_void_p, c_uint32)),
        ("deactivate", CFUNCTYPE(None, c_void_p)),
        ("cleanup", CFUNCTYPE(None, c_void_p)),
    )


class PluginProcessor(Processor):
    """Runs the mono or the stereo plug-in of the library at `library_path`, in place.

    Raises:
        PluginError: The library cannot be loaded.
    """

    def __init__(self, library_path: Path) -> None:
        try:
            self._get_descriptor = ctypes.CDLL(str(library_path.absolute())).lv2_descriptor
        except OSError as error:
            raise PluginError(f"cannot load the plug-in: {error}") from error
        self._get_descriptor.restype = POINTER(_Descriptor)

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        pointer = self._get_descriptor(channels - 1)
        if not pointer:
            raise AudioError(f"the plug-in takes 1 or 2 channels, got {channels}")
        self._descriptor = descriptor = pointer.contents
        self._handle = descriptor.instantiate(pointer, sample_rate, b"", (c_void_p * 1)())
        if not self._handle:
            raise PluginError("cannot instantiate the plug-in")
        weakref.finalize(self, descriptor.cleanup, self._handle)
        self._controls = np.ones(FIRST_AUDIO_PORT, np.float32)
        self._channel_buffers = np.zeros((channels, max_frames), np.float32)
        for port in (STRENGTH_PORT, LATENCY_PORT):
            descriptor.connect_port(self._handle, port, self._controls[port:].ctypes.data)
        for port, buffer in enumerate([*self._channel_buffers] * 2, FIRST_AUDIO_PORT):
            descriptor.connect_port(self._handle, port, buffer.ctypes.data)
        self.reset()
        descriptor.run(self._handle, 0)
        self.latency_samples = int(self._controls[LATENCY_PORT])

    def reset(self) -> None:
        self._descriptor.activate(self._handle)

    def _process(self, audio: Floats) -> Floats:
        self._channel_buffers[:, : len(audio)] = audio.T
        self._descriptor.run(self._handle, len(audio))
        return self._channel_buffers[:, : len(audio)].T.copy()
