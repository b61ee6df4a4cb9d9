"""One member's way through rounds and catching up. All ranks call every method."""

import math
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeVar

from torch import Tensor

from zwerm._interrupts import interrupts_deferred
from zwerm._training import history
from zwerm._training.checkpoints import Kind
from zwerm._training.exchange import PATIENCE, Ending, Exchange, Stop
from zwerm._training.follower import Follower, Load
from zwerm._training.modes import Parts, Take
from zwerm._training.options import Checkpointing, Policy
from zwerm._training.outliers import NOT_FINITE, report_left_out
from zwerm._training.replica import Replica, Verdict
from zwerm._training.rounds import Lineage, Note, Round
from zwerm._training.speaker import Speaker
from zwerm.errors import InvalidArgument, Timeout

T = TypeVar("T")

_DRIFTS, _WITHIN_ROUNDS = 3, 20
"""A member that drifts this often rounds differently from the others. Its gradients are
sound, so from then on it keeps them, and only its parameters are reloaded."""
_PAUSE = 0.05


class Loaded(Enum):
    """What catching up has taken from a peer."""

    NOTHING = auto()
    PARAMETERS = auto()
    STATE = auto()


class Trainee:
    def __init__(
        self,
        parts: Parts,
        replica: Replica,
        attach: Callable[[Lineage], Speaker],
        policy: Policy,
        checkpointing: Checkpointing,
        run: str,
    ) -> None:
        self.timeout = policy.timeout
        self.has_stepped = False
        self._terms = {
            "quorum": policy.quorum,
            "resumes": checkpointing.resumes,
            "life": secrets.randbits(52),
        }
        self._is_closing = False
        self._stop: Stop | None = None
        self._is_from_script = False
        """Its state is a checkpoint that the script loaded, and has led to no round."""
        self.replica = replica
        self.callbacks: list[Callable[[int], object]] = []
        self._parts, self._ranks = parts, parts.ranks
        self._policy, self._run = policy, run
        self._drifts: deque[int] = deque(maxlen=_DRIFTS)
        self._always_drifts = False
        self._was_not_finite = False
        """It has dropped work that was not finite, and has yet to tell the others."""
        self._is_fresh = True
        """It has not stepped since it had its state, which has no local progress."""
        self._given_round = 0
        """Until its first step: the round that it had from a peer."""
        self._refused_since: float | None = None
        lineage = self._lineage(replica.digest())

        def begin() -> str:
            self._speaker = attach(lineage)
            replica.use(self._speaker.link.trays.inputs)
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

    def note_not_finite(self) -> None:
        self._was_not_finite = True

    def save_pace(self, into: dict[str, Any], has_own_progress: bool) -> None:
        self.tell(lambda speaker: into.update(speaker.pace.save(has_own_progress)))

    def close(self) -> None:
        self.tell(lambda speaker: speaker.link.member.close())
        self.tell(lambda speaker: speaker.checkpoints.close())

    def warn(self, what: str) -> None:
        text = f"{self.name} {what}"
        self.tell(lambda _: warnings.warn(text, RuntimeWarning, stacklevel=2))

    def declare_closing(self, speaker: Speaker) -> None:
        if not self._is_closing:
            self._is_closing = True
            speaker.link.declare(replace(speaker.link.lineage, closing=True))

    def last_round(self, has_work: bool, stop: Stop) -> None:
        """One try at a round, or a catching up, after the script has finished."""
        self._stop = stop
        with self._without_gradients():
            if ending := self._round(is_forced=has_work):
                self._recover(ending)

    def checkpoint(self, kind: Kind) -> None:
        state = self.replica.save_with_frozen()
        self.ask(lambda speaker: speaker.checkpoints.give(state, kind))

    def level(self) -> None:
        """Takes on the leading state, and offers its own to later members."""
        is_level = self.ask(Speaker.is_level)
        if not is_level and self._catch_up(is_start=True) is Loaded.STATE:
            self._given_round = self.replica.round
        else:
            self._offer(is_start=True)
        self._is_fresh = not self.ask(lambda speaker: speaker.pace.samples)
        self.tell(lambda speaker: speaker.checkpoints.restart())

    def restore(self, saved: Any) -> None:
        if (position := self.replica.position_of(saved)) is not None:
            news = self.ask(lambda s: s.link.tell("compare", position=position))
            history.check_belongs(self._run, position, news)
            is_older = position["round"] < self._given_round
            if is_older and not history.would_be_lost(news):
                return
            self._is_from_script = True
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
        self.replica.buffers.rebase()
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
                self._offer()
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
                self._refused_since = None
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
        if not self._ranks.ask(lambda: math.isfinite(fields["norm"])):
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
                    self._offer()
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
        means = self._speaker.link.trays.means if self._ranks.speaks else []
        with interrupts_deferred():
            verdict = self.replica.apply(committed, means)
            self._declare()
            self._was_not_finite = self._is_from_script = False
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
        if speaker.former_run[0] and self._terms["resumes"] != "never":
            history.warn_started_anew(self._run, *speaker.former_run)

    def _is_outlier(self, verdict: Verdict) -> bool:
        names = verdict.outliers
        return bool(names) and self.ask(lambda s: s.link.member.name in names)

    def _discard(self) -> None:
        self.replica.discard()
        self.tell(lambda speaker: speaker.pace.restart(keep=False))

    def _name_left_out(self, round_number: int, reasons: dict[str, str]) -> None:
        for member, reason in reasons.items() if self._ranks.speaks else ():
            report_left_out(self._speaker.link, self._run, round_number, member, reason)

    def _recover(self, ending: Ending) -> bool:
        """Says whether a state was loaded."""
        # Replaying rounds with its own rounding would make it drift again.
        is_rounding = ending is Ending.DRIFTED and self.replica.mode.can_drift
        loaded = self._catch_up(is_start=False, replays=not is_rounding)
        if loaded is Loaded.STATE and is_rounding:
            self._note_drift()
        self._go_on_from(loaded)
        return loaded is Loaded.STATE

    def _is_repairable(self, ending: Ending | None) -> bool:
        return ending is Ending.DRIFTED and self._always_drifts

    def _repair(self) -> Loaded:
        loaded = self._catch_up(is_start=False, replays=False, may_repair=True)
        self._go_on_from(loaded)
        return loaded

    def _go_on_from(self, loaded: Loaded) -> None:
        if loaded is Loaded.NOTHING:
            self._ranks.ask(self._await_donor)
            return
        self._refused_since = None
        if loaded is Loaded.STATE:
            self._announce()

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

    def _catch_up(
        self, is_start: bool, replays: bool = True, may_repair: bool = False
    ) -> Loaded:
        followers: list[Follower] = []
        self.tell(
            lambda speaker: followers.append(
                Follower(speaker.link, self._policy.timeout, replays)
            )
        )
        try:
            while not self._ranks.ask(lambda: followers[0].pursue()):
                pass
            load = followers[0].load if followers else None
            has_state, rounds = self._ranks.ask(
                lambda: (
                    followers[0].load.state is not None,
                    [kept for kept, _ in followers[0].load.rounds],
                )
            )
            loaded = self._take_on(load, rounds, may_repair) if has_state else None
            if loaded is None:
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
            return loaded or Loaded.NOTHING
        except BaseException:
            self.tell(_stop_following)
            raise
        finally:
            for follower in followers:
                follower.close()

    def _take_on(
        self, load: Load | None, rounds: list[Round], may_repair: bool
    ) -> Loaded:
        """Only the first rank has the ``load``."""
        state = load and load.state
        with interrupts_deferred():
            if may_repair and self.replica.repair(state):
                return Loaded.PARAMETERS
        self.ask(lambda speaker: self._check_fits(state, speaker))
        self._set_aside_if_lost()
        with interrupts_deferred():
            self.replica.restore(state)
            for committed in rounds:
                means: list[Tensor] = load.rounds.pop(0)[1] if load else []
                self.replica.apply(committed, means)
            self._parts.inner.zero_grad()
            self.tell(lambda speaker: speaker.pace.rejoin(self.replica.round))
            self._is_from_script = False
        is_kept = state and "frozen_weights" in state["zwerm"]
        if is_kept and self._terms["resumes"] == "unfinished" and not self.has_stepped:
            history.warn_resumed(self._run, self.replica.round)
        return Loaded.STATE

    def _check_fits(self, state: Any, speaker: Speaker) -> None:
        try:
            self.replica.check_room(state, speaker.link.trays)
        except InvalidArgument as error:
            if "frozen_weights" not in state["zwerm"]:
                raise
            raise InvalidArgument(
                f"the agents keep a checkpoint of run {self._run!r}, and {error}",
                "choose another run name, or delete it with `zwerm train forget`",
            ) from None

    def _set_aside_if_lost(self) -> None:
        """Before another state takes its place."""
        replica = self.replica
        if not replica.round:
            return
        news = self.ask(lambda speaker: speaker.look())
        if self._is_from_script:
            history.check_belongs(self._run, replica.position, news)
        if history.would_be_lost(news):
            self.checkpoint(Kind.SET_ASIDE)
            number = replica.round
            self.tell(lambda _: history.warn_set_aside(self._run, self.name, number))

    def _note_drift(self) -> None:
        self._drifts.append(self.replica.round)
        is_often = self._drifts[-1] - self._drifts[0] <= _WITHIN_ROUNDS
        if len(self._drifts) == _DRIFTS and is_often and not self._always_drifts:
            self._always_drifts = True
            warnings.warn(
                f"the parameters of {self.name} keep drifting from the others', as on "
                "another kind of GPU: each round now waits while they are reloaded, "
                "which the modes 'local' and 'diloco' never need",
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
        position, closing = self.replica.position, self._is_closing
        return Lineage(position, digest, self._terms, closing=closing)

    def _declare(self) -> None:
        lineage = self._lineage(self.replica.digest())
        self.tell(lambda speaker: speaker.link.declare(lineage))


def _stop_following(speaker: Speaker) -> None:
    speaker.link.declare(replace(speaker.link.lineage, follows=False))
