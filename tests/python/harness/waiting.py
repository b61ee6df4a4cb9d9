"""Waits for conditions, and the few pauses in which passing time is the point."""

import time

LIMIT = 60
"""Seconds after which a test gives up on any one wait."""

_MIN_POLL_INTERVAL = 0.005
_MAX_POLL_INTERVAL = 0.2


def until(condition, what="the condition", limit=LIMIT):
    """Polls ``condition`` until it returns a true value, and returns that value.

    Many conditions run the console. Polled without a pause through a long wait, those
    would take a whole core from the other tests. So the pause grows with the wait, up
    to a few times what one poll costs, and a cheap condition keeps the shortest.
    """
    began = time.monotonic()
    while True:
        poll_began = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now - began < limit, f"gave up waiting for {what}"
        backoff = min((now - began) / 10, 4 * (now - poll_began), _MAX_POLL_INTERVAL)
        time.sleep(max(backoff, _MIN_POLL_INTERVAL))


def polls_throughout(seconds, interval):
    """Yields for each poll of something that must stay true for that long."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
        time.sleep(interval)


def simulate_compute(seconds):
    """Takes the time of a forward and backward pass, without using a core."""
    time.sleep(seconds)


def await_random_moment(rng, within):
    """Pauses for up to ``within`` seconds, so that the next fault may fall anywhere."""
    time.sleep(rng.uniform(0, within))


def stagger(rank, gap):
    """Makes members start ``gap`` seconds apart, in the order of their ranks."""
    time.sleep(rank * gap)
