import sys

import pytest


@pytest.fixture
def missing_pyav(monkeypatch):
    """Make PyAV appear not to be installed."""
    monkeypatch.setitem(sys.modules, "av", None)
