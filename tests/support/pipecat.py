"""Installs Pipecat beside the environment, because it pins soundfile, soxr and protobuf to other releases."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from streamguard.runtime import model_store

_VERSION = "1.15.0"
# The environment's own satisfy Pipecat. Its `onnxruntime` would shadow `onnxruntime-gpu`.
_EXCLUDED_PROJECTS = ("numba", "numpy", "onnxruntime", "pillow", "pydantic", "pyyaml")


def install_pipecat() -> Path:
    """Return a directory with pipecat-ai and its dependencies, to put first on PYTHONPATH."""
    directory_name = f"pipecat-{_VERSION}-{sys.implementation.cache_tag}"
    directory = model_store.get_models_directory() / "references" / directory_name
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
            excludes_path, target = Path(staging_directory, "excludes.txt"), Path(staging_directory, "files")
            excludes_path.write_text("\n".join(_EXCLUDED_PROJECTS))
            command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
            options = ["--target", target, "--excludes", excludes_path]
            subprocess.run([*command, *options, f"pipecat-ai=={_VERSION}"], check=True)
            with suppress(OSError):  # Another test process has already created the directory.
                target.rename(directory)
    return directory
