"""Drives one round's all-reduce to its end, through retries and agent restarts.

Start at ``Exchange.poll``. In this file a *step* is not an optimizer step. It is the
agent's term for this member's part in one try at the round.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from zwerm._training.layout import hint_for_mismatch
from zwerm._training.outage import NO_PROGRESS_SECONDS, Outage
from zwerm._training.rounds import Round, RoundMetadata
from zwerm._training.run_status import RunStatus
from zwerm._training.session import TrainingSession
from zwerm._training.step_status import StepStatus
from zwerm.control import error_of
from zwerm.errors import AgentUnavailable, Timeout

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0
"""How long past the timeout a step that could not be cancelled may still finish."""
_WARN_AFTER_SECONDS = 30.0

StopCondition = Callable[[StepStatus, RunStatus], bool]
"""Decides from the step's status and the run's whether to stop waiting."""


class Ending(Enum):
    """Why a step ended without a committed round."""

    SKIPPED = auto()
    """The step was cancelled, or no member had anything to add."""
    BEHIND = auto()
    """The run has a newer state than this member."""
    DRIFTED = auto()
    """This member is at the run's round, but its parameters differ."""


class Pending(Enum):
    """Why a round has no result yet, so that it must be polled again."""

    WAITING = auto()
    """The step is under way, or the agent cannot be reached."""
    RETRYING = auto()
    """The step failed, and a new step must take its place."""


def conclude(session: TrainingSession) -> Round | Ending | Pending:
    """Clears the session's finished step, and returns what it led to."""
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
    return endings.get(kind, Pending.RETRYING)


def awaits_unjoined_members(step: StepStatus) -> bool:
    """Returns whether the step waits for members that have not joined the run.

    ``waiting_for`` names only members that have joined. So if it is empty and there is
    still no group, the missing members are ones that the run does not have yet.
    """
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
        self._should_stop = stop
        """Given only while the member is closing."""
        self._session = session
        self._metadata = meta
        self._weight = meta.samples
        self._encoded_metadata = meta.encode()
        self._timeout = timeout
        self._began = time.monotonic()
        self._outage = Outage()
        self._has_warned = False
        self._is_wait_expected = False
        """True if the member waits for a known reason. The step is then retried when it
        times out by the agent's default limit."""
        self.run_status = RunStatus()
        """The run's status at the last poll. Empty unless the step is waiting."""

    def poll(self) -> Round | Ending | Pending:
        """Advances the round briefly. Call it again while the result is ``Pending``."""
        self.run_status = RunStatus()
        try:
            result = self._advance()
            self._outage.error = None
        except AgentUnavailable as error:
            self._outage.record(error)
            result = Pending.WAITING
        if isinstance(result, Pending):
            self._check_deadline()
        return result

    def leave_unresolved(self) -> None:
        """Drops the step, if there is one, without learning its outcome.

        The others may still commit the round, so the member declares itself unsure.
        """
        if self._session.step:
            self._session.declare_unsure()

    def _advance(self) -> Round | Ending | Pending:
        """Starts or triggers the step if needed, and waits briefly for its outcome."""
        session = self._session
        if session.step is None:
            session.begin(self._weight, self._encoded_metadata, self._time_left())
        elif not session.step["loaded"]:
            session.trigger(self._weight, self._encoded_metadata, self._time_left())
        step = session.wait(_POLL_SECONDS)
        if not (outcome := step["outcome"]):
            self.run_status = run_status = session.run_status()
            self._is_wait_expected = self._may_wait_long(step, run_status)
            self._warn_if_waiting_long(step)
            if (
                self._should_stop
                and self._should_stop(step, run_status)
                and session.cancel()
            ):
                session.abandon()
                session.was_empty = False
                return Ending.SKIPPED
            return Pending.WAITING
        result = conclude(session)
        fault = outcome.get("fault", {})
        if fault.get("kind") == "not_finite" and fault["member"] == session.member.name:
            # The retry leaves this member's tensors out, and tells the others why.
            self._weight = 0
            self._encoded_metadata = replace(
                self._metadata, samples=0, not_finite=True
            ).encode()
        # The agent times a step out when it makes no progress. That is no error if the
        # script set its own limit, which `_check_deadline` enforces, or if the wait has
        # a known reason, or if the step ran out while the member was still computing.
        has_own_limit = self._timeout is not None
        may_retry = has_own_limit or self._is_wait_expected or not step["loaded"]
        if outcome["kind"] == "timed_out" and not may_retry:
            raise error_of(outcome)
        return result

    def _time_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._began + self._timeout - time.monotonic())

    def _may_wait_long(self, step: StepStatus, run_status: RunStatus) -> bool:
        """Returns whether the step is in one of the waits that may rightly be long."""
        # This lasts until a partition heals.
        awaits_quorum = step["wait"]["kind"] == "quorum"
        # A joiner has its own time limit.
        awaits_joiner = bool(run_status.joiners)
        # A closing member waits for as long as the others train.
        awaits_end = bool(self._should_stop and step["waiting_for"])
        return awaits_quorum or awaits_joiner or awaits_end

    def _warn_if_waiting_long(self, step: StepStatus) -> None:
        """Warns once about a wait that may never end."""
        wait = step["wait"]
        may_never_end = (
            awaits_unjoined_members(step)
            or wait["kind"] == "quorum"
            or self._should_stop
        )
        if (
            may_never_end
            and wait["seconds"] > _WARN_AFTER_SECONDS
            and not self._has_warned
        ):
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
                self.leave_unresolved()
                raise self._outage.error
        if overdue < 0:
            return
        wait = (session.step and session.step["wait"]) or {"text": "a group"}
        try:
            is_cancelled = session.step is None or session.cancel()
        except AgentUnavailable:
            is_cancelled = False
        if is_cancelled:
            # No round can include the step now, so the member need not become unsure.
            session.abandon()
        elif overdue < _GRACE_SECONDS:
            return
        self.leave_unresolved()
        name = session.member.name
        awaited = wait["text"]
        raise Timeout(f"{name} timed out after {timeout:g}s, waiting for {awaited}")
