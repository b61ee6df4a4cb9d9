"""``zwerm.StepControl``: watches and steers one averaging step, and gets its result.

Start at ``StepControl.result``. If the agent restarts during the step,
``_survive_agent_loss`` decides whether the step can be started again.

A step is *triggered* once anyone has allowed its exchange, and *loaded* once the
original control has copied the tensors in. A member is *behind* if the others may hold
a mean that it lacks.
"""

import asyncio
import os
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from zwerm import _arguments
from zwerm._connection import Agent, AgentGone, Message
from zwerm._interrupts import interrupts_deferred
from zwerm._member import Member
from zwerm._step_spec import StepSpec
from zwerm.errors import (
    AgentUnavailable,
    Cancelled,
    Error,
    Mismatch,
    NotFinite,
    StepFailed,
    Timeout,
)

_SAME_TIME_SECONDS = 0.25
"""A scheduled time within this of the known one differs only by the reply's delay."""


class Stage(str, Enum):
    """How far a step has come. Each value equals its name in lower case."""

    IDLE = "idle"
    LOOKING_FOR_GROUP = "looking_for_group"
    AWAITING_TRIGGER = "awaiting_trigger"
    RUNNING_ALLREDUCE = "running_allreduce"
    FINISHED = "finished"

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Result:
    """A committed round. The tensors hold the weighted mean of these members."""

    members: list[str]
    gathered: dict[str, bytes]
    round: int
    seconds: float
    """How long the exchange took."""

    weight: float | None = None
    """The sum of the members' weights."""

    id: str = ""
    """Identifies this result. Members that hold the same id hold the same bits."""

    parents: dict[str, str | None] = field(default_factory=dict)
    """For each member, the id of the result that it held before."""

    auxiliaries: list[str] = field(default_factory=list)
    """Members that reduced, and are not in the mean."""


class StepControl:
    """A step under way, from ``Averager.step(wait=False)``. It can be awaited.

    It can be pickled, or inherited by a fork, and then steers the same step from
    another process on this machine. Only the original reads and writes the tensors, so
    a trigger from elsewhere takes effect in the original's ``result()``.
    """

    def __init__(
        self,
        agent: Agent,
        status: Message,
        spec: StepSpec,
        scheduled_time: float | None,
        member: Member | None = None,
    ) -> None:
        self._agent = agent
        self._status = status
        """The step's latest status from the agent."""
        self._spec = spec
        self._scheduled_time = scheduled_time
        self._member = member
        """The tensors' owner. ``None`` in a copy, and once the outcome is handled."""
        self._local_error: Error | None = None
        """An error that ended the step in this process, without the agent's outcome."""
        self._lock = threading.RLock()
        self._shown_warnings: set[str] = set()
        self._update_status(status)

    def __reduce__(self) -> tuple[Any, ...]:
        return _handed_over, (
            self._agent.path,
            self._status,
            self._spec,
            self._scheduled_time,
        )

    def __repr__(self) -> str:
        return f"<StepControl {self.id} of run {self._status['run']!r}>"

    @property
    def id(self) -> str:
        """The step's id, as ``zwerm step list`` shows it."""
        return str(self._status["id"])

    @property
    def stage(self) -> Stage:
        return Stage(self._fresh_status()["stage"])

    @property
    def waiting_for(self) -> list[str]:
        """The members that the step is waiting for."""
        return list(self._fresh_status()["waiting_for"])

    @property
    def triggered(self) -> bool:
        return bool(self._fresh_status()["triggered"])

    @property
    def began_allreduce(self) -> bool:
        """Whether the exchange has begun. It stays true during retries."""
        return bool(self._fresh_status()["began_allreduce"])

    @property
    def allow_retries(self) -> bool:
        return bool(self._status["allow_retries"])

    @property
    def data_for_gather(self) -> bytes:
        return self._spec.gather

    @property
    def deadline(self) -> float | None:
        """The deadline by ``time.time()``, or ``None`` if the step has no timeout."""
        return self._spec.deadline

    def get_timeout(self) -> float | None:
        """The seconds left until the deadline, if there is one."""
        left = self._spec.time_left()
        return None if left is None else max(0.0, left)

    @property
    def weight(self) -> float:
        """This member's weight in the mean. It may be set until the exchange begins."""
        return float(self._fresh_status()["weight"])

    @weight.setter
    def weight(self, weight: float) -> None:
        self._ask(
            "change", change={"weight": _arguments.not_negative("weight", weight)}
        )

    @property
    def scheduled_time(self) -> float | None:
        """When the member expects to be ready. It may be set until the exchange."""
        left = self._fresh_status()["scheduled_in"]
        if left:
            # An operator or another process may have moved it.
            reported = time.time() + left
            known = self._scheduled_time
            if known is None or abs(reported - known) > _SAME_TIME_SECONDS:
                self._scheduled_time = reported
        return self._scheduled_time

    @scheduled_time.setter
    def scheduled_time(self, when: float) -> None:
        when = _arguments.finite("scheduled_time", when)
        self._ask("change", change={"scheduled_in": when - time.time()})
        self._scheduled_time = when

    def done(self) -> bool:
        """Whether the step has ended. The mean is written only by ``result()``."""
        return self._fresh_status()["outcome"] is not None

    def allow_allreduce(self) -> None:
        """Reads the tensors now, and lets the exchange start. It is idempotent."""
        member = self._owner()
        if self._has_ended():
            return
        if member is None:
            self._ask("trigger", loaded=False)
            return
        with self._lock:
            if not self._status["loaded"]:
                member.buffers.copy_in()
                with self._fail_if_unanswered():
                    self._ask("trigger", loaded=True)

    def cancel(self) -> bool:
        """Returns whether the step was cancelled. If too late, call ``result()``."""
        if self._has_ended():
            return bool(self._status["outcome"]["kind"] == "cancelled")
        with self._fail_if_unanswered():
            request = {"type": "cancel", "step": self.id}
            if (member := self._owner()) and self._has_agent_exited(member):
                if _others_may_have_committed(member):
                    member.behind = True
                    raise AgentGone(f"step {self.id} ended with its agent")
                self._end_cancelled()
                return True
            return bool(self._agent.ask(request, self._spec.answer_limit())["in_time"])

    def result(self) -> Result:
        """Waits for the step to end, and writes the mean into the tensors.

        Ctrl-C ends the wait and not the step, so this can be called again.
        """
        with self._fail_if_unanswered():
            while wait := self._next_wait():
                self._ask("wait", **wait)
        return self._write_result()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._result_async().__await__()

    async def _result_async(self) -> Result:
        with self._fail_if_unanswered():
            while wait := self._next_wait():
                request = {"type": "wait", "step": self.id, **wait}
                limit = self._spec.answer_limit()
                try:
                    self._update_status(
                        (await self._agent.ask_async(request, limit))["step"]
                    )
                except Error as error:
                    await asyncio.to_thread(
                        self._survive_agent_loss, request["step"], error
                    )
        return self._write_result()

    def _next_wait(self) -> Message | None:
        """Returns the fields of the next wait request, or ``None`` at the step's end.

        If another process has triggered the step, this first reads the tensors.
        """
        is_owner = self._owner() is not None
        if is_owner and self._status["triggered"] and not self._status["loaded"]:
            self.allow_allreduce()
        return None if self._has_ended() else {"owner": is_owner}

    def _survive_agent_loss(self, step: str, error: Error) -> None:
        """Handles a failed request: restarts the step on a new agent, or raises.

        A restart is safe only if no other member can have committed the round.
        """
        member = self._owner()
        until = self._spec.restart_deadline()
        with self._lock:
            if self.id != step:
                # Another thread has restarted the step, which gave it a new id.
                return
            if member is None:
                raise error
            is_lost = isinstance(error, AgentGone) or self._has_agent_exited(member)
            if not is_lost:
                raise error
            if self._has_ended():
                return
            with self._fail_if_unanswered():
                member.await_agent_exit(step, until)
                if _others_may_have_committed(member):
                    member.behind = True
                    raise AgentGone(
                        f"the agent at {self._agent.path} ended just as a round did, "
                        "and the others may have committed it",
                        "step with weight 0 to take on the others' tensors",
                    )
                if member.buffers.status_record().cancelled:
                    self._end_cancelled()
                    return
                if not self.allow_retries:
                    raise AgentGone(f"lost the agent at {self._agent.path}")
                self._restart_step(member)

    def _has_agent_exited(self, member: Member) -> bool:
        """Returns whether the agent that ran this step has exited."""
        is_disconnected = member.has_lost_agent() and not member.closed
        return is_disconnected or not member.is_with_agent_of(self.id)

    def _restart_step(self, member: Member) -> None:
        """Starts the step on the new agent, with its last weight and trigger."""
        before = self._status
        status_record = member.buffers.status_record()
        weight = (
            before["weight"] if status_record.weight is None else status_record.weight
        )
        options = {"weight": weight, "require_trigger": not before["loaded"]}
        member.reattach(self._spec.restart_deadline(), unless=self._has_ended)
        # Another thread may have cancelled it while there was no agent to tell.
        if self._has_ended():
            return
        status = self._spec.start(member, options, self._scheduled_time)
        if self._has_ended():
            member.abandon()
            return
        status["began_allreduce"] |= before["began_allreduce"]
        self._status = status
        was_triggered = before["triggered"] or status_record.triggered
        if was_triggered and not before["loaded"]:
            self._ask("trigger", loaded=False)

    @contextmanager
    def _fail_if_unanswered(self) -> Iterator[None]:
        """Abandons the step if the agent is silent, so that it cannot succeed later."""
        try:
            with self._spec.silence_is_timeout():
                yield
        except (AgentUnavailable, Timeout) as error:
            if (member := self._owner()) and not self._has_ended():
                member.abandon()
                self._fail_locally(error)
            raise

    def _fail_locally(self, error: Error) -> None:
        self._local_error = error
        self._member = None
        outcome = {"kind": "failed", "fault": {"kind": "other", "text": str(error)}}
        self._status = {**self._status, "stage": "finished", "outcome": outcome}

    def _end_cancelled(self) -> None:
        outcome = {"kind": "cancelled", "text": f"step {self.id} was cancelled"}
        self._status = {**self._status, "stage": "finished", "outcome": outcome}

    def _release_buffers(self, limit: float) -> None:
        """Raises unless this step has ended and the next one may use the buffers."""
        member = self._member
        if member and not self._has_ended() and self._has_agent_exited(member):
            member.behind |= _others_may_have_committed(member)
            self._fail_locally(AgentGone(f"step {self.id} ended with its agent"))
        if not self._has_ended():
            self._update_status(
                self._agent.ask({"type": "status", "step": self.id}, limit)["step"]
            )
        if not self._has_ended():
            raise Error(
                f"step {self.id} is still under way: take one at a time",
                "call result() or cancel() on it first",
            )
        if self._holds_mean():
            raise Error(
                f"step {self.id} has a mean that is not yet in the tensors",
                "call result() on it first",
            )

    def _holds_mean(self) -> bool:
        """Whether the step has committed, and its mean is still to be written."""
        with self._lock:
            is_done = self._has_ended() and self._status["outcome"]["kind"] == "done"
            return is_done and self._member is not None

    def _write_result(self) -> Result:
        """Writes the mean and returns the result, or raises the step's error."""
        outcome = self._status["outcome"]
        if self._local_error or outcome["kind"] != "done":
            error = self._local_error or error_of(outcome)
            if (
                self._member
                and outcome.get("fault", {}).get("kind") == "outcome_unknown"
            ):
                self._member.behind = True
            self._member = None
            raise error
        if self._owner():
            with self._lock, interrupts_deferred():
                if self._member:
                    self._member.write_mean(outcome, self.id)
                self._member = None
        members = list(outcome["members"])
        gathered = dict(zip(members, map(bytes, outcome["gathered"]), strict=True))
        return Result(
            members,
            gathered,
            outcome["number"],
            outcome["seconds"],
            outcome["weight"],
            outcome["attempt"],
            dict(zip(members, outcome.get("parents", []), strict=False)),
            outcome.get("auxiliaries", []),
        )

    def _owner(self) -> Member | None:
        """Returns the member, if this is the control that may touch its tensors."""
        member = self._member
        return member if member and member.pid == os.getpid() else None

    def _has_ended(self) -> bool:
        return self._status["outcome"] is not None

    def _fresh_status(self) -> Message:
        if not self._has_ended():
            self._ask("status")
        return self._status

    def _ask(self, kind: str, **fields: Any) -> None:
        """Sends a request about this step, and updates the status from the reply."""
        while True:
            request = {"type": kind, "step": self.id, **fields}
            try:
                reply = self._agent.ask(request, self._spec.answer_limit())
            except Error as error:
                self._survive_agent_loss(request["step"], error)
                if self._has_ended():
                    return
            else:
                self._update_status(reply["step"])
                return

    def _update_status(self, status: Message) -> None:
        # Replies to two threads may arrive out of order, so never go back to an earlier
        # status.
        known = self._status
        current = status["id"] == known["id"] and status["loaded"] >= known["loaded"]
        if current and not self._has_ended():
            began = status["began_allreduce"] or known["began_allreduce"]
            self._status = {**status, "began_allreduce": began}
        for warning in status["warnings"]:
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                warnings.warn(warning, RuntimeWarning, stacklevel=4)


def _others_may_have_committed(member: Member) -> bool:
    """Returns whether the member's lost agent had the whole mean when it exited."""
    return member.buffers.status_record().mean_is_complete


def _handed_over(
    path: str, status: Message, spec: StepSpec, scheduled_time: float | None
) -> StepControl:
    """Unpickles a control, which can steer the step but not touch the tensors."""
    return StepControl(Agent(path), status, spec, scheduled_time)


def error_of(outcome: Message) -> Error:
    """Returns the exception for the outcome of a step that has no result."""
    if outcome["kind"] == "cancelled":
        return Cancelled(outcome["text"])
    if outcome["kind"] == "timed_out":
        return Timeout(outcome["text"])
    fault = outcome.get("fault") or {
        "kind": "other",
        "text": f"the step ended: {outcome}",
    }
    kind = {"mismatch": Mismatch, "not_finite": NotFinite}.get(
        fault["kind"], StepFailed
    )
    error = kind(fault["text"], outcome.get("hint"))
    error.kind = fault["kind"]
    error.member = fault.get("member")
    return error
