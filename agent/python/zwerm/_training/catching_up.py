"""Taking on the run's leading state. All ranks call every method."""

import time
import warnings
from collections import deque
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zwerm._interrupts import interrupts_deferred
from zwerm._training import history
from zwerm._training.checkpoints import Kind
from zwerm._training.exchange import PATIENCE
from zwerm._training.follower import Follower, Load
from zwerm._training.participant import Participant
from zwerm._training.rounds import Round
from zwerm._training.speaker import Speaker
from zwerm.errors import InvalidArgument, Timeout

_DRIFTS, _WITHIN_ROUNDS = 3, 20
"""A member that drifts this often rounds differently from the others. Its gradients are
sound, so from then on it keeps them, and only its parameters are reloaded."""
_PAUSE = 0.05


class Loaded(Enum):
    """What catching up has taken from a peer."""

    NOTHING = auto()
    PARAMETERS = auto()
    STATE = auto()


class CatchingUp:
    def __init__(self, member: Participant, inner: Optimizer) -> None:
        self._member, self._inner = member, inner
        self._drifts: deque[int] = deque(maxlen=_DRIFTS)
        self.always_drifts = False
        self.refused_since: float | None = None
        """Since then the matchmaker has sent it away, and it has found no donor."""

    def await_donor(self) -> None:
        """The matchmaker knows of a better state than this agent can find yet."""
        member = self._member
        now, timeout = time.monotonic(), member.timeout
        since = self.refused_since = self.refused_since or now
        if now - since > (PATIENCE if timeout is None else timeout):
            self.refused_since = None
            raise Timeout(
                f"{member.name} must catch up, and reaches no member that is ahead",
                "`zwerm why` says which links are cut",
            )
        time.sleep(_PAUSE)

    def load(
        self, is_start: bool, replays: bool = True, may_repair: bool = False
    ) -> Loaded:
        member = self._member
        followers: list[Follower] = []
        member.tell(
            lambda speaker: followers.append(
                Follower(speaker.link, member.timeout, replays)
            )
        )
        try:
            while not member.ranks.ask(lambda: followers[0].pursue()):
                pass
            load = followers[0].load if followers else None
            has_state, rounds = member.ranks.ask(
                lambda: (
                    followers[0].load.state is not None,
                    [kept for kept, _ in followers[0].load.rounds],
                )
            )
            loaded = self._take_on(load, rounds, may_repair) if has_state else None
            if loaded is None:
                member.tell(_stop_following)
            elif rounds:
                member.declare()
                if is_start:
                    member.offer(is_start)
            elif load and load.fd is not None:
                # A script may change the parameters between steps, as a clamp does, so
                # they need not be as they were when the donors took their digest.
                declared = load.state["zwerm"]["declared"]
                member.speaker.link.declare(member.lineage(declared))
                if is_start:
                    member.speaker.offer_file(load.fd, is_start)
            return loaded or Loaded.NOTHING
        except BaseException:
            member.tell(_stop_following)
            raise
        finally:
            for follower in followers:
                follower.close()

    def _take_on(
        self, load: Load | None, rounds: list[Round], may_repair: bool
    ) -> Loaded:
        """Only the first rank has the ``load``."""
        member = self._member
        state = load and load.state
        with interrupts_deferred():
            if may_repair and member.replica.repair(state):
                return Loaded.PARAMETERS
        member.ask(lambda speaker: self._check_fits(state, speaker))
        self._set_aside_if_lost()
        with interrupts_deferred():
            member.replica.restore(state)
            for committed in rounds:
                means: list[Tensor] = load.rounds.pop(0)[1] if load else []
                member.replica.apply(committed, means)
            self._inner.zero_grad()
            member.tell(lambda speaker: speaker.pace.rejoin(member.replica.round))
            member.is_from_script = False
        is_kept = state and "frozen_weights" in state["zwerm"]
        resumes_unasked = member.terms["resumes"] == "unfinished"
        if is_kept and resumes_unasked and not member.has_stepped:
            history.warn_resumed(member.run, member.replica.round)
        return Loaded.STATE

    def _check_fits(self, state: Any, speaker: Speaker) -> None:
        member = self._member
        try:
            member.replica.check_room(state, speaker.link.trays)
        except InvalidArgument as error:
            if "frozen_weights" not in state["zwerm"]:
                raise
            raise InvalidArgument(
                f"the agents keep a checkpoint of run {member.run!r}, and {error}",
                "choose another run name, or delete it with `zwerm train forget`",
            ) from None

    def _set_aside_if_lost(self) -> None:
        """Before another state takes its place."""
        member = self._member
        replica = member.replica
        if not replica.round:
            return
        news = member.ask(lambda speaker: speaker.look())
        if member.is_from_script:
            history.check_belongs(member.run, replica.position, news)
        if history.would_be_lost(news):
            member.checkpoint(Kind.SET_ASIDE)
            number = replica.round
            member.tell(
                lambda _: history.warn_set_aside(member.run, member.name, number)
            )

    def note_drift(self) -> None:
        self._drifts.append(self._member.replica.round)
        is_often = self._drifts[-1] - self._drifts[0] <= _WITHIN_ROUNDS
        if len(self._drifts) == _DRIFTS and is_often and not self.always_drifts:
            self.always_drifts = True
            warnings.warn(
                f"the parameters of {self._member.name} keep drifting from the "
                "others', as on another kind of GPU: each round now waits while they "
                "are reloaded, which the modes 'local' and 'diloco' never need",
                RuntimeWarning,
                stacklevel=2,
            )


def _stop_following(speaker: Speaker) -> None:
    speaker.link.declare(replace(speaker.link.lineage, follows=False))
