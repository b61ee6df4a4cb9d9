"""What a member shows its run: its lineage, its state and its checkpoints.

All ranks call every method, and the first speaks to the agent.
"""

import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from zwerm._training.checkpoints import Kind
from zwerm._training.options import Checkpointing, Policy
from zwerm._training.ranks import Ranks
from zwerm._training.replica import Replica
from zwerm._training.rounds import Lineage
from zwerm._training.speaker import Speaker

T = TypeVar("T")


class Participant:
    def __init__(
        self,
        ranks: Ranks,
        replica: Replica,
        attach: Callable[[Lineage], Speaker],
        policy: Policy,
        checkpointing: Checkpointing,
        run: str,
    ) -> None:
        self.ranks, self.replica, self.run = ranks, replica, run
        self.timeout = policy.timeout
        self.terms = {
            "quorum": policy.quorum,
            "resumes": checkpointing.resumes,
            "life": secrets.randbits(52),
        }
        self.has_stepped = False
        self.is_from_script = False
        """Its state is a checkpoint that the script loaded, and has led to no round."""
        self._is_closing = False
        lineage = self.lineage(replica.digest())

        def begin() -> str:
            self.speaker = attach(lineage)
            """Only the first rank has one."""
            replica.use(self.speaker.link.trays.inputs)
            return self.speaker.link.member.name

        self.name = ranks.ask(begin)

    def ask(self, call: Callable[[Speaker], T]) -> T:
        return self.ranks.ask(lambda: call(self.speaker))

    def tell(self, call: Callable[[Speaker], object]) -> None:
        """For what cannot fail, and is of no concern to the other ranks."""
        if self.ranks.speaks:
            call(self.speaker)

    def warn(self, what: str) -> None:
        text = f"{self.name} {what}"
        self.tell(lambda _: warnings.warn(text, RuntimeWarning, stacklevel=2))

    def close(self) -> None:
        self.tell(lambda speaker: speaker.link.member.close())
        self.tell(lambda speaker: speaker.checkpoints.close())

    def declare_closing(self, speaker: Speaker) -> None:
        if not self._is_closing:
            self._is_closing = True
            speaker.link.declare(replace(speaker.link.lineage, closing=True))

    def checkpoint(self, kind: Kind) -> None:
        state = self.replica.save_with_frozen()
        self.ask(lambda speaker: speaker.checkpoints.give(state, kind))

    def offer(self, is_start: bool = False) -> None:
        self.ask(lambda speaker: speaker.link.trays.take_memory())
        state = self.replica.save(own=False)
        self.ask(lambda speaker: speaker.offer(state, is_start))

    def lineage(self, digest: int | None) -> Lineage:
        position, closing = self.replica.position, self._is_closing
        return Lineage(position, digest, self.terms, closing=closing)

    def declare(self) -> None:
        lineage = self.lineage(self.replica.digest())
        self.tell(lambda speaker: speaker.link.declare(lineage))
