import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.paths import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("system", "machine", "expected_runtime"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_each_platform_requires_exactly_one_onnx_runtime(system, machine, expected_runtime):
    platform = {"sys_platform": system, "platform_machine": machine}
    requirements = map(Requirement, PYPROJECT["project"]["dependencies"])
    names = {entry.name for entry in requirements if not entry.marker or entry.marker.evaluate(platform)}
    assert {name for name in names if name.startswith("onnxruntime")} == {expected_runtime}
    assert ("pulsectl" in names) == (system == "linux")


def test_pyproject_lists_every_package():
    init_paths = REPOSITORY_ROOT.glob("streamguard/**/__init__.py")
    packages = {".".join(path.parent.relative_to(REPOSITORY_ROOT).parts) for path in init_paths}
    assert packages <= set(PYPROJECT["tool"]["setuptools"]["packages"])


@pytest.mark.parametrize(
    ("name", "excluded_version", "allowed_version"),
    [
        pytest.param("torch", "2.17.0", "2.16.0", id="torch may remove the tracing exporter"),
        pytest.param("av", "18.1.1", "19.2.0", id="PyAV raises on Latin-1 tags"),
    ],
)
def test_requirement_excludes_unsupported_release(name, excluded_version, allowed_version):
    project = PYPROJECT["project"]
    requirements = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["media"]])
    (specifier,) = (entry.specifier for entry in requirements if entry.name == name)
    assert allowed_version in specifier and excluded_version not in specifier
