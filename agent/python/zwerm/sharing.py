"""Sharing: one member of a run whose members mix with their neighbours in a graph."""

import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zwerm import _arguments, _failure
from zwerm._connection import Message, find_socket
from zwerm._interrupts import interrupts_deferred
from zwerm._sharing.link import Link
from zwerm._sharing.shelf import Shelf
from zwerm._terms import Terms
from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self


@dataclass(frozen=True)
class Mixed:
    """A round that a member has had."""

    round: int
    """By the count that the run's members share."""

    members: dict[int, str]
    """The name of each neighbour that it mixed with, by vertex."""

    weights: dict[int, float]
    """Theirs. The member has kept the remainder."""

    left_out: dict[int, str]
    """Why, for each other neighbour: such as ``declined`` or ``lost``."""

    compensated: list[str]
    """Those with whom it evened out an edge that only they had used."""

    @classmethod
    def _of(cls, cue: Message) -> "Mixed":
        used = [edge for edge in cue["edges"] if edge["state"] == "used"]
        return cls(
            cue["round"],
            {edge["vertex"]: edge["member"] for edge in used},
            {edge["vertex"]: edge["weight"] for edge in used},
            {e["vertex"]: e["state"] for e in cue["edges"] if e["state"] != "used"},
            cue["compensated"],
        )


class Sharing:
    """Mixes ``tensors`` in place with those of its neighbours in the graph of ``run``.

    ``tensors`` is as for ``Averager``. ``rank`` is this member's vertex. Without one it
    takes the lowest that is free. The graph is a ring until ``zwerm graph set`` gives
    another.

    ``codec`` is ``none``, ``fp16``, ``bf16``, ``int8``, ``topk:FRACTION``,
    ``random:FRACTION`` or ``choco:FRACTION:GAMMA``, and the same on all members.

    ``only(name)`` says whether a tensor is shared. ``choose(round, neighbours)``
    returns the vertices to mix with in that round, and an edge is used if both its ends
    choose it. The run's first round waits for ``min_members``.

    The member stays attached until ``close()``, or the end of this object or process.
    If its agent is restarted, it attaches again by itself.
    """

    def __init__(
        self,
        tensors: Any,
        run: str,
        rank: int | None = None,
        codec: str = "none",
        *,
        only: Callable[[str], object] | None = None,
        choose: Callable[[int, list[int]], Iterable[int]] | None = None,
        min_members: int | None = None,
        agent: "str | os.PathLike[str] | None" = None,
    ) -> None:
        request = _arguments.to_share(run, rank, codec, min_members)
        for name, hook in {"only": only, "choose": choose}.items():
            if hook is not None and not callable(hook):
                raise InvalidArgument(f"{name} must be a function, not {hook!r}")
        self.run, self.choose = run, choose
        self.neighbours: list[int] = []
        """The vertices next to it in its latest round."""
        self._link = Link(
            find_socket(agent), {**request, "trains": False}, Shelf(tensors, only)
        )

    def step(self, timeout: float | str | timedelta | None = None) -> Mixed:
        """Has one round. If it raises, the tensors are as they were.

        Each neighbour gets the weight 1 / (1 + the larger of the two degrees). That of
        a neighbour which is dead, frozen or not finite stays with this member.

        ``timeout`` is a hard deadline in seconds. With none, the step fails after ten
        minutes without progress. After a timeout, the next step tries the same round.
        """
        link, terms = self._link, Terms.within(_arguments.timeout(timeout))
        if os.getpid() != link.pid:
            raise Error("this member belongs to another process", "make one in each")
        with link.step():
            while (cue := link.next_cue(terms))["cue"] != "take":
                if cue["cue"] == "load":
                    chosen = self._choose(cue["round"], cue["neighbours"])
                    link.shelf.copy_in(link.shelf.slot(cue["slot"], cue["held"]))
                    link.loaded(cue, chosen)
            with interrupts_deferred():
                if cue["has_sum"]:
                    link.shelf.add_sums()
                link.taken(cue)
        return Mixed._of(cue)

    @property
    def name(self) -> str:
        """The node's name, or ``n0#2`` for that node's second member of the run."""
        return self._link.name

    @property
    def rank(self) -> int:
        """Its vertex. One that was assigned may change until the first round."""
        return self._link.rank

    @property
    def communication_round(self) -> int:
        """How many rounds it has had. It leaps over those that it missed."""
        return self._link.rounds

    @property
    def sent(self) -> dict[int, int]:
        """The bytes of tensors that it has sent to each vertex."""
        return self._link.sent

    @property
    def total_data(self) -> int:
        """The bytes of tensors that it has sent."""
        return sum(self.sent.values())

    def close(self) -> None:
        """Leaves the run. A step that is under way fails."""
        if not self._link.closed and os.getpid() == self._link.pid:
            self._link.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        with _failure.leaving_block(error):
            self.close()

    def __repr__(self) -> str:
        return f"<Sharing {self.name} of run {self.run!r}, rank {self.rank}>"

    def _choose(self, number: int, neighbours: list[int]) -> list[int] | None:
        self.neighbours = neighbours
        if self.choose is None:
            return None
        answer = self.choose(number, list(neighbours))
        try:
            chosen = [operator.index(vertex) for vertex in answer]
        except TypeError:
            raise InvalidArgument(
                f"choose returned {answer!r}, and must return a list of vertices"
            ) from None
        if strangers := set(chosen) - set(neighbours):
            raise InvalidArgument(
                f"choose returned vertex {min(strangers)}, "
                f"and the neighbours in round {number} are {neighbours}"
            )
        return chosen
