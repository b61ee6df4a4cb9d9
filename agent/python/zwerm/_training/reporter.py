"""Reports each optimizer step to the agent, for the console's curves."""

import time
from collections.abc import Callable
from typing import TypeVar

from zwerm._connection import AgentGone
from zwerm.errors import AgentUnavailable

Reply = TypeVar("Reply")

_BACKOFF_SECONDS = 10.0
"""An agent that did not answer gets no report for this many seconds."""


class Reporter:
    """Times the steps. Backs off from a silent agent, so that local steps continue."""

    def __init__(self) -> None:
        self._last_report = time.monotonic()
        self._backoff_until = 0.0

    def is_backing_off(self) -> bool:
        return time.monotonic() < self._backoff_until

    def report(
        self, send: Callable[..., Reply], samples: float, loss: float | None
    ) -> Reply | None:
        """Returns the reply of ``send``, or ``None`` if the agent is not reached."""
        if self.is_backing_off():
            return None
        now = time.monotonic()
        seconds = now - self._last_report
        if samples:
            self._last_report = now
        try:
            return send(samples=samples, seconds=seconds, loss=loss)
        except AgentGone:
            return None
        except AgentUnavailable:
            self._backoff_until = now + _BACKOFF_SECONDS
            return None
