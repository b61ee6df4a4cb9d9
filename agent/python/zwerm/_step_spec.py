"""A step's deadline and payload, and the time limits that follow from the deadline.

``StepSpec.start`` asks the agent to start the step, within those limits.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from zwerm._connection import ANSWER_LIMIT_SECONDS, AgentGone, Message
from zwerm._member import RESTART_LIMIT_SECONDS, Member
from zwerm.errors import AgentUnavailable, Timeout

_DEADLINE_GRACE_SECONDS = 1.0
"""The agent ends a step at its deadline. Its reply is awaited this much longer."""


@dataclass(frozen=True)
class StepSpec:
    """The parameters of a step that are fixed when the step is created."""

    deadline: float | None
    """By ``time.time()``. It is only shown to the user."""

    monotonic_deadline: float | None
    """By ``time.monotonic()``, which a machine's processes share. It is enforced."""

    gather: bytes
    """The bytes that all members receive with the result."""

    @classmethod
    def within(cls, timeout: float | None, gather: bytes = b"") -> "StepSpec":
        """Returns a spec whose deadline is ``timeout`` seconds from now."""
        if timeout is None:
            return cls(None, None, gather)
        return cls(time.time() + timeout, time.monotonic() + timeout, gather)

    def time_left(self) -> float | None:
        """Returns the seconds until the deadline, which are negative after it."""
        if self.monotonic_deadline is None:
            return None
        return self.monotonic_deadline - time.monotonic()

    def is_overdue(self) -> bool:
        left = self.time_left()
        return left is not None and left <= 0

    def answer_limit(self) -> float:
        """Returns how many seconds to wait for one reply from the agent."""
        if (left := self.time_left()) is None:
            return ANSWER_LIMIT_SECONDS
        return min(ANSWER_LIMIT_SECONDS, max(0.0, left) + _DEADLINE_GRACE_SECONDS)

    def restart_deadline(self) -> float:
        """Returns the monotonic time until which to wait for an agent's restart."""
        until = time.monotonic() + RESTART_LIMIT_SECONDS
        if self.monotonic_deadline is None:
            return until
        return min(until, self.monotonic_deadline)

    def start(
        self, member: Member, options: Message, scheduled_time: float | None
    ) -> Message:
        """Starts a step and returns its status.

        If the agent restarts, the request is repeated, unless the step got so far that
        the other members may have committed it.
        """
        options = {**options, "gather": list(self.gather)}
        until = self.restart_deadline()
        while True:
            member.reattach(until)
            if (left := self.time_left()) is not None:
                options["timeout"] = left
            if scheduled_time is not None:
                options["scheduled_in"] = scheduled_time - time.time()
            member_id = member.id
            try:
                return member.start(options, self.answer_limit())
            except AgentGone:
                member.await_agent_exit(member_id, until)
                member.behind |= member.buffers.status_record().mean_is_complete
                if (
                    member.buffers.status_record().mean_is_complete
                    or time.monotonic() >= until
                ):
                    raise

    @contextmanager
    def silence_is_timeout(self) -> Iterator[None]:
        """Raises ``Timeout`` if the agent is silent past the step's deadline."""
        try:
            yield
        except AgentUnavailable as error:
            if self.is_overdue() and not isinstance(error, AgentGone):
                raise Timeout(f"the step timed out, and {error}") from None
            raise
