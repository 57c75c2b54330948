"""Installs and removes the LV2 bundle: a manifest, and a library that holds the guard's weights and no embedding."""

import shutil
import sys
import tempfile
from pathlib import Path

import jinja2
import numpy as np

from streamguard.config.preset import ShapingConfig
from streamguard.engine.guard import Guard
from streamguard.engine.guard_weights import load_guard_weights
from streamguard.engine.processor import MAX_SAMPLE_RATE, render
from streamguard.engine.stft import compute_stft_latency, compute_stft_lengths
from streamguard.plugin import ports
from streamguard.plugin.errors import PluginError
from streamguard.plugin.host import PluginProcessor
from streamguard.plugin.library import LIBRARY_NAME, build_library, find_compiler
from streamguard.runtime.atomic_write import write_atomically

BUNDLE_NAME = "streamguard.lv2"
_MANIFEST_NAME = "manifest.ttl"
_BUILD_PREFIX = ".streamguard-build-"
_PLUGINS = (
    (ports.MONO_URI, "StreamGuard Mono", [""]),
    (ports.STEREO_URI, "StreamGuard Stereo", ["_left", "_right"]),
)
_VERIFICATION_RATE, _MAX_SAMPLE_ERROR = 48_000, 1e-3


def get_default_plugin_directory() -> Path:
    """Return the user's directory that LV2 hosts search by default."""
    return Path.home() / ("Library/Audio/Plug-Ins/LV2" if sys.platform == "darwin" else ".lv2")


def install_bundle(guard: Guard, plugin_directory: Path) -> Path:
    """Compile the profile and preset of `guard` into a bundle that only its owner can read, and return its path.

    An earlier bundle in `plugin_directory` is replaced, but only by a library that gave the same output as `guard`.

    Raises:
        PluginError: The profile is shifted, there is no C compiler, the build failed, or the bundle's name is taken.
    """
    if guard.profile.settings.warp:
        raise PluginError("the plug-in has no formant warp, so it cannot use a shifted profile: use live or pipe")
    find_compiler()  # Fails before a directory is created.
    bundle_path = _get_bundle_path(plugin_directory)
    plugin_directory.mkdir(parents=True, exist_ok=True)
    # The system's temporary directory may forbid loading code.
    with tempfile.TemporaryDirectory(prefix=_BUILD_PREFIX, dir=plugin_directory) as build_directory:
        weights = load_guard_weights(guard.profile.guard_graph)
        library_path = build_library(weights, guard.shaping, Path(build_directory))
        _verify_library(library_path, guard)
        bundle_path.mkdir(0o700, exist_ok=True)
        bundle_path.chmod(0o700)
        # Each file is renamed into place, so a running host keeps the library that it has loaded.
        contents = {LIBRARY_NAME: library_path.read_bytes(), _MANIFEST_NAME: _render_manifest(guard.shaping)}
        for name, content in contents.items():
            with write_atomically(bundle_path / name, private=True, temporary_directory=library_path.parent) as path:
                path.write_bytes(content)
    return bundle_path


def remove_bundle(plugin_directory: Path) -> bool:
    """Delete the bundle in `plugin_directory`, and return whether there was one.

    Raises:
        PluginError: Something else has the bundle's name.
    """
    bundle_path = _get_bundle_path(plugin_directory)
    for build_directory in plugin_directory.glob(f"{_BUILD_PREFIX}*"):  # A killed installation leaves weights there.
        shutil.rmtree(build_directory)
    if not bundle_path.exists():
        return False
    shutil.rmtree(bundle_path)
    return True


def _get_bundle_path(plugin_directory: Path) -> Path:
    """Return the bundle's path, at which there is either nothing or a directory of only the bundle's files."""
    path = plugin_directory / BUNDLE_NAME
    if path.is_symlink() or path.is_file():
        raise PluginError(f"{path} is a link or a file, not a bundle that streamguard installed: move it away")
    if path.exists() and (names := {entry.name for entry in path.iterdir()} - {LIBRARY_NAME, _MANIFEST_NAME}):
        raise PluginError(f"{path} contains {min(names)}, which streamguard did not install: move it away")
    return path


def _verify_library(library_path: Path, guard: Guard) -> None:
    noise = np.random.default_rng(0).normal(0, 0.1, (_VERIFICATION_RATE // 4, 2)).astype(np.float32)
    expected = render(Guard(guard.profile, preset=guard.preset), noise, _VERIFICATION_RATE)
    error = np.abs(render(PluginProcessor(library_path), noise, _VERIFICATION_RATE) - expected).max()
    if not error <= _MAX_SAMPLE_ERROR:
        raise PluginError(f"the compiled plug-in differs from the guard by {error:.2g}, so it was not installed")


def _render_manifest(shaping: ShapingConfig) -> bytes:
    template: jinja2.Template = jinja2.Template(Path(__file__).with_name(_MANIFEST_NAME).read_text("utf-8"))
    max_latency = compute_stft_latency(compute_stft_lengths(MAX_SAMPLE_RATE, shaping.hop_ms)[0])
    return template.render(
        plugins=_PLUGINS,
        ports=ports,
        library_name=LIBRARY_NAME,
        max_strength=shaping.max_strength,
        max_latency=max_latency,
    ).encode()
