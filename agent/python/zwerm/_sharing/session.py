"""A sharing member's session with its agent, which directs it through each step.

Within ``SharingSession.step``, the caller follows each ``next_instruction``, and
reports it done with ``confirm_loaded`` or ``confirm_applied``.

A round commits when the trainer has added the sum to its tensors, so only the trainer
knows whether it has. The session therefore keeps the agent's latest record of the
edges. After a crash, the next agent uses that record to repair any edge that only one
end has applied.
"""

import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zwerm._connection import (
    ANSWER_LIMIT_SECONDS,
    Agent,
    AgentGone,
    Connection,
    Message,
)
from zwerm._inspection import offer_stacks
from zwerm._reattach import keep_attached
from zwerm._sharing.buffer_pool import BufferPool
from zwerm._sharing.instruction import Instruction
from zwerm._step_spec import StepSpec
from zwerm.control import error_of
from zwerm.errors import AgentUnavailable, Error

_RETRY_SECONDS = 0.05
_HINTS = {
    "not_finite": "its neighbours have gone on without it; restore the tensors",
    "mismatch": "give it the others' model and codec and a rank of its own, "
    "or another run name",
}


class SharingSession:
    """Stays attached to the agent, across its restarts, until it is closed."""

    def __init__(self, path: str, request: Message, buffer_pool: BufferPool) -> None:
        self.buffer_pool = buffer_pool
        self.pid = os.getpid()
        self.closed = False
        self.round = 0
        """The number of the last round that was applied, by the run's count."""
        self.rounds = 0
        """Like ``round``, but also counts rounds with no neighbour to mix with."""
        self._agent = Agent(path)
        self._request = {
            **request,
            "type": "join",
            "token": secrets.randbits(63),
            "tensors": buffer_pool.specs,
        }
        self._saved_state: Message | None = None
        """The agent's latest record of the edges, to give to its replacement."""
        self._step_number = 0
        self._last_applied = 0
        """The sequence number of the last instruction whose sum was applied."""
        self._next_action: Message | None = None
        """What to send next. ``None`` until the agent has been told of a step."""
        self._sent: Counter[int] = Counter()
        self._sent_via_earlier_agents: Counter[int] = Counter()
        self._step_lock = threading.Lock()
        self._attach()
        keep_attached(self)
        offer_stacks(path, self)

    @property
    def sent(self) -> dict[int, int]:
        """The bytes of tensors that were sent to each vertex."""
        return dict(sorted((self._sent_via_earlier_agents + self._sent).items()))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds a step. At its end, tells the agent whether the sum was applied."""
        with self._step_lock:
            self._next_action = None
            try:
                yield
            finally:
                self._end_step()

    def next_instruction(self, spec: StepSpec) -> Instruction:
        """Returns the agent's next instruction within seconds.

        Raises the step's error if the step has ended without a result.
        """
        until = spec.restart_deadline()
        with spec.silence_is_timeout():
            while (reply := self._try_for_reply(spec, until)) is None:
                time.sleep(_RETRY_SECONDS)
        self._next_action = {"type": "wait"}
        self._saved_state = reply.get("saved_state", self._saved_state)
        instruction = Instruction.from_reply(reply)
        if instruction.kind == "ended":
            raise self._error(reply["ending"])
        self.rank: int = reply.get("vertex", self.rank)
        return instruction

    def confirm_loaded(self, load: Instruction, chosen: Sequence[int] | None) -> None:
        """Records that the tensors are in the slot, and which neighbours to use."""
        self._next_action = {
            "type": "load",
            "attempt": load.sequence_number,
            "chosen": chosen,
        }

    def confirm_applied(self, take: Instruction) -> None:
        """Records that the sum is in the tensors, which commits the round."""
        self._last_applied = take.sequence_number
        self._sent = Counter(take.sent)
        self._record_round(take.round)

    def report(self, **fields: Any) -> Message:
        """Reports an optimizer step, for the console's curves."""
        return self._ask({"type": "report", **fields}, ANSWER_LIMIT_SECONDS)

    def has_lost_agent(self) -> bool:
        return self._member_connection.has_hung_up()

    def try_to_reattach(self) -> None:
        """Reattaches between steps. A step that is under way reattaches by itself."""
        if self.has_lost_agent() and self._step_lock.acquire(blocking=False):
            try:
                self._reattach()
            finally:
                self._step_lock.release()

    def close(self) -> None:
        self.closed = True
        self._member_connection.detach()
        self._agent.close()

    def _try_for_reply(self, spec: StepSpec, until: float) -> Message | None:
        """Sends the next action. Returns ``None`` while the agent is restarting."""
        try:
            self._reattach()
            if self._next_action is None:
                self._step_number += 1
                time_left = spec.time_left()
                progress = {"taken": self._last_applied, "round": self.rounds}
                self._next_action = {"type": "begin", "timeout": time_left, **progress}
            return self._ask(self._next_action, spec.answer_limit())
        except AgentGone:
            if time.monotonic() >= until:
                raise
            return None

    def _ask(self, action: Message, limit: float) -> Message:
        request = self._step_request(action)
        try:
            return self._agent.ask(request, limit)
        except AgentUnavailable:
            raise
        except Error:
            # Between steps, the background thread may have reattached meanwhile.
            if self.has_lost_agent() or request["member"] != self._id:
                raise AgentGone(f"lost the agent at {self._agent.path}") from None
            raise

    def _step_request(self, action: Message) -> Message:
        return {
            "type": "share",
            "member": self._id,
            "number": self._step_number,
            "action": action,
        }

    def _end_step(self) -> None:
        """Tells the agent that the step has ended, without waiting for a reply."""
        if self._next_action is not None:
            self._next_action = None
            ending = {"type": "end", "taken": self._last_applied}
            self._member_connection.post(self._step_request(ending))

    def _record_round(self, number: int) -> None:
        self.round = number
        self.rounds = max(self.rounds + 1, number)

    def _error(self, ending: Message) -> Error:
        if ending["kind"] == "not_finite":
            self._record_round(ending["round"])
        if ending["kind"] not in _HINTS:
            return error_of(ending)
        fault = {**ending, "member": self.name}
        return error_of(
            {"kind": "failed", "fault": fault, "hint": _HINTS[fault["kind"]]}
        )

    def _reattach(self) -> None:
        if self.closed:
            raise Error("this member has been closed")
        if self.has_lost_agent():
            self._agent.close()
            self._next_action = None
            self._attach()

    def _attach(self) -> None:
        """Registers with the agent, and gives it any state that an earlier one left."""
        connection = Connection(self._agent.path)
        progress = {
            "saved_state": self._saved_state,
            "taken": self._last_applied,
            "round": self.round,
        }
        request = {**self._request, "resume": self._saved_state and progress}
        reply = connection.ask(
            request, fds=[arena.fd for arena in self.buffer_pool.arenas]
        )
        connection.detach_on_close()
        self.buffer_pool.set_offsets(reply["offsets"], reply["sum_offsets"])
        self.name: str = reply["name"]
        self._id = reply["member"]
        self.rank = reply["vertex"]
        self._sent_via_earlier_agents = self._sent_via_earlier_agents + self._sent
        self._sent = Counter()
        self._member_connection = connection
        """The connection that keeps the member attached for as long as it is open."""
        if self.closed:
            connection.close()
