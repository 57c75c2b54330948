"""Checks for the packages that only streamguard's extras install."""

from importlib.util import find_spec

from streamguard.errors import UsageError


def require_extra(feature: str, *packages: str, extra: str = "evaluation") -> None:
    """Check that `packages` are installed, without importing them.

    Raises:
        UsageError: A package is missing. The message names `feature` and the `extra` that provides the package.
    """
    missing_packages = [name for name in packages if not find_spec(name)]
    if missing_packages:
        raise UsageError(f"{feature} needs streamguard's {extra} extra: {', '.join(missing_packages)} not installed")
