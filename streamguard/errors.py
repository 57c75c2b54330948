"""The exceptions that streamguard raises deliberately. Their messages are shown to the user."""


class StreamGuardError(Exception):
    """Base class of all streamguard exceptions."""


class UsageError(StreamGuardError, ValueError):
    """An argument is invalid, or conflicts with another."""


class PresetError(UsageError):
    """A preset or another configuration file is missing or invalid."""


class AudioError(StreamGuardError, ValueError):
    """Audio cannot be read, written or processed."""


class EncoderError(StreamGuardError):
    """A speaker encoder cannot be loaded or run."""


class EncoderUnavailableError(EncoderError):
    """A model's weights are not installed and could not be downloaded."""


class ProfileError(StreamGuardError):
    """A profile is missing, corrupt or in an unsupported format."""


class DeviceError(StreamGuardError):
    """An audio device or the sound server is unavailable, possibly temporarily."""


class TooSlowError(StreamGuardError):
    """This computer cannot process a stream in real time."""
