"""One member's way through its steps and rounds. All ranks call every method."""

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
from zwerm._training.checkpoints import Kind
from zwerm._training.exchange import Ending, Exchange, Stop
from zwerm._training.modes import Parts, Take
from zwerm._training.options import Checkpointing, Policy
from zwerm._training.outliers import NOT_FINITE, report_left_out
from zwerm._training.participant import Participant
from zwerm._training.replica import Replica, Verdict
from zwerm._training.rounds import Lineage, Note, Round
from zwerm._training.speaker import Speaker


class Trainee(Participant):
    def __init__(
        self,
        parts: Parts,
        replica: Replica,
        attach: Callable[[Lineage], Speaker],
        policy: Policy,
        checkpointing: Checkpointing,
        run: str,
    ) -> None:
        super().__init__(parts.ranks, replica, attach, policy, checkpointing, run)
        self.callbacks: list[Callable[[int], object]] = []
        self._parts, self._policy = parts, policy
        # Without a cycle, a member that its script drops leaves the run at once.
        self._catching_up = CatchingUp(weakref.proxy(self), parts.inner)
        self._stop: Stop | None = None
        self._was_not_finite = False
        """It has dropped work that was not finite, and has yet to tell the others."""
        self._is_fresh = True
        """It has not stepped since it had its state, which has no local progress."""
        self._given_round = 0
        """Until its first step: the round that it had from a peer."""

    def report(self, loss: float | None) -> None:
        self.tell(lambda speaker: speaker.report(0, loss))

    def note_not_finite(self) -> None:
        self._was_not_finite = True

    def save_pace(self, into: dict[str, Any], has_own_progress: bool) -> None:
        self.tell(lambda speaker: into.update(speaker.pace.save(has_own_progress)))

    def last_round(self, has_work: bool, stop: Stop) -> None:
        """One try at a round, or a catching up, after the script has finished."""
        self._stop = stop
        with self._without_gradients():
            if ending := self._round(is_forced=has_work):
                self._recover(ending)

    def level(self) -> None:
        """Takes on the leading state, and offers its own to later members."""
        is_level = self.ask(Speaker.is_level)
        if not is_level and self._catching_up.load(is_start=True) is Loaded.STATE:
            self._given_round = self.replica.round
        else:
            self.offer(is_start=True)
        self._is_fresh = not self.ask(lambda speaker: speaker.pace.samples)
        self.tell(lambda speaker: speaker.checkpoints.restart())

    def restore(self, saved: Any) -> None:
        if (position := self.replica.position_of(saved)) is not None:
            news = self.ask(lambda s: s.link.tell("compare", position=position))
            history.check_belongs(self.run, position, news)
            is_older = position["round"] < self._given_round
            if is_older and not history.would_be_lost(news):
                return
            self.is_from_script = True
        with interrupts_deferred():
            self.replica.restore(saved)
            self.declare()
        self.tell(lambda speaker: speaker.pace.restore(saved.get("zwerm", {})))
        self.level()

    def check_start(self) -> bool:
        """Weights may have been loaded into the model since it had its state.

        Before the first round they are the start. Later they would undo the run's work,
        and are set back. Says whether the gradients are still of use.
        """
        is_fresh, self._is_fresh, self._given_round = self._is_fresh, False, 0
        start: Any = self.speaker.start if self.ranks.speaks else None
        self.tell(lambda speaker: setattr(speaker, "start", None))
        if not is_fresh:
            return True
        self.replica.mode.rebase()
        self.replica.buffers.rebase()
        digest = self.replica.digest()
        expected = self.ranks.ask(lambda: start.get("zwerm", {}).get("digest"))
        if self.ranks.ask(lambda: digest == expected):
            return True
        if expected is None or not self.replica.round:
            self.declare()
            return True
        self.replica.restore(start)
        warnings.warn(
            f"the weights of {self.name} were changed after it had the state "
            f"of round {self.replica.round}, and are set back to that",
            RuntimeWarning,
            stacklevel=3,
        )
        return False

    def step(self, samples: float, loss: float | None, take: Take | None) -> None:
        """``take`` makes use of the batch. There is none after an overflow."""
        self.has_stepped = True
        turn = self.ask(lambda speaker: speaker.turn(samples, loss, take is not None))
        if turn.checkpoint:
            self.checkpoint(Kind.PERIODIC)
        # The round finds the drift again, and repairs it with this batch kept.
        ending = None if self._is_repairable(turn.ending) else turn.ending
        if not (ending and self._recover(ending)):
            if take:
                self._pin()
                with interrupts_deferred():
                    take(samples, turn.is_due)
            if turn.wanted:
                self.offer()
            if turn.is_due and (ending := self._round(turn.is_forced)):
                self._recover(ending)
        self.tell(Speaker.resume)

    def sync(self) -> None:
        """A member that must catch up first has its round afterwards, unless the last
        round of the state that it loaded was the one that was asked for."""
        self.check_start()
        with self._without_gradients():
            while (ending := self._round(is_forced=True)) is not None:
                before = self.replica.round
                self._recover(ending)
                if self.replica.was_forced and self.replica.round > before:
                    break
        self.tell(lambda speaker: speaker.pace.resume())

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """A round writes its mean into the gradients, and the script's are kept."""
        parameters = self._parts.parameters
        gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    def _pin(self) -> None:
        self.tell(lambda speaker: speaker.link.trays.pin_for(self._parts.parameters))

    def _round(self, is_forced: bool) -> Ending | None:
        """Returns why the member must catch up, if it must.

        A round that has outliers is repeated at once, with those at weight 0.
        """
        is_left_out = False
        while True:
            ending = self._exchange(is_forced, is_left_out)
            if isinstance(ending, Verdict):
                self._catching_up.refused_since = None
                is_left_out |= self._is_outlier(ending)
                if not ending.outliers:
                    self._announce()
                    return None
            elif ending is Ending.SKIPPED:
                self.tell(lambda speaker: speaker.pace.restart(keep=True))
                return None
            elif not self._is_repairable(ending):
                return ending
            elif self._repair() is Loaded.STATE:
                return None

    def _exchange(self, is_forced: bool, is_left_out: bool) -> Verdict | Ending:
        self._pin()
        fields = self.replica.fill()
        if not self.ranks.ask(lambda: math.isfinite(fields["norm"])):
            self._discard()
            self._was_not_finite = True
            fields = self.replica.fill()
        fields.update(not_finite=self._was_not_finite, left_out=is_left_out)
        exchanges: list[Exchange] = []

        def pursue(speaker: Speaker) -> tuple[Round | Ending | None, bool, bool]:
            if not exchanges:
                note = replace(self._note(speaker, is_forced), **fields)
                exchanges.append(Exchange(speaker.link, note, self.timeout, self._stop))
            ending, news = exchanges[0].pursue(), exchanges[0].news
            return ending, news.get("wanted", False), speaker.checkpoints.is_due(news)

        try:
            while (news := self.ask(pursue))[0] is None:
                if news[1]:
                    self.offer()
                if news[2]:
                    self.checkpoint(Kind.PERIODIC)
        except BaseException:
            for exchange in exchanges:
                exchange.give_up()
            raise
        if isinstance(ending := news[0], Round):
            return self._apply(ending)
        if ending is Ending.SKIPPED and self._was_not_finite:
            # No member had anything to add, so no round carried the note.
            self._was_not_finite = False
            self._name_left_out(self.replica.round + 1, {self.name: NOT_FINITE})
        return ending

    def _note(self, speaker: Speaker, is_forced: bool) -> Note:
        pace = speaker.pace
        is_idle = self._stop is not None and not pace.samples
        return Note(
            closing=is_idle,
            base=self.replica.attempt,
            samples=pace.samples,
            batches=pace.batches,
            batch=0 if is_idle else pace.batch,
            seconds=pace.step_seconds,
            steps=pace.lifetime_steps,
            forced=is_forced,
            target=self._policy.samples,
        )

    def _apply(self, committed: Round) -> Verdict:
        means = self.speaker.link.trays.means if self.ranks.speaks else []
        with interrupts_deferred():
            verdict = self.replica.apply(committed, means)
            self.declare()
            self._was_not_finite = self.is_from_script = False
            if self._is_outlier(verdict):
                self._discard()
            if not verdict.outliers:
                counted = verdict.counted
                self.tell(lambda s: s.pace.plan(committed, s.link.member.name, counted))
        if committed.number == 1:
            self.tell(self._warn_if_started_anew)
        notes = committed.notes.items()
        dropped = {name: NOT_FINITE for name, note in notes if note.not_finite}
        self._name_left_out(committed.number, dropped | verdict.outliers)
        return verdict

    def _warn_if_started_anew(self, speaker: Speaker) -> None:
        if speaker.former_run[0] and self.terms["resumes"] != "never":
            history.warn_started_anew(self.run, *speaker.former_run)

    def _is_outlier(self, verdict: Verdict) -> bool:
        names = verdict.outliers
        return bool(names) and self.ask(lambda s: s.link.member.name in names)

    def _discard(self) -> None:
        self.replica.discard()
        self.tell(lambda speaker: speaker.pace.restart(keep=False))

    def _name_left_out(self, round_number: int, reasons: dict[str, str]) -> None:
        for member, reason in reasons.items() if self.ranks.speaks else ():
            report_left_out(self.speaker.link, self.run, round_number, member, reason)

    def _recover(self, ending: Ending) -> bool:
        """Says whether a state was loaded."""
        # Replaying rounds with its own rounding would make it drift again.
        is_rounding = ending is Ending.DRIFTED and self.replica.mode.can_drift
        loaded = self._catching_up.load(is_start=False, replays=not is_rounding)
        if loaded is Loaded.STATE and is_rounding:
            self._catching_up.note_drift()
        self._go_on_from(loaded)
        return loaded is Loaded.STATE

    def _is_repairable(self, ending: Ending | None) -> bool:
        return ending is Ending.DRIFTED and self._catching_up.always_drifts

    def _repair(self) -> Loaded:
        loaded = self._catching_up.load(is_start=False, replays=False, may_repair=True)
        self._go_on_from(loaded)
        return loaded

    def _go_on_from(self, loaded: Loaded) -> None:
        if loaded is Loaded.NOTHING:
            self.ranks.ask(self._catching_up.await_donor)
            return
        self._catching_up.refused_since = None
        if loaded is Loaded.STATE:
            self._announce()

    def _announce(self) -> None:
        for callback in self.callbacks:
            callback(self.replica.round)
