"""Drives a member's steps and rounds in the modes that all-reduce.

Those are ``gradients``, ``local`` and ``diloco``. All ranks call every method.

Start at ``AllReduceLoop.step``. A round goes through ``_run_round``, ``_exchange`` and
``_apply``. A member that is behind the run goes through ``_catch_up``.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from zwerm._interrupts import interrupts_deferred
from zwerm._training import history
from zwerm._training.catching_up import CatchingUp, Loaded
from zwerm._training.checkpoints import CheckpointKind
from zwerm._training.components import Components
from zwerm._training.exchange import Ending, Exchange, Pending, StopCondition
from zwerm._training.leader import Leader
from zwerm._training.modes.base import GradientConsumer
from zwerm._training.options import Checkpointing, Policy
from zwerm._training.outliers import NOT_FINITE, report_left_out
from zwerm._training.replica import Replica, RoundOutcome
from zwerm._training.rounds import Lineage, Round, RoundMetadata
from zwerm._training.state_publisher import StatePublisher


class AllReduceLoop(StatePublisher):
    """Runs each optimizer step, and the round, catch-up or checkpoint that it needs."""

    def __init__(
        self,
        components: Components,
        replica: Replica,
        make_leader: Callable[[Lineage], Leader],
        policy: Policy,
        checkpointing: Checkpointing,
        run: str,
    ) -> None:
        super().__init__(
            components.ranks, replica, make_leader, policy, checkpointing, run
        )
        self.callbacks: list[Callable[[int], object]] = []
        """Each is called with the round's number, after a round or a catch-up."""
        self._components = components
        self._policy = policy
        # A weak reference, so that a dropped optimizer is freed and leaves at once.
        self._catching_up = CatchingUp(weakref.proxy(self), components.inner)
        self._should_stop: StopCondition | None = None
        """Set while the member is closing: says when to stop waiting for a round."""
        self._was_not_finite = False
        """True if work was dropped as not finite, and the others are yet to be told."""
        self._needs_start_check = True
        """True until the first step on a state that has no local progress. See
        ``check_start``."""
        self._round_from_peer = 0
        """Until the first step: the round of the state that a peer supplied."""

    def report(self, loss: float | None) -> None:
        self.on_leader(lambda leader: leader.report(0, loss))

    def record_not_finite(self) -> None:
        self._was_not_finite = True

    def save_timer(self, into: dict[str, Any], with_local: bool) -> None:
        self.on_leader(lambda leader: into.update(leader.timer.save(with_local)))

    def last_round(self, has_work: bool, stop: StopCondition) -> None:
        """Tries one round, or catches up, after the script has finished training."""
        self._should_stop = stop
        with self._without_gradients():
            if ending := self._run_round(is_forced=has_work):
                self._catch_up(ending)

    def synchronize_state(self) -> None:
        """Loads the run's newest state if needed, and offers a snapshot to joiners."""
        is_current = self.from_leader(Leader.is_current)
        if (
            not is_current
            and self._catching_up.load(is_start_state=True) is Loaded.STATE
        ):
            self._round_from_peer = self.replica.round
        else:
            self.offer_snapshot(is_start_state=True)
        self._needs_start_check = not self.from_leader(
            lambda leader: leader.timer.samples
        )
        self.on_leader(lambda leader: leader.checkpoints.restart_interval())

    def restore(self, saved: Any) -> None:
        """Loads the script's checkpoint, unless a peer has supplied a newer state."""
        if (position := self.replica.position_of(saved)) is not None:
            run_status = self.from_leader(
                lambda leader: leader.session.send("compare", position=position)
            )
            history.check_belongs(self.run, position, run_status)
            is_older = position["round"] < self._round_from_peer
            if is_older and not run_status.has_unshared_rounds:
                return
            self.is_state_from_script = True
        with interrupts_deferred():
            self.replica.restore(saved)
            self.declare_state()
        self.on_leader(lambda leader: leader.timer.restore(saved.get("zwerm", {})))
        self.synchronize_state()

    def check_start(self) -> bool:
        """Handles weights that the script loaded after the optimizer was made.

        It checks only at the first step after a state was loaded. If the run has had no
        round, the script's weights become its starting point. Otherwise they would undo
        the run's work, so the run's weights are restored. Returns whether the current
        gradients are still usable.
        """
        needs_check = self._needs_start_check
        self._needs_start_check = False
        self._round_from_peer = 0
        start: Any = self.leader.start_snapshot if self.ranks.is_leader else None
        if self.ranks.is_leader:
            self.leader.start_snapshot = None
        if not needs_check:
            return True
        self.replica.mode.rebase()
        self.replica.buffers.rebase()
        digest = self.replica.digest()
        expected = self.ranks.from_leader(lambda: start.get("zwerm", {}).get("digest"))
        if self.ranks.from_leader(lambda: digest == expected):
            return True
        if expected is None or not self.replica.round:
            self.declare_state()
            return True
        self.replica.restore(start)
        warnings.warn(
            f"the weights of {self.name} were changed after it had the state "
            f"of round {self.replica.round}, and are set back to that",
            RuntimeWarning,
            stacklevel=3,
        )
        return False

    def step(
        self,
        samples: float,
        loss: float | None,
        consume_gradients: GradientConsumer | None,
    ) -> None:
        """Uses one batch's gradients, and has a round or catches up if that is due.

        1. The leader plans the step, and all ranks get the plan.
        2. A checkpoint is written if one is due.
        3. A member that is behind loads the run's state, and drops the batch.
        4. Otherwise the mode consumes the gradients, and a round follows if due.

        ``consume_gradients`` is ``None`` if the gradients are unusable.
        """
        self.has_stepped = True
        usable = consume_gradients is not None
        plan = self.from_leader(lambda leader: leader.plan_step(samples, loss, usable))
        if plan.checkpoint:
            self.checkpoint(CheckpointKind.PERIODIC)
        # The round will find the drift again, and repair it without losing this batch.
        ending = None if self._is_repairable(plan.ending) else plan.ending
        if not (ending and self._catch_up(ending)):
            if consume_gradients:
                self._pin_staging()
                with interrupts_deferred():
                    consume_gradients(samples, plan.is_due)
            if plan.snapshot_wanted:
                self.offer_snapshot()
            if plan.is_due and (ending := self._run_round(plan.is_forced)):
                self._catch_up(ending)
        self.on_leader(Leader.end_step)

    def sync(self) -> None:
        """Has a round now, catching up first if needed.

        If the catch-up already includes the requested round, no other round follows.
        """
        self.check_start()
        with self._without_gradients():
            while (ending := self._run_round(is_forced=True)) is not None:
                before = self.replica.round
                self._catch_up(ending)
                if self.replica.was_forced and self.replica.round > before:
                    break
        self.on_leader(lambda leader: leader.timer.mark_compute_start())

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """Hides the script's gradients, which a round would overwrite with its mean."""
        parameters = self._components.parameters
        gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    def _pin_staging(self) -> None:
        self.on_leader(
            lambda leader: leader.session.staging.pin_for(self._components.parameters)
        )

    def _run_round(self, is_forced: bool) -> Ending | None:
        """Runs a round. Returns why the member must catch up, or else ``None``.

        If a round has outliers, it is repeated at once with those members at weight 0.
        """
        is_left_out = False
        while True:
            ending = self._exchange(is_forced, is_left_out)
            if isinstance(ending, RoundOutcome):
                self._catching_up.refused_since = None
                is_left_out |= self._is_outlier(ending)
                if not ending.outliers:
                    self._run_callbacks()
                    return None
            elif ending is Ending.SKIPPED:
                self.on_leader(lambda leader: leader.timer.restart(keep=True))
                return None
            elif not self._is_repairable(ending):
                return ending
            elif self._repair() is Loaded.STATE:
                return None

    def _exchange(self, is_forced: bool, is_left_out: bool) -> RoundOutcome | Ending:
        """Stages the contribution, all-reduces it, and applies the result.

        A contribution that is not finite is discarded first. While the member waits for
        the others, it still gives snapshots to joiners and writes checkpoints.
        """
        self._pin_staging()
        # Staging returns the fields of `RoundMetadata` that describe the contribution.
        fields = self.replica.stage()
        if not self.ranks.from_leader(lambda: math.isfinite(fields["norm"])):
            self._discard()
            self._was_not_finite = True
            fields = self.replica.stage()
        fields.update(not_finite=self._was_not_finite, left_out=is_left_out)
        # Only the leader has an exchange, which its first poll makes.
        exchanges: list[Exchange] = []

        def poll(leader: Leader) -> tuple[Round | Ending | Pending, bool, bool]:
            if not exchanges:
                meta = replace(self._base_metadata(leader, is_forced), **fields)
                exchanges.append(
                    Exchange(leader.session, meta, self.timeout, self._should_stop)
                )
            ending = exchanges[0].poll()
            run_status = exchanges[0].run_status
            return (
                ending,
                run_status.snapshot_wanted,
                leader.checkpoints.is_due(run_status),
            )

        try:
            while True:
                ending, is_snapshot_wanted, is_checkpoint_due = self.from_leader(poll)
                if not isinstance(ending, Pending):
                    break
                if is_snapshot_wanted:
                    self.offer_snapshot()
                if is_checkpoint_due:
                    self.checkpoint(CheckpointKind.PERIODIC)
        except BaseException:
            for exchange in exchanges:
                exchange.leave_unresolved()
            raise
        if isinstance(ending, Round):
            return self._apply(ending)
        if ending is Ending.SKIPPED and self._was_not_finite:
            # No member had anything to add, so no round told the others.
            self._was_not_finite = False
            self._report_left_out(self.replica.round + 1, {self.name: NOT_FINITE})
        return ending

    def _base_metadata(self, leader: Leader, is_forced: bool) -> RoundMetadata:
        timer = leader.timer
        is_idle = self._should_stop is not None and not timer.samples
        return RoundMetadata(
            closing=is_idle,
            base=self.replica.attempt,
            samples=timer.samples,
            batches=timer.batches,
            batch=0 if is_idle else timer.batch,
            seconds=timer.step_seconds,
            steps=timer.lifetime_steps,
            forced=is_forced,
            target=self._policy.samples,
        )

    def _apply(self, committed: Round) -> RoundOutcome:
        """Applies a committed round to the replica, and plans the next period."""
        means = self.leader.session.staging.means if self.ranks.is_leader else []
        with interrupts_deferred():
            outcome = self.replica.apply(committed, means)
            self.declare_state()
            self._was_not_finite = False
            self.is_state_from_script = False
            if self._is_outlier(outcome):
                self._discard()
            if not outcome.outliers:
                counted = outcome.counted
                self.on_leader(
                    lambda leader: leader.timer.plan_next_period(
                        committed, leader.session.member.name, counted
                    )
                )
        if committed.number == 1:
            self.on_leader(self._warn_if_started_anew)
        metadata = committed.metadata.items()
        dropped = {name: NOT_FINITE for name, meta in metadata if meta.not_finite}
        self._report_left_out(committed.number, dropped | outcome.outliers)
        return outcome

    def _warn_if_started_anew(self, leader: Leader) -> None:
        last_round, has_ended = leader.former_run
        if last_round and self.fixed_fields["resumes"] != "never":
            history.warn_started_anew(self.run, last_round, has_ended)

    def _is_outlier(self, outcome: RoundOutcome) -> bool:
        names = outcome.outliers
        return bool(names) and self.from_leader(
            lambda leader: leader.session.member.name in names
        )

    def _discard(self) -> None:
        """Drops the member's work since the last round."""
        self.replica.discard()
        self.on_leader(lambda leader: leader.timer.restart(keep=False))

    def _report_left_out(self, round_number: int, reasons: dict[str, str]) -> None:
        if not self.ranks.is_leader:
            return
        for member, reason in reasons.items():
            report_left_out(self.leader.session, self.run, round_number, member, reason)

    def _catch_up(self, ending: Ending) -> bool:
        """Loads the run's state from a peer. Returns whether one was loaded."""
        # If the member drifted by its own rounding, it would drift again in a replay.
        is_rounding = ending is Ending.DRIFTED and self.replica.mode.can_drift
        loaded = self._catching_up.load(is_start_state=False, replays=not is_rounding)
        if loaded is Loaded.STATE and is_rounding:
            self._catching_up.record_drift()
        self._continue_after(loaded)
        return loaded is Loaded.STATE

    def _is_repairable(self, ending: Ending | None) -> bool:
        return ending is Ending.DRIFTED and self._catching_up.always_drifts

    def _repair(self) -> Loaded:
        """Reloads only the parameters, for a member that drifts in every round."""
        loaded = self._catching_up.load(
            is_start_state=False, replays=False, may_repair=True
        )
        self._continue_after(loaded)
        return loaded

    def _continue_after(self, loaded: Loaded) -> None:
        """Runs the callbacks after a catch-up, or waits if no donor was found."""
        if loaded is Loaded.NOTHING:
            self.ranks.from_leader(self._catching_up.await_donor)
            return
        self._catching_up.refused_since = None
        if loaded is Loaded.STATE:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        for callback in self.callbacks:
            callback(self.replica.round)
