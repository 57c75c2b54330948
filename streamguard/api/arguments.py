"""Type checks of the public API. A parameter name has one meaning in all its functions, so one table serves them."""

import inspect
import os
import reprlib
import threading
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from streamguard.audio.array_recording import ArrayRecording
from streamguard.audio.arrays import validate_array
from streamguard.config.preset import Preset
from streamguard.config.profile import Profile
from streamguard.config.yaml_loader import Settings
from streamguard.errors import AudioError, StreamGuardError, UsageError

PathSource: TypeAlias = str | os.PathLike[str]
AudioSource: TypeAlias = PathSource | ArrayLike | tuple[ArrayLike, int]
_Parameters = ParamSpec("_Parameters")
_ResultT = TypeVar("_ResultT")
_Predicate = Callable[[Any], bool]

# Exporting an encoder on first use changes global state in torch.
MODEL_LOADING_LOCK = threading.RLock()


def is_path(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and text != "" and "\0" not in text


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_progress_callback(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


def _match_type(*types: type) -> _Predicate:
    return lambda value: isinstance(value, types)


def _match_list(is_item: _Predicate) -> _Predicate:
    return lambda value: (
        isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping) and all(map(is_item, value))
    )


_INTEGER, _PATH, _STRING = (_is_integer, "an integer"), (is_path, "a path"), (_match_type(str), "a string")
_BOOLEAN, _CALLBACK = (_match_type(bool, np.bool_), "True or False"), (_is_progress_callback, "a synchronous function")
_DURATION = (lambda value: _is_number(value) and 0 <= value <= threading.TIMEOUT_MAX), "a number of seconds from 0"
_RULES: dict[str, tuple[_Predicate, str]] = {
    "bit_rate": (_is_integer, "an integer number of bit/s"),
    "by": (lambda value: isinstance(value, str) or _match_list(_match_type(str))(value), "a list of column names"),
    "cancel_event": (_match_type(threading.Event), "a threading.Event"),
    "channels": _INTEGER,
    "converted": _PATH,
    "device": _STRING,
    # Whether another object is a torch module is decided when it is loaded, so that this needs no torch.
    "encoders": (
        _match_list(lambda item: is_path(item) or callable(item) or hasattr(item, "embed")),
        "a list, such as ['ge2e']",
    ),
    "frame_length": _INTEGER,
    "hop_length": _INTEGER,
    "input_path": _PATH,
    "inputs": (lambda value: is_path(value) or _match_list(is_path)(value), "a path or a list of paths"),
    "latency_samples": (lambda value: _is_integer(value) and value >= 0, "an integer from 0"),
    "level": _STRING,
    "max_backlog_s": _DURATION,
    "notify": _CALLBACK,
    "on_result": _CALLBACK,
    "output": _PATH,
    "output_path": _PATH,
    "overwrite": _BOOLEAN,
    "preload": _BOOLEAN,
    "preset": (lambda value: is_path(value) or isinstance(value, Preset), "a name or the path of a YAML file"),
    "profile": (
        lambda value: is_path(value) or isinstance(value, Profile | bytes | bytearray | memoryview),
        "a path or bytes",
    ),
    "progress": _CALLBACK,
    "sample_rate": (_is_number, "a number of Hz"),
    "scheduler": _STRING,
    "seed": _INTEGER,
    "source": _PATH,
    "speaker": _STRING,
    "speakers": _PATH,
    "system": (lambda value: is_path(value) or isinstance(value, Settings), "a name or the path of a YAML file"),
    "target": _PATH,
    "timeout_s": _DURATION,
    "without": (_match_list(is_path), "a list of names, such as ['ge2e']"),
}


def validate_arguments(function: Callable[_Parameters, _ResultT]) -> Callable[_Parameters, _ResultT]:
    """Make `function` raise `UsageError` for an argument of the wrong type. A parameter's default is always valid.

    A path that the file system rejects, as too long or not permitted, becomes a `StreamGuardError` too.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_validated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _ResultT:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in _RULES and value is not signature.parameters[name].default:
                is_valid, expected = _RULES[name]
                if not is_valid(value):
                    raise UsageError(f"{name} must be {expected}, got {reprlib.repr(value)}")
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if error.filename is None:
                raise
            raise StreamGuardError(str(error)) from error

    return call_validated


def convert_to_array(name: str, samples: ArrayLike) -> np.ndarray:
    """Return `samples` as an array with at least one dimension, or raise `AudioError`. An array is not copied."""
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:  # A ragged list, or a tensor on a GPU or with gradients.
        raise AudioError(f"{name} cannot be converted to an array: {error}") from error
    if not array.ndim or array.dtype.kind in "OSU":
        raise AudioError(f"{name} must be an array of samples, got {reprlib.repr(samples)}")
    return array


def list_audio_sources(name: str, sources: object) -> list[Any]:
    """Return the argument `name`, which is one source or a list of them, as a list that is not empty."""
    if not isinstance(sources, list | tuple) or _is_array_with_rate(sources):
        return [sources]
    if not sources:
        raise UsageError(f"{name} is empty: expected a path, an array or a list of them")
    return [sources] if _is_number(sources[0]) else list(sources)


def resolve_audio_source(name: str, source: Any, sample_rate: int | None) -> Path | ArrayRecording:
    """Resolve a path, an array at `sample_rate` or an `(array, sample_rate)` pair. `name` identifies an array."""
    if isinstance(source, ArrayRecording):
        return source
    if is_path(source):
        return Path(source)
    samples, sample_rate = source if _is_array_with_rate(source) else (source, sample_rate)
    array = convert_to_array(name, samples)
    if sample_rate is None:
        raise UsageError(f"{name} is an array, so sample_rate is required")
    return ArrayRecording.from_array(name, validate_array(array, sample_rate), int(sample_rate))


def _is_array_with_rate(source: object) -> bool:
    return isinstance(source, tuple) and len(source) == 2 and _is_number(source[1]) and not _is_number(source[0])
