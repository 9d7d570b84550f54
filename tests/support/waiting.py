"""Waiting for a condition, in place of a fixed sleep."""

import time

_MAX_POLL_INTERVAL_SECONDS = 0.02


def wait_until(condition, timeout=30, ignored_exceptions=()):
    """Return the first true value of `condition`, or fail after `timeout` seconds."""
    deadline, interval = time.monotonic() + timeout, 0.002
    while True:
        try:
            if value := condition():
                return value
        except ignored_exceptions:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() <= deadline, f"the condition is still false after {timeout} s"
        time.sleep(interval)
        interval = min(1.5 * interval, _MAX_POLL_INTERVAL_SECONDS)
