"""Helpers for tests of the command-line interface."""

import json
import subprocess
import sys


def command_imports_torch(*arguments, **options):
    """Run the CLI in a subprocess and return whether it imported torch. `options` go to `subprocess.run`."""
    command = [sys.executable, "-X", "importtime", "-m", "streamguard", *map(str, arguments)]
    import_log = subprocess.run(command, capture_output=True, check=True, **options).stderr
    return any(line.endswith(b" torch") for line in import_log.splitlines())


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]
