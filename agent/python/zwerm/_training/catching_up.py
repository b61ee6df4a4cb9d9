"""Brings a member that is new, behind or drifted to the run's newest state.

Start at ``CatchingUp.load``. All ranks call it. A member has *drifted* if it is at the
run's round, but its parameters differ from the other members'.
"""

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
from zwerm._training.checkpoints import CheckpointKind
from zwerm._training.leader import Leader
from zwerm._training.outage import NO_PROGRESS_SECONDS
from zwerm._training.rounds import Round
from zwerm._training.state_fetch import FetchedState, StateFetch
from zwerm._training.state_publisher import StatePublisher
from zwerm.errors import InvalidArgument, Timeout

_MAX_DRIFTS = 3
_WITHIN_ROUNDS = 20
"""A member that drifts ``_MAX_DRIFTS`` times within this many rounds is assumed to have
other floating-point rounding than its peers. Its gradients are still good, so from then
on it keeps them, and reloads only its parameters."""
_RETRY_SECONDS = 0.05


class Loaded(Enum):
    """What a catch-up has loaded from a peer."""

    NOTHING = auto()
    PARAMETERS = auto()
    STATE = auto()


class CatchingUp:
    """Fetches a peer's snapshot, and installs it in the member's replica."""

    def __init__(self, member: StatePublisher, inner: Optimizer) -> None:
        self._member = member
        self._inner = inner
        self._drifts: deque[int] = deque(maxlen=_MAX_DRIFTS)
        """The rounds of the latest drifts."""
        self.always_drifts = False
        """Whether drifts are so frequent that only the parameters are reloaded."""
        self.refused_since: float | None = None
        """Since when the matchmaker has refused the member, with no donor in reach."""

    def await_donor(self) -> None:
        """Pauses before another try at finding a donor, or raises after the timeout.

        The matchmaker can know of a newer state before this agent finds its holder.
        """
        member = self._member
        now = time.monotonic()
        timeout = member.timeout
        since = self.refused_since = self.refused_since or now
        if now - since > (NO_PROGRESS_SECONDS if timeout is None else timeout):
            self.refused_since = None
            raise Timeout(
                f"{member.name} must catch up, and reaches no member that is ahead",
                "`zwerm why` says which links are cut",
            )
        time.sleep(_RETRY_SECONDS)

    def load(
        self, is_start_state: bool, replays: bool = True, may_repair: bool = False
    ) -> Loaded:
        """Fetches the run's newest state, and installs it if a peer was ahead.

        ``is_start_state`` means that the member has not stepped yet, and will start
        from what is loaded. With ``replays``, the others keep training meanwhile, and
        their rounds are replayed. With ``may_repair``, only the parameters are loaded
        if nothing else differs.
        """
        member = self._member
        # Only the leader has a fetch. On the other ranks the list stays empty.
        fetches: list[StateFetch] = []
        member.on_leader(
            lambda leader: fetches.append(
                StateFetch(leader.session, member.timeout, replays)
            )
        )
        try:
            is_complete = False
            while not is_complete:
                is_complete = member.ranks.from_leader(lambda: fetches[0].poll())
            fetched = fetches[0].fetched if fetches else None
            has_state, rounds = member.ranks.from_leader(
                lambda: (
                    fetches[0].fetched.state is not None,
                    [committed for committed, _ in fetches[0].fetched.rounds],
                )
            )
            loaded = self._install(fetched, rounds, may_repair) if has_state else None
            if loaded is None:
                member.on_leader(_stop_following)
            elif rounds:
                member.declare_state()
                if is_start_state:
                    member.offer_snapshot(is_start_state)
            elif fetched and fetched.fd is not None:
                # A script may change the parameters between steps, as a clamp does, so
                # they need not be as they were when the donors took their digest.
                declared = fetched.state["zwerm"]["declared"]
                member.leader.session.declare(member.lineage(declared))
                if is_start_state:
                    member.leader.offer_file(fetched.fd, is_start_state)
            return loaded or Loaded.NOTHING
        except BaseException:
            member.on_leader(_stop_following)
            raise
        finally:
            for fetch in fetches:
                fetch.close()

    def _install(
        self, fetched: FetchedState | None, rounds: list[Round], may_repair: bool
    ) -> Loaded:
        """Restores the snapshot and replays ``rounds``. ``fetched`` is the leader's."""
        member = self._member
        state = fetched and fetched.state
        with interrupts_deferred():
            if may_repair and member.replica.repair(state):
                return Loaded.PARAMETERS
        member.from_leader(lambda leader: self._check_fits(state, leader))
        self._set_aside_if_lost()
        with interrupts_deferred():
            member.replica.restore(state)
            for committed in rounds:
                means: list[Tensor] = []
                if fetched:
                    _, means = fetched.rounds.pop(0)
                member.replica.apply(committed, means)
            self._inner.zero_grad()
            member.on_leader(
                lambda leader: leader.timer.reset_after_catch_up(member.replica.round)
            )
            member.is_state_from_script = False
        # Only the agents' checkpoints include the weights that are not trained.
        is_agent_checkpoint = state and "frozen_weights" in state["zwerm"]
        resumes_unasked = member.fixed_fields["resumes"] == "unfinished"
        if is_agent_checkpoint and resumes_unasked and not member.has_stepped:
            history.warn_resumed(member.run, member.replica.round)
        return Loaded.STATE

    def _check_fits(self, state: Any, leader: Leader) -> None:
        """Raises if the state is of another model, or would not fit in memory."""
        member = self._member
        try:
            member.replica.check_memory(state, leader.session.staging)
        except InvalidArgument as error:
            if "frozen_weights" not in state["zwerm"]:
                raise
            raise InvalidArgument(
                f"the agents keep a checkpoint of run {member.run!r}, and {error}",
                "choose another run name, or delete it with `zwerm train forget`",
            ) from None

    def _set_aside_if_lost(self) -> None:
        """Checkpoints the current state if it has rounds that the run's state lacks."""
        member = self._member
        replica = member.replica
        if not replica.round:
            return
        run_status = member.from_leader(lambda leader: leader.await_status())
        if member.is_state_from_script:
            history.check_belongs(member.run, replica.position, run_status)
        if run_status.has_unshared_rounds:
            member.checkpoint(CheckpointKind.SET_ASIDE)
            number = replica.round
            member.on_leader(
                lambda _: history.warn_set_aside(member.run, member.name, number)
            )

    def record_drift(self) -> None:
        """Counts a drift, and switches to repairs if drifts are frequent."""
        self._drifts.append(self._member.replica.round)
        is_frequent = self._drifts[-1] - self._drifts[0] <= _WITHIN_ROUNDS
        if len(self._drifts) == _MAX_DRIFTS and is_frequent and not self.always_drifts:
            self.always_drifts = True
            warnings.warn(
                f"the parameters of {self._member.name} keep drifting from the "
                "others', as on another kind of GPU: each round now waits while they "
                "are reloaded, which the modes 'local' and 'diloco' never need",
                RuntimeWarning,
                stacklevel=2,
            )


def _stop_following(leader: Leader) -> None:
    """Tells the agent that the member is no longer catching up."""
    leader.session.declare(replace(leader.session.lineage, follows=False))
