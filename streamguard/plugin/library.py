"""Links the plug-in's shared library with the system's C compiler."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from streamguard.config.preset import ShapingConfig
from streamguard.engine.guard_weights import GuardWeights
from streamguard.plugin import ports
from streamguard.plugin.errors import PluginError
from streamguard.plugin.native import MAX_CHANNEL_COUNT, MEMORY_DTYPE
from streamguard.plugin.object_code import compile_array, get_or_compile_functions

LIBRARY_NAME = "streamguard.so"
_ENTRY_POINTS_PATH = Path(__file__).with_name("entry_points.c")
_COMPILER_ADVICE = (
    "Install one with `sudo apt install gcc libc6-dev` (Debian, Ubuntu), `sudo dnf install gcc` (Fedora), "
    "`sudo pacman -S gcc` (Arch) or `xcode-select --install` (macOS), or set CC"
)


def find_compiler() -> list[str]:
    """Return the command of $CC, or else of the first C compiler on the path.

    Raises:
        PluginError: There is none, or the system is Windows.
    """
    if sys.platform == "win32":
        raise PluginError("the plug-in can be built only on Linux and macOS")
    try:
        requested_command = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise PluginError(f"CC is not a valid command: {error}") from error
    commands = [requested_command] if requested_command else [["cc"], ["gcc"], ["clang"]]
    for command in commands:
        if shutil.which(command[0]):
            return command
    names = ", ".join(command[0] for command in commands)
    raise PluginError(f"the plug-in needs a C compiler, and none was found (tried {names}). {_COMPILER_ADVICE}")


def build_library(weights: GuardWeights, shaping: ShapingConfig, build_directory: Path) -> Path:
    """Build the library in `build_directory`, which should be private and temporary, and return its path.

    Raises:
        PluginError: There is no C compiler, or it failed.
    """
    compiler = find_compiler()
    build_directory = build_directory.absolute()
    objects = get_or_compile_functions() | {"guard_weights": compile_array("guard_weights", weights.values)}
    for name, content in objects.items():
        (build_directory / f"{name}.o").write_bytes(content)
    assert MEMORY_DTYPE.fields
    definitions = {
        "MONO_URI": f'"{ports.MONO_URI}"',
        "STEREO_URI": f'"{ports.STEREO_URI}"',
        "STRENGTH_PORT": ports.STRENGTH_PORT,
        "LATENCY_PORT": ports.LATENCY_PORT,
        "FIRST_AUDIO_PORT": ports.FIRST_AUDIO_PORT,
        "MAX_CHANNEL_COUNT": MAX_CHANNEL_COUNT,
        "STATES_OFFSET": MEMORY_DTYPE.fields["states"][1],
        "WEIGHTS_OFFSET": MEMORY_DTYPE.fields["weights"][1],
        "WEIGHT_COUNT": weights.values.size,
        "HOP_MS": shaping.hop_ms,
        "MAX_GAIN_DB": shaping.max_gain_db,
        "MARGIN_DB": shaping.margin_db,
        "MAX_STRENGTH": shaping.max_strength,
    }
    library_path = build_directory / LIBRARY_NAME
    command = [
        *(*compiler, "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(library_path)),
        *(f"-D{name}={value}" for name, value in definitions.items()),
        *(str(_ENTRY_POINTS_PATH), *(str(build_directory / f"{name}.o") for name in objects), "-lm"),
    ]
    if sys.platform != "darwin":  # Its linker always rejects an undefined symbol, such as one of Python's.
        command.append("-Wl,-z,defs,-z,now,-z,noexecstack")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        details = " ".join(result.stderr.split())[:500]
        raise PluginError(
            f"{compiler[0]} exited with status {result.returncode}: {details}. "
            f"The plug-in needs a C compiler with the C library's headers. {_COMPILER_ADVICE}"
        )
    return library_path
