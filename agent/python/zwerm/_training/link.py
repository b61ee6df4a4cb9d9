"""A training member's requests to its agent, each of which returns within seconds.

Any may raise ``AgentUnavailable``, and can then be made again.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from zwerm._connection import ANSWER_LIMIT, AgentGone, Message
from zwerm._member import Member
from zwerm._training.rounds import Lineage
from zwerm._training.trays import Trays
from zwerm.errors import AgentUnavailable, Error

_SHORTEST_LIMIT = 2.0


class Link:
    def __init__(
        self,
        path: str,
        request: Message,
        trays: Trays,
        lineage: Lineage,
        timeout: float | None,
    ) -> None:
        self.member = Member(path, {**request, "lineage": lineage.message()}, trays)
        self.trays = trays
        self.lineage = lineage
        self.step: Message | None = None
        """The status of the step that it has begun, and not yet dealt with."""
        self.was_empty = False
        """The last step had a group, in which nobody had anything to add."""
        self._declared = True
        self._expected_weight = 1.0
        limit = ANSWER_LIMIT if timeout is None else max(timeout, _SHORTEST_LIMIT)
        self._limit = min(limit, ANSWER_LIMIT)

    def declare(self, lineage: Lineage) -> None:
        """Never fails: an agent that cannot be told now is told later."""
        self.abandon()
        # Only a later round settles a doubt.
        if self.lineage.unsure and lineage.round <= self.lineage.round:
            lineage = replace(lineage, unsure=True)
        self.lineage, self._declared = lineage, False
        self.member.amend(lineage=lineage.message())
        with suppress(AgentUnavailable):
            self._catch_agent_up()

    def doubt(self) -> None:
        """The others may have committed a round that this member has not."""
        self.declare(replace(self.lineage, unsure=True))

    def tell(
        self,
        deed: str,
        fds: Sequence[int] = (),
        passed: list[int] | None = None,
        **fields: Any,
    ) -> Message:
        """Returns the agent's news."""
        if deed != "declare":
            self._catch_agent_up()
        request = {"type": "train", "member": self.member.id, "deed": deed, **fields}
        return self._ask(request, request["member"], fds, passed)

    def begin(
        self,
        weight: float | None = None,
        gather: bytes = b"",
        time_left: float | None = None,
    ) -> None:
        """Without a weight it only finds a group, until ``hand_over``.

        ``time_left`` is for the console: the caller keeps its own deadline.
        """
        self._catch_agent_up()
        self._expected_weight = weight or self._expected_weight
        options = {
            "weight": self._expected_weight if weight is None else weight,
            "require_trigger": weight is None,
            "gather": list(gather),
            "trainer_timeout": time_left,
        }
        self.member.number_next_step()
        try:
            self.step = self.member.start(options, self._limit)
        except BaseException:
            self.member.abandon()
            raise

    def hand_over(self, weight: float, gather: bytes, time_left: float | None) -> None:
        """A weight that an operator has set stays, unless there is nothing to weigh."""
        step = self.ask_step("status")
        if step["weight"] != weight and (
            step["weight"] == self._expected_weight or not weight
        ):
            try:
                self.ask_step("change", change={"weight": weight})
            except AgentUnavailable:
                raise
            except Error:
                if not self.ask_step("status")["outcome"]:
                    raise
        self.ask_step(
            "trigger", loaded=True, gather=list(gather), trainer_timeout=time_left
        )
        self._expected_weight = weight or self._expected_weight

    def wait(self, seconds: float) -> Message:
        return self.ask_step("wait", owner=False, limit=seconds)

    def cancel(self) -> bool:
        """Says whether it came in time."""
        assert self.step is not None
        request = {"type": "cancel", "step": self.step["id"]}
        return bool(self._ask(request, self.step["id"])["in_time"])

    def abandon(self) -> None:
        """Lets go of the step without waiting for the agent."""
        step, self.step = self.step, None
        if step and not step["outcome"]:
            self.member.abandon()

    def ask_step(self, kind: str, **fields: Any) -> Message:
        step = self.step
        assert step is not None
        if step["outcome"]:
            return step
        if self._has_outlived(step["id"]):
            return self._end_with_agent(step)
        request = {"type": kind, "step": step["id"], **fields}
        status: Message = self._ask(request, step["id"])["step"]
        self.step = status
        return status

    def _end_with_agent(self, step: Message) -> Message:
        slate = self.trays.slate()
        kind = "outcome_unknown" if slate.mean_is_whole else "lost"
        text = f"step {step['id']} ended with its agent"
        outcome: Message = {"kind": "failed", "fault": {"kind": kind, "text": text}}
        if slate.cancelled:
            outcome = {"kind": "cancelled", "text": text}
        self.step = {**step, "outcome": outcome}
        return self.step

    def _catch_agent_up(self) -> None:
        self.member.try_to_reattach()
        self.member.settle(self._limit)
        if not self._declared:
            self.tell("declare", lineage=self.lineage.message())
            self._declared = True

    def _has_outlived(self, given_id: str) -> bool:
        member = self.member
        return member.has_lost_agent() or not member.is_with_agent_of(given_id)

    def _ask(
        self,
        request: Message,
        given_id: str,
        fds: Sequence[int] = (),
        passed: list[int] | None = None,
    ) -> Message:
        try:
            return self.member.agent.ask(request, self._limit, fds, passed)
        except AgentUnavailable:
            raise
        except Error:
            if self._has_outlived(given_id):
                raise AgentGone(f"lost the agent at {self.member.agent.path}") from None
            raise
