"""Waits for conditions."""

import time

LIMIT = 60
"""Seconds after which a test gives up on any one wait."""


def until(condition, what="the condition"):
    """Polls ``condition`` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + LIMIT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value
