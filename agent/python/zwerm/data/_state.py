"""Where a rank stands: the blocks that it has still to read.

Rust's states have the same form.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zwerm.data._format import Files
from zwerm.data._order import Keys, whole
from zwerm.errors import InvalidArgument

_VERSION = 1


@dataclass
class State:
    seed: int | None
    rank: int
    world_size: int
    next_epoch: int
    """The first epoch whose blocks are not yet in ``todo``."""
    todo: dict[tuple[int, int], int] = field(default_factory=dict)
    """From an epoch and a block to how many of its records are consumed."""
    worker: tuple[int, int] = (0, 1)
    """It has only the blocks of this worker of that many."""

    def copy(self) -> "State":
        return replace(self, todo=dict(self.todo))

    def order(self, files: Files, epoch: int) -> list[int]:
        blocks = files.blocks(self.rank, self.world_size)
        return sorted(
            blocks, key=None if self.seed is None else Keys(self.seed, epoch).of
        )

    def deal(self, files: Files, until: int) -> "State":
        """Adds the blocks of the epochs before that one."""
        for epoch in range(self.next_epoch, until):
            self.todo.update(((epoch, block), 0) for block in self.order(files, epoch))
            self.next_epoch += 1
        return self.keep_to(self.worker)

    def keep_to(self, worker: tuple[int, int]) -> "State":
        number, count = self.worker = worker
        if count > 1:
            self.todo = {
                (epoch, block): taken
                for (epoch, block), taken in self.todo.items()
                if (epoch + block // self.world_size) % count == number
            }
        return self

    def note(self, files: Files, place: tuple[int, int], taken: int | None) -> None:
        """With ``None``, the whole block is consumed."""
        if place[0] >= self.next_epoch:
            self.deal(files, place[0] + 1)
        if taken is None:
            self.todo.pop(place, None)
        else:
            self.todo[place] = taken

    def to_dict(self, files: Files) -> dict[str, Any]:
        count = len(files.entries)
        return {
            "version": _VERSION,
            "dataset": [count, files.checksum(count)],
            "seed": self.seed,
            "rank": self.rank,
            "world_size": self.world_size,
            "next_epoch": self.next_epoch,
            "todo": [[*place, taken] for place, taken in list(self.todo.items())],
        }


def _parse(saved: Mapping[str, Any], files: Files) -> State:
    try:
        if (version := saved["version"]) != _VERSION:
            raise InvalidArgument(f"a state has version {version!r}, which is unknown")
        count, checksum = saved["dataset"]
        if checksum != files.checksum(count):
            raise InvalidArgument(f"a state is not of {files.folder} as it is now")
        seed = None if saved["seed"] is None else whole("seed", saved["seed"])
        numbers = (
            whole(key, saved[key]) for key in ("rank", "world_size", "next_epoch")
        )
        state = State(seed, next(numbers), next(numbers), next(numbers))
        for epoch, block, taken in saved["todo"]:
            if files.is_read(block):
                state.todo[whole("an epoch", epoch), block] = whole("a count", taken)
    except InvalidArgument:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"that is no state of a Dataset: {error!r}") from None
    return state


def load(saved: Sequence[Any], files: Files, rank: int, world_size: int) -> State:
    """At another world size, all that the old ranks had left goes round the new."""
    states = [_parse(each, files) for each in saved]
    if len({(state.seed, state.world_size) for state in states}) != 1:
        raise InvalidArgument("give states of one seed and one world size")
    seed, before = states[0].seed, states[0].world_size
    for state in states:
        if (state.rank, before) == (rank, world_size):
            return state
    ranks = sorted(state.rank for state in states)
    if len(ranks) != before or ranks != list(range(before)):
        raise InvalidArgument(
            f"another rank or world size needs the states of all {before} ranks"
        )

    def key(item: tuple[tuple[int, int], int]) -> tuple[int, int]:
        epoch, block = item[0]
        return epoch, block if seed is None else Keys(seed, epoch).of(block)

    until = max(state.next_epoch for state in states)
    pool = [item for s in states for item in s.deal(files, until).todo.items()]
    todo = dict(sorted(pool, key=key)[rank::world_size])
    return State(seed, rank, world_size, until, todo)
