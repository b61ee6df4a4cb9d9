"""``zwerm.Sharing``: mixes tensors with a member's neighbours in a graph (D-PSGD).

Start at ``Sharing.step``. It copies the tensors to shared memory, the agent exchanges
them with the neighbours, and the step adds the resulting update to the tensors.
"""

import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from zwerm import _arguments, _failure
from zwerm._connection import find_socket
from zwerm._interrupts import interrupts_deferred
from zwerm._sharing.buffer_pool import BufferPool
from zwerm._sharing.instruction import Instruction
from zwerm._sharing.session import SharingSession
from zwerm._step_spec import StepSpec
from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self


@dataclass(frozen=True)
class Mixed:
    """The result of one round of sharing."""

    round: int
    """The round's number, by the count that the run's members share."""

    members: dict[int, str]
    """The name of each neighbour that was mixed with, by vertex."""

    weights: dict[int, float]
    """Each such neighbour's weight. The member's own weight is the remainder."""

    left_out: dict[int, str]
    """Why each other neighbour was left out, such as ``declined`` or ``lost``."""

    compensated: list[str]
    """Neighbours with whom an earlier edge, which only they had used, was repaired."""

    @classmethod
    def _from_instruction(cls, take: Instruction) -> "Mixed":
        used = [edge for edge in take.edges if edge["state"] == "used"]
        return cls(
            take.round,
            {edge["vertex"]: edge["member"] for edge in used},
            {edge["vertex"]: edge["weight"] for edge in used},
            {e["vertex"]: e["state"] for e in take.edges if e["state"] != "used"},
            take.compensated,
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
        run: str | None = None,
        rank: int | None = None,
        codec: str = "none",
        *,
        only: Callable[[str], object] | None = None,
        choose: Callable[[int, list[int]], Iterable[int]] | None = None,
        min_members: int | None = None,
        agent: "str | os.PathLike[str] | None" = None,
    ) -> None:
        run = _arguments.run_name(run)
        request = _arguments.sharing_request(run, rank, codec, min_members)
        for name, hook in {"only": only, "choose": choose}.items():
            if hook is not None and not callable(hook):
                raise InvalidArgument(f"{name} must be a function, not {hook!r}")
        self.run = run
        self.choose = choose
        self.neighbours: list[int] = []
        """The vertices next to this member in its latest round."""
        self._session = SharingSession(
            find_socket(agent), {**request, "trains": False}, BufferPool(tensors, only)
        )

    def step(self, timeout: float | str | timedelta | None = None) -> Mixed:
        """Runs one round. If it raises, the tensors are unchanged.

        Each neighbour gets the weight 1 / (1 + the larger of the two degrees). The
        weight of a neighbour that is dead, frozen or not finite stays with this member.

        ``timeout`` is a hard deadline in seconds. With none, the step fails after ten
        minutes without progress. After a timeout, the next step tries the same round.
        """
        session = self._session
        spec = StepSpec.within(_arguments.timeout(timeout))
        if os.getpid() != session.pid:
            raise Error("this member belongs to another process", "make one in each")
        with session.step():
            while (instruction := session.next_instruction(spec)).kind != "take":
                if instruction.kind == "load":
                    chosen = self._choose(instruction.round, instruction.neighbours)
                    session.buffer_pool.copy_in(
                        session.buffer_pool.take_slot(
                            instruction.slot, instruction.held_slots
                        )
                    )
                    session.confirm_loaded(instruction, chosen)
            with interrupts_deferred():
                if instruction.has_sum:
                    session.buffer_pool.add_sums()
                session.confirm_applied(instruction)
        return Mixed._from_instruction(instruction)

    @property
    def name(self) -> str:
        """The node's name, or ``n0#2`` for that node's second member of the run."""
        return self._session.name

    @property
    def rank(self) -> int:
        """This member's vertex. An assigned one may change until the first round."""
        return self._session.rank

    @property
    def communication_round(self) -> int:
        """How many rounds this member has had, counting those that it missed."""
        return self._session.rounds

    @property
    def sent(self) -> dict[int, int]:
        """The bytes of tensors that this member has sent to each vertex."""
        return self._session.sent

    @property
    def total_data(self) -> int:
        """The bytes of tensors that this member has sent in all."""
        return sum(self.sent.values())

    def close(self) -> None:
        """Leaves the run. A step that is under way fails."""
        if not self._session.closed and os.getpid() == self._session.pid:
            self._session.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        with _failure.leaving_block(error):
            self.close()

    def __repr__(self) -> str:
        return f"<Sharing {self.name} of run {self.run!r}, rank {self.rank}>"

    def _choose(self, number: int, neighbours: list[int]) -> list[int] | None:
        """Calls the user's ``choose``, and validates the vertices that it returns."""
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
        if non_neighbours := set(chosen) - set(neighbours):
            raise InvalidArgument(
                f"choose returned vertex {min(non_neighbours)}, "
                f"and the neighbours in round {number} are {neighbours}"
            )
        return chosen
