"""What is fixed when a step is made, and the time limits that follow from it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from zwerm._connection import ANSWER_LIMIT, AgentGone, Message
from zwerm._member import RESTART_LIMIT, Member
from zwerm.errors import AgentUnavailable, Timeout

_DEADLINE_GRACE = 1.0
"""The agent ends a step at its deadline. A frozen one is given this much longer."""


@dataclass(frozen=True)
class Terms:
    deadline: float | None
    """By ``time.time()``, to show."""

    ends: float | None
    """By ``time.monotonic()``, which all processes of a machine share, to decide."""

    gather: bytes

    @classmethod
    def within(cls, timeout: float | None, gather: bytes = b"") -> "Terms":
        if timeout is None:
            return cls(None, None, gather)
        return cls(time.time() + timeout, time.monotonic() + timeout, gather)

    def answer_limit(self) -> float:
        if self.ends is None:
            return ANSWER_LIMIT
        return min(
            ANSWER_LIMIT, max(0.0, self.ends - time.monotonic()) + _DEADLINE_GRACE
        )

    def restart_deadline(self) -> float:
        """Until when to wait for an agent that has gone."""
        until = time.monotonic() + RESTART_LIMIT
        return until if self.ends is None else min(until, self.ends)

    def start(
        self, member: Member, options: Message, scheduled_time: float | None
    ) -> Message:
        """Starts a step, on the next agent if this one has gone."""
        options = {**options, "gather": list(self.gather)}
        until = self.restart_deadline()
        while True:
            member.reattach(until)
            if self.ends is not None:
                options["timeout"] = self.ends - time.monotonic()
            if scheduled_time is not None:
                options["scheduled_in"] = scheduled_time - time.time()
            asking_as = member.id
            try:
                return member.start(options, self.answer_limit())
            except AgentGone:
                member.await_end_of_agent(asking_as, until)
                member.behind |= member.buffers.slate().mean_is_whole
                if member.buffers.slate().mean_is_whole or time.monotonic() >= until:
                    raise

    @contextmanager
    def silence_is_timeout(self) -> Iterator[None]:
        try:
            yield
        except AgentUnavailable as error:
            overdue = self.ends is not None and time.monotonic() >= self.ends
            if overdue and not isinstance(error, AgentGone):
                raise Timeout(f"the step timed out, and {error}") from None
            raise
