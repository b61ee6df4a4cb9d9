"""Where a rank stands: the records that it has still to read.

Rust's states have the same form.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zwerm.data._deal import Slice, Stream, deal, stream_count
from zwerm.data._files import Files
from zwerm.data._order import Keys, whole
from zwerm.errors import InvalidArgument

VERSION = 2


@dataclass(frozen=True)
class State:
    seed: int | None
    rank: int
    world_size: int
    next_epoch: int
    """The first epoch that is not yet dealt into ``todo``."""
    todo: dict[int, list[Stream]] = field(default_factory=dict)
    """What is left of each epoch's streams."""

    def line_up(self, epoch: int, slices: Iterable[Slice]) -> Stream:
        """In the epoch's order of blocks."""
        line = sorted(slices)
        if self.seed is None:
            return Stream(line)
        blocks = np.array([block for block, _, _ in line], np.uint64)
        order = Keys(self.seed, epoch).of(blocks).argsort(kind="stable")
        return Stream(line[index] for index in order.tolist())

    def deal(
        self,
        files: Files,
        epoch: int,
        slices: Iterable[Slice] | None = None,
        file_count: int | None = None,
    ) -> list[Stream]:
        """This rank's streams of those slices, or of the first ``file_count`` files."""
        blocks = list(files.blocks(file_count))
        if slices is None:
            slices = ((block, 0, each.records) for block, each in blocks)
        largest = max((each.size for _, each in blocks), default=0)
        count = 1 if self.seed is None else stream_count(largest)
        return deal(
            self.line_up(epoch, slices), count, epoch, self.rank, self.world_size
        )

    def to_dict(self, files: Files) -> dict[str, Any]:
        count = len(files.entries)
        return {
            "version": VERSION,
            "dataset": [count, files.fingerprint(count)],
            "seed": self.seed,
            "rank": self.rank,
            "world_size": self.world_size,
            "next_epoch": self.next_epoch,
            "todo": [
                [epoch, [list(each) for each in stream.slices]]
                for epoch, streams in self.todo.items()
                for stream in streams
                if stream
            ],
        }


def fresh(files: Files, seed: int | None, rank: int, world: int, epoch: int) -> State:
    state = State(seed, rank, world, epoch + 1)
    state.todo[epoch] = state.deal(files, epoch)
    return state


def _restore(saved: Mapping[str, Any], files: Files, until: int) -> State:
    """Without the blocks that have been masked since. The epochs before ``until``,
    which other ranks have begun, are dealt as they were to those ranks."""
    if (version := saved["version"]) not in (1, VERSION):
        raise InvalidArgument(f"a state has version {version!r}, which is unknown")
    file_count, fingerprint = saved["dataset"]
    if fingerprint != files.fingerprint(file_count):
        raise InvalidArgument(f"a state is not of {files.folder} as it is now")
    seed = None if saved["seed"] is None else whole("seed", saved["seed"])
    world_size = whole("world_size", saved["world_size"], 1)
    rank = whole("rank", saved["rank"], 0, world_size - 1)
    state = State(seed, rank, world_size, until)
    streams, behind = saved["todo"], range(saved["next_epoch"], until)
    if version == 1:
        streams = _streams_of_version_1(saved, state, files, behind)
    for epoch, slices in streams:
        unread = (
            (
                block,
                whole("a start", start),
                min(whole("an end", end), files.records_in(block)),
            )
            for block, start, end in slices
        )
        state.todo.setdefault(whole("an epoch", epoch), []).append(Stream(unread))
    if version == VERSION:
        for epoch in behind:
            state.todo[epoch] = state.deal(files, epoch, file_count=file_count)
    return state


def _streams_of_version_1(
    saved: Mapping[str, Any], state: State, files: Files, behind: range
) -> Iterable[tuple[int, list[Slice]]]:
    """It read whole blocks one after another, which is one stream an epoch. A rank had
    those whose number was the rank, modulo the world size."""
    streams: dict[int, list[Slice]] = {}
    for epoch, block, taken in saved["todo"]:
        streams.setdefault(epoch, []).append((block, taken, files.records_in(block)))
    own = [
        (block, 0, each.records)
        for block, each in files.blocks(saved["dataset"][0])
        if block % state.world_size == state.rank
    ]
    streams.update((epoch, state.line_up(epoch, own).slices) for epoch in behind)
    return streams.items()


def load(saved: Sequence[Any], files: Files, rank: int, world_size: int) -> State:
    """At another world size, all that the old ranks had left is dealt to the new."""
    try:
        until = max(whole("next_epoch", each["next_epoch"]) for each in saved)
        worlds = {(each["seed"], each["world_size"]) for each in saved}
        own = [s for s in saved if (s["rank"], s["world_size"]) == (rank, world_size)]
        states = [_restore(each, files, until) for each in own[:1] or saved]
    except InvalidArgument:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"that is no state of a Dataset: {error!r}") from None
    if len(worlds) != 1:
        raise InvalidArgument("give states of one seed and one world size")
    if own:
        return states[0]
    before, ranks = states[0].world_size, sorted(state.rank for state in states)
    if len(ranks) != before or ranks != list(range(before)):
        raise InvalidArgument(
            f"another rank or world size needs the states of all {before} ranks"
        )
    dealt = State(states[0].seed, rank, world_size, until)
    for epoch in sorted({epoch for state in states for epoch in state.todo}):
        streams = (each for state in states for each in state.todo.get(epoch, ()))
        slices = (each for stream in streams for each in stream.slices)
        dealt.todo[epoch] = dealt.deal(files, epoch, slices)
    return dealt
