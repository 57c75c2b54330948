"""The exit codes of every command, apart from 0 for success."""

from enum import IntEnum


class ExitCode(IntEnum):
    """When several apply, the command exits with the lowest."""

    FAILURE = 1
    USAGE_ERROR = 2
    NOT_FULLY_PROTECTED = 3
