"""A member's tie to its agent, and its hold on the buffers between steps."""

import os

from zwerm._buffers import Buffers
from zwerm._connection import Agent, Connection, Message

_CLOSE_LIMIT = 2.0


class Member:
    """Attached for as long as it lives. An averager and its controls share it."""

    def __init__(self, path: str, request: Message, buffers: Buffers) -> None:
        self.agent = Agent(path)
        self.buffers = buffers
        self.pid = os.getpid()
        self._attachment = Connection(path)
        request = {**request, "type": "attach", "tensors": buffers.placements}
        reply = self._attachment.ask(
            request, fds=[arena.fd for arena in buffers.arenas]
        )
        buffers.find_means(reply["offsets"])
        self.name: str = reply["name"]
        self._id: str = reply["member"]
        self._starts = 0
        self._unsettled = False

    def state(self) -> Message:
        state: Message = self.agent.ask({"type": "member", "member": self._id})[
            "member"
        ]
        return state

    def number_next_step(self) -> None:
        """From here on ``abandon`` means that step, and no longer the one before."""
        self._starts += 1

    def start(self, options: Message, limit: float) -> Message:
        request = {"type": "start", "member": self._id, "number": self._starts}
        status: Message = self.agent.ask({**request, "options": options}, limit)["step"]
        return status

    def abandon(self) -> None:
        """Calls off the latest step without waiting, even if it has yet to begin."""
        self._unsettled = True
        self._attachment.post(self._abandonment())

    def settle(self, limit: float) -> Message | None:
        """Waits until an abandoned step has let go of the buffers.

        Returns its final status, if it had begun.
        """
        if not self._unsettled:
            return None
        status: Message | None = self.agent.ask(self._abandonment(), limit).get("step")
        while status and not status["outcome"]:
            wait = {"type": "wait", "step": status["id"], "owner": False}
            status = self.agent.ask(wait, max(limit, 2))["step"]
        self._unsettled = False
        return status

    def close(self) -> None:
        self._attachment.post({"type": "detach"})
        self._attachment.end(_CLOSE_LIMIT)
        self.agent.close()

    def _abandonment(self) -> Message:
        return {"type": "abandon", "member": self._id, "number": self._starts}
