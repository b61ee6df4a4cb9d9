"""A member's tie to its agent, and its hold on the buffers between steps."""

import os
import threading
import time
from collections.abc import Callable

from zwerm._buffers import Buffers
from zwerm._connection import Agent, AgentGone, Connection, Message
from zwerm._keeper import keep_attached
from zwerm.errors import Error

RESTART_LIMIT = 10.0
"""How long a call waits for an agent that has gone to be started again."""

_RETRY_PAUSE = 0.05


class Member:
    """Attached for as long as it lives. An averager and its controls share it."""

    def __init__(self, path: str, request: Message, buffers: Buffers) -> None:
        self.agent = Agent(path)
        self.buffers = buffers
        self.pid = os.getpid()
        self.round = 0
        """The last round whose mean was written."""
        self.behind = False
        """An agent could not say, or did not live to say, how a later round ended."""
        self._parent: str | None = None
        self._request = {
            **request,
            "type": "attach",
            "tensors": buffers.placements,
            "slate": True,
        }
        self._starts = 0
        self.closed = False
        self._attaching = threading.Lock()
        self._attach({})
        keep_attached(self)

    def has_lost_agent(self) -> bool:
        return self._attachment.has_hung_up()

    def is_with_agent_of(self, given_id: str) -> bool:
        """Whether it last attached to the agent process that gave out that id."""
        return self.id.rpartition(":")[0] == given_id.rpartition(":")[0]

    def await_end_of_agent(self, given_id: str, until: float) -> None:
        """One that says it is stopping may still be at work on the buffers."""
        while not self.has_lost_agent() and self.is_with_agent_of(given_id):
            _pause(until, AgentGone(f"lost the agent at {self.agent.path}"))

    def reattach(self, until: float, unless: Callable[[], bool] = bool) -> None:
        """If its agent has gone, attaches to the next one that comes by then."""
        while self.has_lost_agent() and not unless():
            if self.closed:
                raise Error("this averager is closed")
            if not self._attaching.acquire(timeout=_RETRY_PAUSE):
                _pause(until, AgentGone(f"lost the agent at {self.agent.path}"))
                continue
            try:
                if self.has_lost_agent():
                    self.agent.close()
                    known = {"round": self.round, "behind": self.behind}
                    self._attach({**known, "name": self.name, "parent": self._parent})
                continue
            except AgentGone as error:
                failure = error
            finally:
                self._attaching.release()
            _pause(until, failure)

    def try_to_reattach(self) -> None:
        """Once, without waiting for an agent to come."""
        self.reattach(until=0)

    def amend(self, **fields: object) -> None:
        """Changes what it tells the next agent that it attaches to."""
        self._request = {**self._request, **fields}

    def take_mean(self, committed: Message, step: str) -> None:
        self.buffers.copy_out()
        self.round, self._parent = committed["number"], committed["attempt"]
        self.behind = False
        if not self.is_with_agent_of(step):
            # The present agent was told of an older round. The next call tells it anew.
            self._attachment.end()

    def state(self) -> Message:
        until = time.monotonic() + RESTART_LIMIT
        while True:
            self.reattach(until)
            asking_as = self.id
            try:
                reply = self.agent.ask({"type": "member", "member": asking_as})
            except AgentGone:
                self.await_end_of_agent(asking_as, until)
            else:
                state: Message = reply["member"]
                return state

    def number_next_step(self) -> None:
        """From here on ``abandon`` means that step, and no longer the one before."""
        self._starts += 1

    def start(self, options: Message, limit: float) -> Message:
        self.buffers.wipe_slate()
        request = {"type": "start", "member": self.id, "number": self._starts}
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
        if not self._unsettled or self.has_lost_agent():
            return None
        status: Message | None = self.agent.ask(self._abandonment(), limit).get("step")
        while status and not status["outcome"]:
            wait = {"type": "wait", "step": status["id"], "owner": False}
            status = self.agent.ask(wait, max(limit, 2))["step"]
        self._unsettled = False
        return status

    def close(self) -> None:
        self.closed = True
        self._attachment.detach()
        self.agent.close()

    def _attach(self, resume: Message) -> None:
        attachment = Connection(self.agent.path)
        fds = [arena.fd for arena in self.buffers.arenas]
        reply = attachment.ask({**self._request, "resume": resume}, fds=fds)
        attachment.hold_member()
        self.buffers.find_means(reply["offsets"])
        self.name: str = reply["name"]
        self.id: str = reply["member"]
        """Another for each agent that it attaches to."""
        self._attachment, self._unsettled = attachment, False
        if self.closed:
            attachment.close()

    def _abandonment(self) -> Message:
        return {"type": "abandon", "member": self.id, "number": self._starts}


def _pause(until: float, error: AgentGone) -> None:
    if time.monotonic() >= until:
        raise error
    time.sleep(_RETRY_PAUSE)
