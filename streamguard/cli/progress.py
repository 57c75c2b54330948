"""A progress bar for the library's `progress` callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamguard.cli import display


@contextmanager
def show_fraction(label: str) -> Iterator[Callable[[float], None]]:
    """Like `display.show_progress`, but yield a function that takes the completed fraction."""
    shown_fraction = 0.0

    def set_fraction(fraction: float) -> None:
        nonlocal shown_fraction
        advance(fraction - shown_fraction)
        shown_fraction = fraction

    with display.show_progress(label, 1) as advance:
        yield set_fraction
