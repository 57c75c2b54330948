import os
import sys
from types import SimpleNamespace

from streamguard.cli.keys import capture_key_presses


def test_windows_navigation_keys_are_not_read_as_letters(monkeypatch):
    characters = iter(["\xe0", "M", "\x00", "Q", "M", ""])  # Right, the keypad's Page Down, M and the end of input
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(getwch=characters.__next__))
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "isatty", lambda _: True)
    with capture_key_presses() as key_queue:
        assert [key_queue.get(timeout=5) for _ in range(3)] == ["\xe0m", "\x00q", "m"]
