"""Waiting for a condition that another thread or process brings about."""

import time

_POLL_INTERVAL_S = 0.05


def wait_until(condition, timeout_s=60):
    """Return the first true value of `condition()`, or raise `TimeoutError` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_s} s")
        time.sleep(_POLL_INTERVAL_S)
    return value
