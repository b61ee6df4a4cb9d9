"""Runs a member's last rounds, after its script has finished training.

The member shares its remaining work, and then takes part at weight 0 until a whole
group has nothing left to add. That ends the run, and the agents store the final model.
All ranks make every call.

Start at ``Closing.run``.
"""

import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from zwerm._training.allreduce_loop import AllReduceLoop
from zwerm._training.checkpoints import CheckpointKind
from zwerm._training.exchange import awaits_unjoined_members
from zwerm._training.leader import Leader
from zwerm._training.outage import NO_PROGRESS_SECONDS
from zwerm._training.run_status import RunStatus
from zwerm._training.step_status import StepStatus
from zwerm.errors import Error, Timeout

_POLL_SECONDS = 0.05
_STRANDED_SECONDS = 15.0
"""After this long, the last round stops waiting for members that have not joined."""


class _Next(Enum):
    """What a closing member does next."""

    SHARE = auto()
    """Take part in a round, with its remaining work."""
    FOLLOW = auto()
    """Take part in a round at weight 0."""
    END = auto()
    """Wait for the final checkpoint, since all members have finished."""
    LEAVE = auto()


class Closing:
    """The closing procedure of one member.

    With ``waits``, the member stays until all have finished. ``is_blocked`` returns
    whether the run has a member that cannot step while this one waits.
    """

    def __init__(
        self, loop: AllReduceLoop, waits: bool, is_blocked: Callable[[], bool]
    ) -> None:
        self._loop = loop
        self._waits_for_all = waits
        self._is_blocked = is_blocked
        self._is_stranded = False
        """Whether the member has waited too long for members that have not joined."""
        self._has_followed = False
        """Whether the member has tried a round at weight 0."""
        self._has_checkpointed = False

    def run(self) -> None:
        """Takes part in the last rounds, and waits for the final checkpoint.

        Errors become warnings, since the member has a model either way.
        """
        loop = self._loop
        try:
            choice = loop.from_leader(self._choose_next)
            while choice in (_Next.SHARE, _Next.FOLLOW):
                loop.last_round(choice is _Next.SHARE, self._should_stop_waiting)
                choice = loop.from_leader(self._choose_next)
            if choice is _Next.END:
                self._await_final_checkpoint()
        except Error as error:
            self._loop.warn(
                f"left before the run's end, with a model of its own: {error}"
            )

    def _choose_next(self, leader: Leader) -> _Next:
        """Decides from the member's work and the run's status what comes next."""
        has_work = bool(leader.timer.samples)
        session = leader.session
        has_trained_in_run = self._loop.has_stepped and session.lineage.round
        if not has_work and not has_trained_in_run:
            return _Next.LEAVE
        if self._is_blocked():
            if has_work:
                self._loop.warn(
                    "left with unshared work, as its thread has another member"
                )
            return _Next.LEAVE
        if not has_work or self._is_stranded:
            self._loop.declare_closing(leader)
        run_status = leader.await_status(fresh=True)
        if has_work:
            return _Next.SHARE
        if run_status.working and not self._waits_for_all:
            return _Next.LEAVE
        # Only a group in which nobody had work proves that the other members have
        # finished. Without one, they may just be unreachable.
        has_met_idle_group = (
            self._has_followed and session.was_empty and not run_status.working
        )
        have_all_finished = has_met_idle_group or run_status.has_ended
        if have_all_finished and run_status.is_current:
            return _Next.END
        self._has_followed = True
        session.was_empty = False
        return _Next.FOLLOW

    def _should_stop_waiting(self, step: StepStatus, run_status: RunStatus) -> bool:
        """Returns whether to give up on the round that is waiting for a group."""
        if not self._is_stranded and awaits_unjoined_members(step):
            self._is_stranded = step["wait"]["seconds"] > _STRANDED_SECONDS
            if self._is_stranded:
                return True
        is_late = step["wait"]["seconds"] > _STRANDED_SECONDS
        if is_late and step["wait"]["kind"] == "quorum" and not self._waits_for_all:
            raise Timeout(f"it was waiting for {step['wait']['text']}")
        leaves_others_working = bool(run_status.working) and not self._waits_for_all
        is_over = run_status.has_ended or leaves_others_working
        is_done_following = self._has_followed and is_over
        return self._is_blocked() or is_done_following

    def _await_final_checkpoint(self) -> None:
        """Returns when the final checkpoint has all its copies.

        The machines may be switched off as soon as their scripts end.
        """
        loop = self._loop
        until = time.monotonic() + (loop.timeout or NO_PROGRESS_SECONDS)
        poll = partial(self._poll_final_checkpoint, until=until)
        try:
            while (must_write := loop.from_leader(poll)) is not None:
                if must_write:
                    self._has_checkpointed = True
                    loop.checkpoint(CheckpointKind.FINAL)
        except Error as error:
            self._loop.warn(f"left before the run's final checkpoint was kept: {error}")

    def _poll_final_checkpoint(self, leader: Leader, until: float) -> bool | None:
        """Returns whether to write the checkpoint now, or ``None`` to stop polling."""
        run_status = leader.await_status(ends_run=True)
        progress = run_status.final_checkpoint
        is_stored = progress["copies"] and not progress["copies_due"]
        if is_stored or leader.checkpoints.every.resumes == "never":
            return None
        if not progress["copies"] and not progress["is_writing"]:
            if self._has_checkpointed:
                raise Error(progress["trouble"] or "its agent has lost it")
            if run_status.gives_checkpoints:
                return True
        if time.monotonic() > until:
            raise Timeout("the agents go on writing it", "see `zwerm train list --all`")
        time.sleep(_POLL_SECONDS)
        return False
