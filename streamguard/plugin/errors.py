"""The plug-in's exception."""

from streamguard.errors import StreamGuardError


class PluginError(StreamGuardError):
    """The plug-in cannot be built, installed or removed."""
