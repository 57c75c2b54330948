"""The interface of release 0.1.0, recorded from that release in tests/stored/0.1.0. Never record it again."""

import inspect
import json
from functools import cache
from pathlib import Path

RELEASE_DIRECTORY = Path(__file__).parents[1] / "stored" / "0.1.0"
# The keys under these are names of encoders, speakers or table columns.
_DATA_KEYS = {"not_covered", "rows"}


@cache
def load_released_interface():
    return json.loads((RELEASE_DIRECTORY / "interface.json").read_text(encoding="utf-8"))


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    nested = (collect_key_paths(item, f"{prefix}{key}.") for key, item in value.items() if key not in _DATA_KEYS)
    return {prefix + key for key in value}.union(*nested)


def assert_released_keys(output_name, records):
    """Fail if `records`, parsed JSON or CSV rows, lack a key that this output had in the release."""
    assert set(load_released_interface()["outputs"][output_name]) - collect_key_paths(records) == set()


def describe_commands(command, path=""):
    """Return each command's options by flag, and its number of positional arguments."""
    if hasattr(command, "commands"):
        groups = (describe_commands(child, f"{path} {name}".strip()) for name, child in command.commands.items())
        return {name: description for group in groups for name, description in group.items()}
    options = {
        flag: {"multiple": option.multiple, "required": option.required, "default": str(option.default)}
        for option in command.params
        for flag in option.opts + option.secondary_opts
        if flag.startswith("-")
    }
    return {path: options | {"arguments": sum(not each.opts[0].startswith("-") for each in command.params)}}


def describe_signature(function):
    """Return the parameters with their kinds and plain defaults."""
    return [
        [
            name,
            parameter.kind.name,
            repr(parameter.default) if isinstance(parameter.default, str | int | tuple) else None,
        ]
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_POSITIONAL
    ]
