"""An averaging or training member's registration with its agent.

To *attach* is to register with the agent, and hand it the shared memory. Making a
``Member`` attaches it, and ``Member.start`` begins each step.
"""

import os
import threading
import time
from collections.abc import Callable

from zwerm._buffers import AveragingBuffers
from zwerm._connection import Agent, AgentGone, Connection, Message
from zwerm._inspection import offer_stacks
from zwerm._reattach import keep_attached
from zwerm.errors import Error

RESTART_LIMIT_SECONDS = 10.0
"""How long a call waits for an agent that has gone to be started again."""

_RETRY_SECONDS = 0.05


class Member:
    """Stays attached to the agent, across its restarts, for as long as it lives.

    An ``Averager`` and its step controls share one ``Member``, which owns the buffers.
    """

    def __init__(self, path: str, request: Message, buffers: AveragingBuffers) -> None:
        self.agent = Agent(path)
        self.buffers = buffers
        self.pid = os.getpid()
        self.round = 0
        """The last round whose mean was written."""
        self.behind = False
        """True if a later round's outcome is unknown, as after an agent's crash."""
        self._parent: str | None = None
        """The id of the last result that was written."""
        self._request = {
            **request,
            "type": "attach",
            "tensors": buffers.placements,
            "has_status_record": True,
        }
        self._step_number = 0
        self.closed = False
        self._attaching = threading.Lock()
        self._attach({})
        keep_attached(self)
        offer_stacks(path, self)

    def has_lost_agent(self) -> bool:
        return self._member_connection.has_hung_up()

    def is_with_agent_of(self, given_id: str) -> bool:
        """Returns whether the member's latest agent issued this step or member id.

        The part of an id before its last colon identifies the agent process.
        """
        return self.id.rpartition(":")[0] == given_id.rpartition(":")[0]

    def await_agent_exit(self, given_id: str, until: float) -> None:
        """Waits for the agent that issued ``given_id`` to exit.

        An agent that says it is stopping may still be writing to the buffers.
        """
        while not self.has_lost_agent() and self.is_with_agent_of(given_id):
            _sleep_or_raise(until, AgentGone(f"lost the agent at {self.agent.path}"))

    def reattach(
        self, until: float, unless: Callable[[], bool] = lambda: False
    ) -> None:
        """If the agent has exited, attaches to its replacement.

        Raises if none has started by the monotonic time ``until``. Returns early once
        ``unless()`` is true.
        """
        while self.has_lost_agent() and not unless():
            if self.closed:
                raise Error("this averager is closed")
            if not self._attaching.acquire(timeout=_RETRY_SECONDS):
                _sleep_or_raise(
                    until, AgentGone(f"lost the agent at {self.agent.path}")
                )
                continue
            try:
                if self.has_lost_agent():
                    self.agent.close()
                    progress = {"round": self.round, "behind": self.behind}
                    self._attach(
                        {**progress, "name": self.name, "parent": self._parent}
                    )
                continue
            except AgentGone as error:
                failure = error
            finally:
                self._attaching.release()
            _sleep_or_raise(until, failure)

    def try_to_reattach(self) -> None:
        """Tries ``reattach`` once, without waiting for an agent to start."""
        self.reattach(until=0)

    def amend(self, **fields: object) -> None:
        """Updates the attach request that the next agent will be sent."""
        self._request = {**self._request, **fields}

    def write_mean(self, committed: Message, step: str) -> None:
        """Writes a committed round's mean into the tensors, and records the round."""
        self.buffers.copy_out()
        self.round = committed["number"]
        self._parent = committed["attempt"]
        self.behind = False
        if not self.is_with_agent_of(step):
            # The member has reattached since the step, and gave the new agent an older
            # round. Disconnect, so that the next call attaches with the current round.
            self._member_connection.shut_down()

    def state(self) -> Message:
        """Returns the agent's view of this member, waiting for a restart if needed."""
        until = time.monotonic() + RESTART_LIMIT_SECONDS
        while True:
            self.reattach(until)
            member_id = self.id
            try:
                reply = self.agent.ask({"type": "member", "member": member_id})
            except AgentGone:
                self.await_agent_exit(member_id, until)
            else:
                state: Message = reply["member"]
                return state

    def number_next_step(self) -> None:
        """Advances the step number, so that ``abandon`` refers to the next step."""
        self._step_number += 1

    def start(self, options: Message, limit: float) -> Message:
        """Asks the agent to start a step, and returns the step's status."""
        self.buffers.clear_status_record()
        request = {"type": "start", "member": self.id, "number": self._step_number}
        status: Message = self.agent.ask({**request, "options": options}, limit)["step"]
        return status

    def abandon(self) -> None:
        """Cancels the latest step without waiting, even if it has not begun yet."""
        self._has_abandoned_step = True
        self._member_connection.post(self._abandon_request())

    def await_abandoned_step(self, limit: float) -> Message | None:
        """Waits until the agent has stopped using the buffers for an abandoned step.

        Returns the step's final status, if it had begun.
        """
        if not self._has_abandoned_step or self.has_lost_agent():
            return None
        reply = self.agent.ask(self._abandon_request(), limit)
        status: Message | None = reply.get("step")
        while status and not status["outcome"]:
            wait = {"type": "wait", "step": status["id"], "owner": False}
            status = self.agent.ask(wait, max(limit, 2))["step"]
        self._has_abandoned_step = False
        return status

    def close(self) -> None:
        self.closed = True
        self._member_connection.detach()
        self.agent.close()

    def _attach(self, resume: Message) -> None:
        """Registers with the agent. After a restart, ``resume`` has the progress."""
        connection = Connection(self.agent.path)
        fds = [arena.fd for arena in self.buffers.arenas]
        reply = connection.ask({**self._request, "resume": resume}, fds=fds)
        connection.detach_on_close()
        self.buffers.set_mean_offsets(reply["offsets"])
        self.name: str = reply["name"]
        self.id: str = reply["member"]
        """Changes each time that the member attaches to a new agent."""
        self._member_connection = connection
        """The connection that keeps the member attached for as long as it is open."""
        self._has_abandoned_step = False
        if self.closed:
            connection.close()

    def _abandon_request(self) -> Message:
        return {"type": "abandon", "member": self.id, "number": self._step_number}


def _sleep_or_raise(until: float, error: AgentGone) -> None:
    if time.monotonic() >= until:
        raise error
    time.sleep(_RETRY_SECONDS)
