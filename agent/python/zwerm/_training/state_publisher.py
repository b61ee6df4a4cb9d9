"""Publishes a member's state to its run: as a lineage, a snapshot or a checkpoint.

All ranks call every method, and the leader talks to the agent.

``declare_state`` sends the lineage, which says what state the member holds.
``offer_snapshot`` sends the state itself for joiners, and ``checkpoint`` for the disk.
"""

import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from zwerm._training.checkpoints import CheckpointKind
from zwerm._training.leader import Leader
from zwerm._training.options import Checkpointing, Policy
from zwerm._training.ranks import Ranks
from zwerm._training.replica import Replica
from zwerm._training.rounds import Lineage

T = TypeVar("T")


class StatePublisher:
    """Holds a member's replica, and tells the run about it through the leader rank.

    Making one joins the run: the first rank calls ``make_leader``, which attaches to
    the agent. ``AllReduceLoop`` extends this class with steps and rounds.

    There are two ways to reach the leader. ``from_leader`` is a collective: all ranks
    wait for the result. ``on_leader`` sends nothing, and the other ranks go straight
    on.
    """

    leader: Leader
    """Exists only on the leader rank, where ``_join_run`` sets it."""

    def __init__(
        self,
        ranks: Ranks,
        replica: Replica,
        make_leader: Callable[[Lineage], Leader],
        policy: Policy,
        checkpointing: Checkpointing,
        run: str,
    ) -> None:
        self.ranks = ranks
        self.replica = replica
        self.run = run
        self.timeout = policy.timeout
        self.fixed_fields = {
            "quorum": policy.quorum,
            "resumes": checkpointing.resumes,
            "life": secrets.randbits(52),
        }
        """The lineage's fields that never change. ``life`` identifies this process."""
        self.has_stepped = False
        """Whether the script has taken an optimizer step, in ``AllReduceLoop.step``."""
        self.is_state_from_script = False
        """The state is a checkpoint that the script loaded, so it may be of another
        run. ``AllReduceLoop.restore`` sets this. A round or a catch-up clears it."""
        self._is_closing = False
        lineage = self.lineage(replica.digest())
        self.name = ranks.from_leader(partial(self._join_run, make_leader, lineage))

    def _join_run(
        self, make_leader: Callable[[Lineage], Leader], lineage: Lineage
    ) -> str:
        """Attaches the leader rank to the agent, and returns the member's name."""
        self.leader = make_leader(lineage)
        self.replica.set_staging(self.leader.session.staging.inputs)
        return self.leader.session.member.name

    def from_leader(self, call: Callable[[Leader], T]) -> T:
        """Runs ``call`` on the leader, and gives all ranks its result or its error."""
        return self.ranks.from_leader(lambda: call(self.leader))

    def on_leader(self, call: Callable[[Leader], object]) -> None:
        """Runs ``call`` on the leader only.

        ``call`` must not raise, since the other ranks would not learn of the error.
        """
        if self.ranks.is_leader:
            call(self.leader)

    def warn(self, what: str) -> None:
        text = f"{self.name} {what}"
        self.on_leader(lambda _: warnings.warn(text, RuntimeWarning, stacklevel=2))

    def close(self) -> None:
        self.on_leader(lambda leader: leader.session.member.close())
        self.on_leader(lambda leader: leader.checkpoints.close())

    def declare_closing(self, leader: Leader) -> None:
        """Tells the agent, once, that this member has finished training."""
        if not self._is_closing:
            self._is_closing = True
            leader.session.declare(replace(leader.session.lineage, closing=True))

    def checkpoint(self, kind: CheckpointKind) -> None:
        """Hands a checkpoint to the agent."""
        state = self.replica.save_with_frozen()
        self.from_leader(lambda leader: leader.checkpoints.write(state, kind))

    def offer_snapshot(self, is_start_state: bool = False) -> None:
        """Hands the agent a snapshot of the shared state, for joiners.

        ``is_start_state`` means that the next step must start from this state. The
        leader then keeps the snapshot, for ``AllReduceLoop.check_start``.
        """
        self.from_leader(lambda leader: leader.session.staging.preallocate())
        state = self.replica.save(with_local=False)
        self.from_leader(lambda leader: leader.offer_snapshot(state, is_start_state))

    def lineage(self, digest: int | None) -> Lineage:
        """Returns what identifies the replica's state, whose checksum is ``digest``."""
        position = self.replica.position
        closing = self._is_closing
        return Lineage(position, digest, self.fixed_fields, closing=closing)

    def declare_state(self) -> None:
        """Tells the agent the round and digest of the replica."""
        lineage = self.lineage(self.replica.digest())
        self.on_leader(lambda leader: leader.session.declare(lineage))
