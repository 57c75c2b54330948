"""The process-wide copy of `--device`, for ONNX Runtime. It imports no library, so that the CLI can set it first."""

_requested_device = "auto"


def get_requested_device() -> str:
    return _requested_device


def set_requested_device(name: str) -> str:
    """Apply the device `name` to the sessions and worker processes that are created from now on, and return it."""
    global _requested_device
    _requested_device = name
    return name
