"""A mock of `systemctl`, `launchctl` or `busctl`, and a reader of the unit that `service install` writes."""

import configparser
import os
import shlex


def install_mock_manager(monkeypatch, directory, program_name, *, output="", exit_code=0):
    """Put a program on the path that prints `output`. Return a function that lists the arguments of its calls."""
    program_path, log_path = directory / program_name, directory / f"{program_name}.log"
    stream = 2 if exit_code else 1
    program_path.write_text(f'#!/bin/sh\necho "$@" >> "{log_path}"\necho "{output}" >&{stream}\nexit {exit_code}\n')
    program_path.chmod(0o755)
    log_path.touch()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return lambda: log_path.read_text().splitlines()


def read_unit_command(unit_path):
    """Return the words of ExecStart, which must contain no escape sequence."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(unit_path)
    return shlex.split(unit["Service"]["ExecStart"])
