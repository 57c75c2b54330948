"""Type checks for the arguments of the public processors, so that a wrong type raises a `StreamGuardError`."""

import os
import reprlib
from numbers import Real

from streamguard.config.preset import Preset
from streamguard.errors import UsageError


def describe_value(value: object) -> str:
    """Return the type and a shortened representation of `value`, for an error message."""
    return f"{type(value).__name__} {reprlib.repr(value)}"


def validate_number(name: str, value: object) -> float:
    """Return the argument `name` as a float. Raises UsageError for NaN, a bool, or what is not a real number."""
    if isinstance(value, bool) or not isinstance(value, Real) or value != value:
        raise UsageError(f"{name} must be a number, got {describe_value(value)}")
    return float(value)


def validate_integer(name: str, value: object) -> int:
    """Return the argument `name` as an int. Raises UsageError unless it is a number with an integer value."""
    number = validate_number(name, value)
    if not number.is_integer():
        raise UsageError(f"{name} must be an integer, got {value}")
    return int(number)


def validate_preset_type(preset: object) -> None:
    """Raise UsageError unless `preset` is a `PresetSource`."""
    if not isinstance(preset, Preset | str | os.PathLike):
        raise UsageError(f"preset must be a name or a path, got {describe_value(preset)}")
