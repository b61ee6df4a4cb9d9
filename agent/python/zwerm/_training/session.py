"""A training member's session with its agent. Every call returns within seconds.

Any call may raise ``AgentUnavailable``, and can then be made again.

A round is ``begin``, then ``trigger`` if it was begun early, then ``wait`` until it has
an outcome. ``declare`` tells the agent which state the member holds.

There are two ways to end a step early. ``cancel`` asks the agent, and learns whether
that was in time to keep the member out of the round. ``abandon`` waits for no answer.
If the round may have been committed all the same, ``declare_unsure`` says so.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from zwerm._connection import ANSWER_LIMIT_SECONDS, AgentGone, Message
from zwerm._member import Member
from zwerm._training.rounds import Lineage
from zwerm._training.run_status import RunStatus
from zwerm._training.staging import StagingBuffers
from zwerm._training.step_status import StepStatus
from zwerm.errors import AgentUnavailable, Error

_MIN_ANSWER_SECONDS = 2.0


class TrainingSession:
    """Sends the member's requests, and tracks its lineage and its current step."""

    def __init__(
        self,
        path: str,
        request: Message,
        staging: StagingBuffers,
        lineage: Lineage,
        timeout: float | None,
    ) -> None:
        self.member = Member(path, {**request, "lineage": lineage.message()}, staging)
        self.staging = staging
        self.lineage = lineage
        self.step: StepStatus | None = None
        """The status of the step that has begun, until its outcome is handled."""
        self.was_empty = False
        """True if the last step found a group in which nobody had anything to add."""
        self._is_lineage_declared = True
        self._expected_weight = 1.0
        """The last nonzero weight, which a step that begins early starts with."""
        limit = (
            ANSWER_LIMIT_SECONDS
            if timeout is None
            else max(timeout, _MIN_ANSWER_SECONDS)
        )
        self._answer_limit = min(limit, ANSWER_LIMIT_SECONDS)

    def declare(self, lineage: Lineage) -> None:
        """Tells the agent which state the member holds, now or once it is reachable."""
        self.abandon()
        # The member stays unsure until it has a later round.
        if self.lineage.unsure and lineage.round <= self.lineage.round:
            lineage = replace(lineage, unsure=True)
        self.lineage = lineage
        self._is_lineage_declared = False
        self.member.amend(lineage=lineage.message())
        with suppress(AgentUnavailable):
            self._update_agent()

    def declare_unsure(self) -> None:
        """Declares that the others may have committed a round without this member."""
        self.declare(replace(self.lineage, unsure=True))

    def send(
        self,
        action: str,
        fds: Sequence[int] = (),
        received_fds: list[int] | None = None,
        **fields: Any,
    ) -> RunStatus:
        """Sends a training request. The agent answers each with the run's status."""
        if action != "declare":
            self._update_agent()
        request = {
            "type": "train",
            "member": self.member.id,
            "action": action,
            **fields,
        }
        return RunStatus.from_reply(
            self._ask(request, request["member"], fds, received_fds)
        )

    def run_status(self, fresh: bool = False, ends_run: bool = False) -> RunStatus:
        """Returns the run's status.

        With ``fresh``, the agent first asks the other agents for their latest. With
        ``ends_run``, the member also declares that the run has ended.
        """
        return self.send("end" if ends_run else "look", fresh=fresh)

    def begin(
        self,
        weight: float | None = None,
        metadata: bytes = b"",
        time_left: float | None = None,
    ) -> None:
        """Starts a step. Without a ``weight`` it only finds a group, until ``trigger``.

        ``metadata`` is an encoded ``RoundMetadata``, which the whole group receives.
        ``time_left`` is only shown in the console: the caller keeps its own deadline.
        """
        self._update_agent()
        self._expected_weight = weight or self._expected_weight
        options = {
            "weight": self._expected_weight if weight is None else weight,
            "require_trigger": weight is None,
            "gather": list(metadata),
            "trainer_timeout": time_left,
        }
        self.member.number_next_step()
        try:
            self.step = cast(
                "StepStatus", self.member.start(options, self._answer_limit)
            )
        except BaseException:
            self.member.abandon()
            raise

    def trigger(self, weight: float, metadata: bytes, time_left: float | None) -> None:
        """Lets a step that was begun early read the staging buffers and exchange them.

        A weight that an operator has set is kept, unless ``weight`` is 0.
        """
        step = self.ask_step("status")
        is_set_by_operator = step["weight"] != self._expected_weight
        keeps_weight = is_set_by_operator and weight != 0
        if step["weight"] != weight and not keeps_weight:
            try:
                self.ask_step("change", change={"weight": weight})
            except AgentUnavailable:
                raise
            except Error:
                if not self.ask_step("status")["outcome"]:
                    raise
        self.ask_step(
            "trigger", loaded=True, gather=list(metadata), trainer_timeout=time_left
        )
        self._expected_weight = weight or self._expected_weight

    def wait(self, seconds: float) -> StepStatus:
        """Waits up to ``seconds`` for the step to end, and returns its status."""
        return self.ask_step("wait", owner=False, limit=seconds)

    def cancel(self) -> bool:
        """Cancels the step, and returns whether that was in time."""
        assert self.step is not None
        request = {"type": "cancel", "step": self.step["id"]}
        return bool(self._ask(request, self.step["id"])["in_time"])

    def abandon(self) -> None:
        """Cancels and forgets the step, without waiting for the agent."""
        step, self.step = self.step, None
        if step and not step["outcome"]:
            self.member.abandon()

    def ask_step(self, kind: str, **fields: Any) -> StepStatus:
        """Sends a request about the current step, and returns the step's new status."""
        step = self.step
        assert step is not None
        if step["outcome"]:
            return step
        if self._is_from_lost_agent(step["id"]):
            return self._end_with_agent(step)
        request = {"type": kind, "step": step["id"], **fields}
        status: StepStatus = self._ask(request, step["id"])["step"]
        self.step = status
        return status

    def _end_with_agent(self, step: StepStatus) -> StepStatus:
        """Derives the outcome of a step whose agent died, from the status record."""
        record = self.staging.status_record()
        kind = "outcome_unknown" if record.mean_is_complete else "lost"
        text = f"step {step['id']} ended with its agent"
        outcome: Message = {"kind": "failed", "fault": {"kind": kind, "text": text}}
        if record.cancelled:
            outcome = {"kind": "cancelled", "text": text}
        self.step = {**step, "outcome": outcome}
        return self.step

    def _update_agent(self) -> None:
        """Reattaches, ends an abandoned step and declares the lineage, as needed."""
        self.member.try_to_reattach()
        self.member.await_abandoned_step(self._answer_limit)
        if not self._is_lineage_declared:
            self.send("declare", lineage=self.lineage.message())
            self._is_lineage_declared = True

    def _is_from_lost_agent(self, agent_given_id: str) -> bool:
        member = self.member
        return member.has_lost_agent() or not member.is_with_agent_of(agent_given_id)

    def _ask(
        self,
        request: Message,
        agent_given_id: str,
        fds: Sequence[int] = (),
        received_fds: list[int] | None = None,
    ) -> Message:
        """Sends a request. An error from a replaced agent becomes ``AgentGone``."""
        try:
            return self.member.agent.ask(request, self._answer_limit, fds, received_fds)
        except AgentUnavailable:
            raise
        except Error:
            if self._is_from_lost_agent(agent_given_id):
                raise AgentGone(f"lost the agent at {self.member.agent.path}") from None
            raise
