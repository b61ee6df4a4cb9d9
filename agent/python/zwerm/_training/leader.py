"""The leader rank decides at each step whether a round or a catch-up is due.

Start at ``Leader.plan_step``, whose ``StepPlan`` all ranks then carry out.
"""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zwerm._member import RESTART_LIMIT_SECONDS
from zwerm._training import snapshot
from zwerm._training.checkpoints import Checkpoints
from zwerm._training.exchange import Ending, conclude
from zwerm._training.outage import Outage
from zwerm._training.reporter import Reporter
from zwerm._training.round_timer import RoundTimer
from zwerm._training.run_status import RunStatus
from zwerm._training.session import TrainingSession
from zwerm.errors import AgentUnavailable, Error


@dataclass(frozen=True)
class StepPlan:
    """What all ranks must do in the current step."""

    is_due: bool = False
    """A round is due."""
    is_forced: bool = False
    """An operator has requested the round."""
    snapshot_wanted: bool = False
    """A joiner waits for a snapshot."""
    ending: Ending | None = None
    """Why the member must catch up first, if it must."""
    checkpoint: bool = False
    """A checkpoint is due."""


class Leader:
    """The part of a member that only its first rank has. It talks to the agent."""

    def __init__(
        self,
        session: TrainingSession,
        timer: RoundTimer,
        checkpoints: Checkpoints,
        min_members: int,
    ) -> None:
        self.checkpoints = checkpoints
        self.session = session
        self.timer = timer
        self._member_count = self._min_members = min_members
        self._reporter = Reporter()
        self.former_run = (0, False)
        """The last round of an earlier run of this name, and whether that run ended."""
        self.start_snapshot: Any = None
        """A snapshot of the state that the member's first step must start from."""

    def is_current(self) -> bool:
        """Returns whether the member holds the newest state that any agent knows of."""
        return self.session.run_status(fresh=True).is_current

    def await_status(self, fresh: bool = False, ends_run: bool = False) -> RunStatus:
        """Like ``TrainingSession.run_status``, but waits for an agent's restart."""
        outage = Outage()
        while True:
            try:
                return self.session.run_status(fresh, ends_run)
            except AgentUnavailable as error:
                if outage.seconds() > RESTART_LIMIT_SECONDS:
                    raise
                outage.record(error)

    def plan_step(self, samples: float, loss: float | None, usable: bool) -> StepPlan:
        """Counts and reports a step, and decides what else must happen in it."""
        session = self.session
        timer = self.timer
        timer.count_step(samples, usable)
        run_status = self.report(samples, loss)
        if not session.lineage.round and run_status.reached is not None:
            self.former_run = run_status.reached
        self._member_count = max(self._min_members, run_status.members)
        # A step that was begun early may have ended while the member computed.
        step = session.step
        ending = conclude(session) if step and step["outcome"] else None
        if ending is Ending.SKIPPED:
            timer.restart(keep=True)
            return StepPlan(snapshot_wanted=run_status.snapshot_wanted)
        if ending is Ending.BEHIND:
            return StepPlan(ending=ending)
        if session.step is None and run_status.relation == "behind":
            return StepPlan(ending=Ending.BEHIND)
        is_forced = run_status.round_requested
        has_group = step is not None and step["stage"] == "awaiting_trigger"
        are_others_waiting = timer.joined_mid_period and has_group
        is_due = is_forced or are_others_waiting or timer.is_due(self._member_count)
        drift = Ending.DRIFTED if ending is Ending.DRIFTED else None
        checkpoint = not drift and self.checkpoints.is_due(run_status)
        return StepPlan(
            is_due, is_forced, run_status.snapshot_wanted, drift, checkpoint
        )

    def report(self, samples: float, loss: float | None) -> RunStatus:
        """Reports a step. The status is empty if the agent cannot be reached."""
        session = self.session

        def send(**fields: Any) -> RunStatus:
            if session.step:
                session.ask_step("status")
            return session.send("report", **fields)

        return self._reporter.report(send, samples, loss) or RunStatus()

    def end_step(self) -> None:
        """Ends a step. If a round follows the next step, starts finding its group."""
        session = self.session
        timer = self.timer
        is_round_near = timer.joined_mid_period or timer.is_due(
            self._member_count, steps_ahead=1
        )
        can_begin = session.step is None and not session.member.closed
        if is_round_near and can_begin and not self._reporter.is_backing_off():
            with suppress(AgentUnavailable):
                session.begin()
        timer.mark_compute_start()

    def offer_snapshot(self, state: Any, is_start_state: bool) -> None:
        """Hands the agent a snapshot for joiners.

        If the snapshot cannot be made, its error is offered instead, and the joiner
        raises it.
        """
        state["zwerm"]["declared"] = self.session.lineage.digest
        try:
            fd = snapshot.write(state)
        except (Error, OSError, MemoryError) as error:
            text = f"{self.session.member.name} cannot give its state: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            fd = snapshot.write({"error": text})
        try:
            self.offer_file(fd, is_start_state)
        finally:
            os.close(fd)

    def offer_file(self, fd: int, is_start_state: bool) -> None:
        """Offers a snapshot's file. A start state is kept as ``start_snapshot`` too."""
        if is_start_state:
            self.start_snapshot = snapshot.read(fd)
        with suppress(AgentUnavailable):
            self.session.send("offer", fds=[fd])
