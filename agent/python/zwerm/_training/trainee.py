"""One member's way through rounds and catching up. All ranks call every method."""

import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from zwerm._interrupts import interrupts_deferred
from zwerm._training.exchange import PATIENCE, Ending, Exchange
from zwerm._training.follower import Follower
from zwerm._training.modes import Parts, Take
from zwerm._training.options import Policy
from zwerm._training.replica import Replica
from zwerm._training.rounds import Lineage, Note, Round
from zwerm._training.speaker import Speaker
from zwerm.errors import Timeout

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
        policy: Policy,
    ) -> None:
        self.replica = replica
        self.callbacks: list[Callable[[int], object]] = []
        self._parts, self._ranks = parts, parts.ranks
        self._policy = policy
        self._drifts: deque[int] = deque(maxlen=_DRIFTS)
        self._is_tolerant = False
        self._is_fresh = True
        """It has not stepped since it had its state, which has no local progress."""
        self._given_round = 0
        """Until its first step: the round that it had from a peer."""
        self._refused_since: float | None = None
        lineage = self._lineage(replica.digest())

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

    def report(self, loss: float | None) -> None:
        self.tell(lambda speaker: speaker.report(0, loss))

    def save_pace(self, into: dict[str, Any], has_own_progress: bool) -> None:
        self.tell(lambda speaker: into.update(speaker.pace.save(has_own_progress)))

    def close(self) -> None:
        self.tell(lambda speaker: speaker.link.member.close())

    def level(self) -> None:
        """Takes on the leading state, and offers its own to later members."""
        if not self.ask(Speaker.is_level) and self._catch_up(is_start=True):
            self._given_round = self.replica.round
        else:
            self._offer(is_start=True)
        self._is_fresh = not self.ask(lambda speaker: speaker.pace.samples)

    def restore(self, saved: Any) -> None:
        number = self.replica.round_of(saved)
        if number is not None and number < self._given_round:
            return
        with interrupts_deferred():
            self.replica.restore(saved)
            self._declare()
        self.tell(lambda speaker: speaker.pace.restore(saved.get("zwerm", {})))
        self.level()

    def check_start(self) -> bool:
        """Weights may have been loaded into the model since it had its state.

        Before the first round they are the start. Later they would undo the run's work,
        and are set back. Says whether the gradients are still of use.
        """
        is_fresh, self._is_fresh, self._given_round = self._is_fresh, False, 0
        start: Any = self._speaker.start if self._ranks.speaks else None
        self.tell(lambda speaker: setattr(speaker, "start", None))
        if not is_fresh:
            return True
        self.replica.mode.rebase()
        digest = self.replica.digest()
        expected = self._ranks.ask(lambda: start.get("zwerm", {}).get("digest"))
        if self._ranks.ask(lambda: digest == expected):
            return True
        if expected is None or not self.replica.round:
            self._declare()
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
        turn = self.ask(lambda speaker: speaker.turn(samples, loss, take is not None))
        if not (turn.ending and self._recover(turn.ending)):
            if take:
                self._pin()
                with interrupts_deferred():
                    take(samples, turn.is_due)
            if turn.wanted:
                self._offer()
            if turn.is_due and (ending := self._round(turn.is_forced)):
                self._recover(ending)
        self.tell(Speaker.resume)

    def sync(self) -> None:
        """A member that must catch up first has its round afterwards, unless the last
        round of the state that it loaded was the one that was asked for."""
        self.check_start()
        parameters = self._parts.parameters
        gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            while (ending := self._round(is_forced=True)) is not None:
                before = self.replica.round
                self._recover(ending)
                if self.replica.was_forced and self.replica.round > before:
                    break
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        self.tell(lambda speaker: speaker.pace.resume())

    def _pin(self) -> None:
        self.tell(lambda speaker: speaker.link.trays.pin_for(self._parts.parameters))

    def _round(self, is_forced: bool) -> Ending | None:
        """Returns why the member must catch up, if it must."""
        ending = self._exchange(is_forced)
        if isinstance(ending, Round):
            self._refused_since = None
            self._announce()
        elif ending is Ending.SKIPPED:
            self.tell(lambda speaker: speaker.pace.restart(keep=True))
        else:
            return ending
        return None

    def _exchange(self, is_forced: bool) -> Round | Ending:
        self._pin()
        fields = self.replica.mode.fill()
        exchanges: list[Exchange] = []

        def pursue(speaker: Speaker) -> tuple[Round | Ending | None, bool]:
            if not exchanges:
                note = replace(self._note(speaker, is_forced), **fields)
                exchanges.append(Exchange(speaker.link, note, self._policy.timeout))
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
            target=self._policy.samples,
        )

    def _apply(self, committed: Round) -> None:
        means = self._speaker.link.trays.means if self._ranks.speaks else []
        with interrupts_deferred():
            counted = self.replica.apply(committed, means)
            self._declare()
            self.tell(lambda s: s.pace.plan(committed, s.link.member.name, counted))

    def _recover(self, ending: Ending) -> bool:
        """Says whether a state was loaded."""
        if not self._catch_up(is_start=False):
            self._ranks.ask(self._await_donor)
            return False
        self._refused_since = None
        if ending is Ending.DRIFTED:
            self._note_drift()
        self._announce()
        return True

    def _await_donor(self) -> None:
        """The matchmaker knows of a better state than this agent can find yet."""
        now, timeout = time.monotonic(), self._policy.timeout
        since = self._refused_since = self._refused_since or now
        if now - since > (PATIENCE if timeout is None else timeout):
            self._refused_since = None
            raise Timeout(
                f"{self.name} must catch up, and reaches no member that is ahead",
                "`zwerm why` says which links are cut",
            )
        time.sleep(_PAUSE)

    def _catch_up(self, is_start: bool) -> bool:
        """Says whether a state was loaded."""
        followers: list[Follower] = []
        self.tell(
            lambda speaker: followers.append(
                Follower(speaker.link, self._policy.timeout)
            )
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
                self.ask(
                    lambda speaker: self.replica.check_room(
                        load and load.state, speaker.link.trays
                    )
                )
                with interrupts_deferred():
                    self.replica.restore(load and load.state)
                    for committed in rounds:
                        means: list[Tensor] = load.rounds.pop(0)[1] if load else []
                        self.replica.apply(committed, means)
                    self._parts.inner.zero_grad()
                    self.tell(lambda speaker: speaker.pace.rejoin(self.replica.round))
            if not is_loaded:
                self.tell(_stop_following)
            elif rounds:
                self._declare()
                if is_start:
                    self._offer(is_start)
            elif load and load.fd is not None:
                # A script may change the parameters between steps, as a clamp does, so
                # they need not be as they were when the donors took their digest.
                declared = load.state["zwerm"]["declared"]
                self._speaker.link.declare(self._lineage(declared))
                if is_start:
                    self._speaker.offer_file(load.fd, is_start)
            return is_loaded
        except BaseException:
            self.tell(_stop_following)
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

    def _offer(self, is_start: bool = False) -> None:
        self.ask(lambda speaker: speaker.link.trays.take_memory())
        state = self.replica.save(own=False)
        self.ask(lambda speaker: speaker.offer(state, is_start))

    def _announce(self) -> None:
        for callback in self.callbacks:
            callback(self.replica.round)

    def _lineage(self, digest: int | None) -> Lineage:
        replica = self.replica
        voters = replica.voters if self._policy.needs_majority else ()
        return Lineage(replica.round, replica.attempt, digest, voters=voters)

    def _declare(self) -> None:
        replica = self.replica
        is_compared = not self._is_tolerant or replica.round % _COMPARE_EVERY == 0
        lineage = self._lineage(replica.digest() if is_compared else None)
        self.tell(lambda speaker: speaker.link.declare(lineage))


def _stop_following(speaker: Speaker) -> None:
    speaker.link.declare(replace(speaker.link.lineage, follows=False))
