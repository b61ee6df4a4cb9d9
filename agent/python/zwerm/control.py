"""The control of one step: watching it, steering it, and taking its result."""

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
from zwerm._terms import Terms
from zwerm.errors import (
    AgentUnavailable,
    Cancelled,
    Error,
    Mismatch,
    NotFinite,
    StepFailed,
    Timeout,
)


class Stage(str, Enum):
    """Each compares equal to its name in lower case."""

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
    """Names this result. Members that hold the same id hold the same bits."""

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
        terms: Terms,
        scheduled_time: float | None,
        member: Member | None = None,
    ) -> None:
        self._agent = agent
        self._status = status
        self._terms = terms
        self._scheduled_time = scheduled_time
        self._member = member
        self._given_up: Error | None = None
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._take(status)

    def __reduce__(self) -> tuple[Any, ...]:
        return _handed_over, (
            self._agent.path,
            self._status,
            self._terms,
            self._scheduled_time,
        )

    def __repr__(self) -> str:
        return f"<StepControl {self.id} of run {self._status['run']!r}>"

    @property
    def id(self) -> str:
        """As ``zwerm step list`` shows it."""
        return str(self._status["id"])

    @property
    def stage(self) -> Stage:
        return Stage(self._current()["stage"])

    @property
    def waiting_for(self) -> list[str]:
        """The members that it is waiting for."""
        return list(self._current()["waiting_for"])

    @property
    def triggered(self) -> bool:
        return bool(self._current()["triggered"])

    @property
    def began_allreduce(self) -> bool:
        """Set on first entering the exchange, and never cleared."""
        return bool(self._current()["began_allreduce"])

    @property
    def allow_retries(self) -> bool:
        return bool(self._status["allow_retries"])

    @property
    def data_for_gather(self) -> bytes:
        return self._terms.gather

    @property
    def deadline(self) -> float | None:
        """By ``time.time()``; ``None`` if the step has no timeout."""
        return self._terms.deadline

    def get_timeout(self) -> float | None:
        """The seconds left until the deadline, if there is one."""
        ends = self._terms.ends
        return None if ends is None else max(0.0, ends - time.monotonic())

    @property
    def weight(self) -> float:
        """It may be set until the exchange begins."""
        return float(self._current()["weight"])

    @weight.setter
    def weight(self, weight: float) -> None:
        self._ask(
            "change", change={"weight": _arguments.not_negative("weight", weight)}
        )

    @property
    def scheduled_time(self) -> float | None:
        """When it expects to be ready. It may be set until the exchange begins."""
        left, known = self._current()["scheduled_in"], self._scheduled_time
        # An operator or another process may have moved it.
        if left and (known is None or abs(time.time() + left - known) > 0.25):
            self._scheduled_time = time.time() + left
        return self._scheduled_time

    @scheduled_time.setter
    def scheduled_time(self, when: float) -> None:
        when = _arguments.finite("scheduled_time", when)
        self._ask("change", change={"scheduled_in": when - time.time()})
        self._scheduled_time = when

    def done(self) -> bool:
        """Whether the step has ended. The mean is written only by ``result()``."""
        return self._current()["outcome"] is not None

    def allow_allreduce(self) -> None:
        """Reads the tensors now, and lets the exchange start. Twice does no harm."""
        member = self._owner()
        if self._has_ended():
            return
        if member is None:
            self._ask("trigger", loaded=False)
            return
        with self._lock:
            if not self._status["loaded"]:
                member.buffers.copy_in()
                with self._final_if_unanswered():
                    self._ask("trigger", loaded=True)

    def cancel(self) -> bool:
        """Says whether it came in time. If not, ``result()`` gives the outcome."""
        if self._has_ended():
            return bool(self._status["outcome"]["kind"] == "cancelled")
        with self._final_if_unanswered():
            request = {"type": "cancel", "step": self.id}
            if (member := self._owner()) and self._is_orphan(member):
                if member.buffers.slate().mean_is_whole:
                    member.behind = True
                    raise AgentGone(f"step {self.id} ended with its agent")
                self._end_cancelled()
                return True
            return bool(self._agent.ask(request, self._terms.answer_limit())["in_time"])

    def result(self) -> Result:
        """Waits for the step to end, and writes the mean into the tensors.

        Ctrl-C ends the wait and not the step, so this can be called again.
        """
        with self._final_if_unanswered():
            while wait := self._next_wait():
                self._ask("wait", **wait)
        return self._conclude()

    def __await__(self) -> Generator[Any, None, Result]:
        return self._result_async().__await__()

    async def _result_async(self) -> Result:
        with self._final_if_unanswered():
            while wait := self._next_wait():
                request = {"type": "wait", "step": self.id, **wait}
                limit = self._terms.answer_limit()
                try:
                    self._take((await self._agent.ask_async(request, limit))["step"])
                except Error as error:
                    await asyncio.to_thread(self._outlive_agent, request["step"], error)
        return self._conclude()

    def _next_wait(self) -> Message | None:
        owner = self._owner() is not None
        if owner and self._status["triggered"] and not self._status["loaded"]:
            self.allow_allreduce()
        return None if self._has_ended() else {"owner": owner}

    def _outlive_agent(self, step: str, error: Error) -> None:
        """Starts the step again on the next agent if that is safe, or raises."""
        member, until = self._owner(), self._terms.restart_deadline()
        with self._lock:
            if self.id != step:
                return
            if member is None or not (
                isinstance(error, AgentGone) or self._is_orphan(member)
            ):
                raise error
            if self._has_ended():
                return
            with self._final_if_unanswered():
                member.await_end_of_agent(step, until)
                if member.buffers.slate().mean_is_whole:
                    member.behind = True
                    raise AgentGone(
                        f"the agent at {self._agent.path} ended just as a round did, "
                        "and the others may have committed it",
                        "step with weight 0 to take on the others' tensors",
                    )
                if member.buffers.slate().cancelled:
                    self._end_cancelled()
                    return
                if not self.allow_retries:
                    raise AgentGone(f"lost the agent at {self._agent.path}")
                self._start_again(member)

    def _is_orphan(self, member: Member) -> bool:
        lost = member.has_lost_agent() and not member.closed
        return lost or not member.is_with_agent_of(self.id)

    def _start_again(self, member: Member) -> None:
        before, slate = self._status, member.buffers.slate()
        weight = before["weight"] if slate.weight is None else slate.weight
        options = {"weight": weight, "require_trigger": not before["loaded"]}
        member.reattach(self._terms.restart_deadline(), unless=self._has_ended)
        # Another thread may have cancelled it while there was no agent to tell.
        if self._has_ended():
            return
        status = self._terms.start(member, options, self._scheduled_time)
        if self._has_ended():
            member.abandon()
            return
        status["began_allreduce"] |= before["began_allreduce"]
        self._status = status
        if (before["triggered"] or slate.triggered) and not before["loaded"]:
            self._ask("trigger", loaded=False)

    @contextmanager
    def _final_if_unanswered(self) -> Iterator[None]:
        """A step that was reported to have failed must stay failed."""
        try:
            with self._terms.silence_is_timeout():
                yield
        except (AgentUnavailable, Timeout) as error:
            if (member := self._owner()) and not self._has_ended():
                member.abandon()
                self._give_up(error)
            raise

    def _give_up(self, error: Error) -> None:
        self._given_up, self._member = error, None
        outcome = {"kind": "failed", "fault": {"kind": "other", "text": str(error)}}
        self._status = {**self._status, "stage": "finished", "outcome": outcome}

    def _end_cancelled(self) -> None:
        outcome = {"kind": "cancelled", "text": f"step {self.id} was cancelled"}
        self._status = {**self._status, "stage": "finished", "outcome": outcome}

    def _make_way(self, limit: float) -> None:
        """Gives up the buffers to the member's next step."""
        if self._member and not self._has_ended() and self._is_orphan(self._member):
            self._member.behind |= self._member.buffers.slate().mean_is_whole
            self._give_up(AgentGone(f"step {self.id} ended with its agent"))
        if not self._has_ended():
            self._take(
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

    def _conclude(self) -> Result:
        outcome = self._status["outcome"]
        if self._given_up or outcome["kind"] != "done":
            error = self._given_up or error_of(outcome)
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
                    self._member.take_mean(outcome, self.id)
                self._member = None
        members = list(outcome["members"])
        gathered = dict(zip(members, map(bytes, outcome["gathered"]), strict=True))
        return Result(
            members,
            gathered,
            outcome["number"],
            outcome["seconds"],
            outcome.get("weight"),
            outcome["attempt"],
            dict(zip(members, outcome.get("parents", []), strict=False)),
            outcome.get("auxiliaries", []),
        )

    def _owner(self) -> Member | None:
        """The member, if this is the control that reads and writes its tensors."""
        member = self._member
        return member if member and member.pid == os.getpid() else None

    def _has_ended(self) -> bool:
        return self._status["outcome"] is not None

    def _current(self) -> Message:
        if not self._has_ended():
            self._ask("status")
        return self._status

    def _ask(self, kind: str, **fields: Any) -> None:
        while True:
            request = {"type": kind, "step": self.id, **fields}
            try:
                reply = self._agent.ask(request, self._terms.answer_limit())
            except Error as error:
                self._outlive_agent(request["step"], error)
                if self._has_ended():
                    return
            else:
                self._take(reply["step"])
                return

    def _take(self, status: Message) -> None:
        # Replies to two threads may overtake each other, and these facts are final.
        known = self._status
        current = status["id"] == known["id"] and status["loaded"] >= known["loaded"]
        if current and not self._has_ended():
            began = status["began_allreduce"] or known["began_allreduce"]
            self._status = {**status, "began_allreduce": began}
        for warning in status["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                warnings.warn(warning, RuntimeWarning, stacklevel=4)


def _handed_over(
    path: str, status: Message, terms: Terms, scheduled_time: float | None
) -> StepControl:
    return StepControl(Agent(path), status, terms, scheduled_time)


def error_of(outcome: Message) -> Error:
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
    error.kind, error.member = fault["kind"], fault.get("member")
    return error
