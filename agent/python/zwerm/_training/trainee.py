"""One member's way through rounds and catching up. All ranks call every method."""

import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from zwerm._buffers import interrupts_deferred
from zwerm._training.exchange import Ending, Exchange
from zwerm._training.follower import Follower
from zwerm._training.modes import Parts
from zwerm._training.replica import Replica
from zwerm._training.rounds import Lineage, Note, Round
from zwerm._training.speaker import Speaker, Turn

T = TypeVar("T")

_DRIFTS, _WITHIN_ROUNDS = 3, 20
"""A member that drifts this often computes differently from the others, and no reload
will mend that. From then on it is compared with them only now and then."""
_COMPARE_EVERY = 100
_PAUSE = 0.05


class Trainee:
    def __init__(
        self,
        parts: Parts,
        replica: Replica,
        attach: Callable[[Lineage], Speaker],
        terms: tuple[float | None, bool, int | None],
    ) -> None:
        """``terms`` are the timeout, whether a majority is needed, and the target."""
        self.replica = replica
        self.callbacks: list[Callable[[int], object]] = []
        self._parts, self._ranks = parts, parts.ranks
        self._timeout, self._needs_majority, self._target = terms
        self._drifts: deque[int] = deque(maxlen=_DRIFTS)
        self._is_tolerant = False
        self._is_fresh = True
        lineage = self._lineage()

        def begin() -> str:
            self._speaker = attach(lineage)
            replica.mode.trays = self._speaker.link.trays.inputs
            return self._speaker.link.member.name

        self.name = self._ranks.ask(begin)

    def ask(self, call: Callable[[Speaker], T]) -> T:
        return self._ranks.ask(lambda: call(self._speaker))

    def tell(self, call: Callable[[Speaker], object]) -> None:
        """For what cannot fail, and is of no concern to the other ranks."""
        if self._ranks.speaks:
            call(self._speaker)

    def level(self) -> None:
        """Takes on the leading state, or else offers this one to later members."""
        if self.ask(Speaker.is_level) or not self._catch_up(offer=True):
            self._offer()

    def restore(self, saved: Any) -> None:
        with interrupts_deferred():
            self.replica.restore(saved)
            self._declare()
        self.tell(lambda speaker: speaker.pace.restore(saved.get("zwerm", {})))
        self._is_fresh = not self.ask(lambda speaker: speaker.pace.samples)
        self.level()

    def check_start(self) -> None:
        """Weights may have been loaded into the model since the optimizer was made."""
        if self._is_fresh:
            self._is_fresh = False
            self.replica.mode.rebase()
            digest = self._lineage().digest
            if self.ask(lambda speaker: speaker.link.lineage.digest != digest):
                self._declare()

    def step(
        self, samples: float, loss: float | None, take: Callable[[float], None] | None
    ) -> None:
        """``take`` makes use of the batch. There is none after an overflow."""
        turn = self.ask(lambda speaker: speaker.turn(samples, loss, take is not None))
        if turn.ending:
            self._recover(turn.ending)
        else:
            if take:
                with interrupts_deferred():
                    take(samples)
            self._go_on(turn)
        self.tell(Speaker.resume)

    def sync(self) -> None:
        self.check_start()
        self._go_on(Turn(is_due=True, is_forced=True))

    def _go_on(self, turn: Turn) -> None:
        if not turn.is_due:
            if turn.wanted:
                self._offer()
            return
        ending = self._exchange(turn.is_forced)
        if isinstance(ending, Round):
            self._announce()
        elif ending is Ending.SKIPPED:
            self.tell(lambda speaker: speaker.pace.restart(keep=True))
        else:
            self._recover(ending)

    def _exchange(self, is_forced: bool) -> Round | Ending:
        fields = self.replica.mode.fill()
        exchanges: list[Exchange] = []

        def pursue(speaker: Speaker) -> tuple[Round | Ending | None, bool]:
            if not exchanges:
                note = replace(self._note(speaker, is_forced), **fields)
                exchanges.append(Exchange(speaker.link, note, self._timeout))
            return exchanges[0].pursue(), exchanges[0].wanted

        try:
            while (news := self.ask(pursue))[0] is None:
                if news[1]:
                    self._offer()
        except BaseException:
            for exchange in exchanges:
                exchange.give_up()
            raise
        if isinstance(ending := news[0], Round):
            self._apply(ending)
        return ending

    def _note(self, speaker: Speaker, is_forced: bool) -> Note:
        pace = speaker.pace
        return Note(
            base=self.replica.attempt,
            samples=pace.samples,
            batch=pace.batch,
            seconds=pace.step_seconds,
            steps=pace.lifetime_steps,
            forced=is_forced,
            target=self._target,
        )

    def _apply(self, committed: Round) -> None:
        means = self._speaker.link.trays.means if self._ranks.speaks else []
        with interrupts_deferred():
            counted = self.replica.apply(committed, means)
            self._declare()
            self.tell(lambda s: s.pace.plan(committed, s.link.member.name, counted))

    def _recover(self, ending: Ending) -> None:
        if self._catch_up(offer=False):
            if ending is Ending.DRIFTED:
                self._note_drift()
            self._announce()
        else:
            # The matchmaker knows of a better state than this agent can find yet.
            time.sleep(_PAUSE)

    def _catch_up(self, offer: bool) -> bool:
        """Says whether a state was loaded."""
        followers: list[Follower] = []
        self.tell(
            lambda speaker: followers.append(Follower(speaker.link, self._timeout))
        )
        try:
            while not self._ranks.ask(lambda: followers[0].pursue()):
                pass
            load = followers[0].load if followers else None
            is_loaded, rounds = self._ranks.ask(
                lambda: (
                    followers[0].load.state is not None,
                    [kept for kept, _ in followers[0].load.rounds],
                )
            )
            if is_loaded:
                with interrupts_deferred():
                    self.replica.restore(load and load.state)
                    for committed in rounds:
                        means: list[Tensor] = load.rounds.pop(0)[1] if load else []
                        self.replica.apply(committed, means)
                    self._parts.inner.zero_grad()
                    self.tell(lambda speaker: speaker.pace.rejoin(self.replica.round))
            self._declare(keep_doubt=not is_loaded)
            if load and load.fd is not None and offer and not rounds:
                self._speaker.offer_file(load.fd)
            return is_loaded
        except BaseException:
            self.tell(lambda s: s.link.declare(replace(s.link.lineage, follows=False)))
            raise
        finally:
            for follower in followers:
                follower.close()

    def _note_drift(self) -> None:
        self._drifts.append(self.replica.round)
        is_often = self._drifts[-1] - self._drifts[0] <= _WITHIN_ROUNDS
        if len(self._drifts) == _DRIFTS and is_often and not self._is_tolerant:
            self._is_tolerant = True
            warnings.warn(
                f"the parameters of {self.name} keep drifting from the others', as on "
                f"another kind of GPU: they are reloaded every {_COMPARE_EVERY} rounds",
                RuntimeWarning,
                stacklevel=2,
            )

    def _offer(self) -> None:
        state = self.replica.save(own=False)
        self.ask(lambda speaker: speaker.offer(state))

    def _announce(self) -> None:
        for callback in self.callbacks:
            callback(self.replica.round)

    def _lineage(self) -> Lineage:
        replica = self.replica
        is_compared = not self._is_tolerant or replica.round % _COMPARE_EVERY == 0
        return Lineage(
            replica.round,
            replica.attempt,
            replica.digest() if is_compared else None,
            voters=replica.voters if self._needs_majority else (),
        )

    def _declare(self, keep_doubt: bool = False) -> None:
        lineage = self._lineage()
        self.tell(
            lambda speaker: speaker.link.declare(
                replace(lineage, unsure=keep_doubt and speaker.link.lineage.unsure)
            )
        )
