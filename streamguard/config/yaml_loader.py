"""Reading of YAML files and their validation against pydantic models, with errors that name the key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from streamguard.config.bounded_yaml import MAX_YAML_BYTES, parse_yaml
from streamguard.errors import PresetError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_MAX_REPORTED_ERRORS = 8


class Settings(BaseModel):
    """Base class of configuration models: immutable, and rejects unknown keys.

    Python code uses the field names. Files use a field's alias, where it has one: the alias is the released key.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Like pydantic's, but raise TypeError for a key of `update` that is not a field name, such as an alias."""
        unknown_names = sorted(set(update or ()) - set(type(self).model_fields))
        if unknown_names:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(unknown_names)}")
        return super().model_copy(update=update, deep=deep)


SettingsT = TypeVar("SettingsT", bound=Settings)


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of a YAML file, without the keys whose value is null.

    Raises:
        PresetError: The file is unreadable, is not valid YAML, exceeds a limit or does not contain a mapping.
    """
    try:
        with path.open("rb") as file:
            document = parse_yaml(file.read(MAX_YAML_BYTES + 1))
    except OSError as error:
        raise PresetError(f"{path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        single_line_reason = " ".join(str(error).split())
        raise PresetError(f"{path} is not valid YAML: {single_line_reason}") from error
    if not isinstance(document, dict):
        raise PresetError(f"{path} must contain lines of the form 'key: value'")
    return {key: value for key, value in document.items() if value is not None}


def resolve_path(value: object, base_directory: Path) -> Path:
    """Return the path that a YAML `value` names, which may start with ~ or be relative to `base_directory`."""
    return base_directory / os.path.expanduser(str(value))  # noqa: PTH111 (Path's method raises for an unknown user)


def validate_settings(model_class: type[SettingsT], values: dict[str, Any], origin: object) -> SettingsT:
    """Build a `model_class` from `values`, which is keyed as in a file: by alias, where a field has one.

    Raises:
        PresetError: The message starts with `origin` and names each invalid key.
    """
    try:
        return model_class.model_validate(values, by_name=False)
    except ValidationError as error:
        raise PresetError(f"{origin}: {format_validation_error(error)}") from error


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names the first `_MAX_REPORTED_ERRORS` invalid keys and counts the others."""
    messages = [_format_error(details) for details in error.errors()[:_MAX_REPORTED_ERRORS]]
    if omitted_count := error.error_count() - len(messages):
        messages.append(f"and {omitted_count} more")
    return "; ".join(messages)


def _format_error(details: "ErrorDetails") -> str:
    key = ".".join(map(str, details["loc"]))
    message = "unknown key" if details["type"] == "extra_forbidden" else details["msg"].lower()
    message = message.removeprefix("value error, ")
    return f"{key}: {message}" if key else message
