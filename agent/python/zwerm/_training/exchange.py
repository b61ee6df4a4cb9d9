"""Drives one round's all-reduce to its end, through retries and agent restarts.

Start at ``Exchange.poll``. In this file a *step* is not an optimizer step. It is the
agent's term for this member's part in one try at the round.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from zwerm._connection import Message
from zwerm._training.layout import hint_for_mismatch
from zwerm._training.outage import NO_PROGRESS_SECONDS, Outage
from zwerm._training.rounds import Round, RoundMetadata
from zwerm._training.run_status import RunStatus
from zwerm._training.session import TrainingSession
from zwerm.control import error_of
from zwerm.errors import AgentUnavailable, Timeout

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0
_WARN_AFTER_SECONDS = 30.0

StopCondition = Callable[[Message, RunStatus], bool]
"""Decides from the step's status and the run's whether to stop waiting."""


class Ending(Enum):
    """Why a step ended without a committed round."""

    SKIPPED = auto()
    """The step was cancelled, or no member had anything to add."""
    BEHIND = auto()
    """The run has a newer state than this member."""
    DRIFTED = auto()
    """This member is at the run's round, but its parameters differ."""


def conclude(session: TrainingSession) -> Round | Ending | None:
    """Clears the session's finished step, and returns what it led to.

    ``None`` means that the step failed, and should be retried.
    """
    assert session.step is not None
    outcome = session.step["outcome"]
    session.step = None
    if outcome["kind"] == "done":
        return Round.from_outcome(outcome)
    kind = outcome.get("fault", outcome)["kind"]
    session.was_empty = kind == "zero_weights"
    if kind == "mismatch":
        hint = hint_for_mismatch(outcome["fault"]["text"]) or outcome.get("hint")
        raise error_of({**outcome, "hint": hint})
    if kind == "outcome_unknown":
        session.declare_unsure()
    endings = {
        "cancelled": Ending.SKIPPED,
        "zero_weights": Ending.SKIPPED,
        "behind": Ending.BEHIND,
        "drifted": Ending.DRIFTED,
    }
    return endings.get(kind)


def is_stranded(step: Message) -> bool:
    """Returns whether the step waits for members that have not joined the run."""
    return step["stage"] == "looking_for_group" and not step["waiting_for"]


class Exchange:
    """One round's all-reduce, which the leader polls until it ends.

    The contribution is in the staging buffers, which must not change meanwhile.
    """

    def __init__(
        self,
        session: TrainingSession,
        meta: RoundMetadata,
        timeout: float | None,
        stop: StopCondition | None = None,
    ) -> None:
        self._stop = stop
        self._session = session
        self._metadata = meta
        self._weight = meta.samples
        self._gather = meta.encode()
        self._timeout = timeout
        self._began = time.monotonic()
        self._outage = Outage()
        self._has_warned = False
        self._is_wait_expected = False
        """True if the member waits for a known reason. The step is then retried when it
        times out by the agent's default limit."""
        self.run_status = RunStatus()
        """The run's status at the last poll. Empty unless the step is waiting."""

    def poll(self) -> Round | Ending | None:
        """Advances the round briefly. Returns ``None`` if it must be called again."""
        self.run_status = RunStatus()
        try:
            ending = self._advance()
            self._outage.error = None
        except AgentUnavailable as error:
            self._outage.record(error)
            ending = None
        if ending is None:
            self._check_deadline()
        return ending

    def give_up(self) -> None:
        """Abandons the round, which the other members may still commit."""
        if self._session.step:
            self._session.declare_unsure()

    def _advance(self) -> Round | Ending | None:
        """Starts or triggers the step if needed, and waits briefly for its outcome.

        After a failed step it returns ``None``, and the next call starts a new step.
        """
        session = self._session
        if session.step is None:
            session.begin(self._weight, self._gather, self._time_left())
        elif not session.step["loaded"]:
            session.trigger(self._weight, self._gather, self._time_left())
        step = session.wait(_POLL_SECONDS)
        if not (outcome := step["outcome"]):
            self.run_status = run_status = session.run_status()
            self._is_wait_expected = self._may_wait_long(step, run_status)
            self._warn_if_stranded(step)
            if self._stop and self._stop(step, run_status) and session.cancel():
                session.abandon()
                session.was_empty = False
                return Ending.SKIPPED
            return None
        ending = conclude(session)
        fault = outcome.get("fault", {})
        if fault.get("kind") == "not_finite" and fault["member"] == session.member.name:
            self._weight = 0
            self._gather = replace(self._metadata, samples=0, not_finite=True).encode()
        may_retry = (
            self._timeout is not None or self._is_wait_expected or not step["loaded"]
        )
        if outcome["kind"] == "timed_out" and not may_retry:
            raise error_of(outcome)
        return ending

    def _time_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._began + self._timeout - time.monotonic())

    def _may_wait_long(self, step: Message, run_status: RunStatus) -> bool:
        """Returns whether the step is in one of the waits that may rightly be long."""
        # This lasts until a partition heals.
        awaits_quorum = step["wait"]["kind"] == "quorum"
        # A joiner has its own time limit.
        awaits_joiner = bool(run_status.joiners)
        # A closing member waits for as long as the others train.
        awaits_end = bool(self._stop and step["waiting_for"])
        return awaits_quorum or awaits_joiner or awaits_end

    def _warn_if_stranded(self, step: Message) -> None:
        """Warns once about a wait that may never end."""
        wait = step["wait"]
        is_long = is_stranded(step) or wait["kind"] == "quorum" or self._stop
        if is_long and wait["seconds"] > _WARN_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            text = (
                f"{step['member']} is waiting in run {step['run']!r} for {wait['text']}"
            )
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _check_deadline(self) -> None:
        """Cancels the step and raises, if the round or an outage is overdue."""
        session = self._session
        timeout = self._timeout
        overdue = -1.0 if timeout is None else time.monotonic() - self._began - timeout
        if self._outage.error:
            is_outage_too_long = (
                self._outage.seconds() > NO_PROGRESS_SECONDS
                if timeout is None
                else overdue >= 0
            )
            if is_outage_too_long:
                self.give_up()
                raise self._outage.error
        if overdue < 0:
            return
        wait = (session.step or {}).get("wait") or {"text": "a group"}
        try:
            in_time = session.step is None or session.cancel()
        except AgentUnavailable:
            in_time = False
        if in_time:
            session.abandon()
        elif overdue < _GRACE_SECONDS:
            return
        self.give_up()
        name = session.member.name
        awaited = wait["text"]
        raise Timeout(f"{name} timed out after {timeout:g}s, waiting for {awaited}")
