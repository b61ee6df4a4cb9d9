"""Saves and loads a rank's reading position: the records that it has yet to read.

``State.to_dict`` saves a state, ``load`` loads it, and ``fresh`` starts an epoch. The
Rust crate's states have the same form.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zwerm.data._files import Files
from zwerm.data._order import Keys, check_int
from zwerm.data._sharding import Extent, Stream, rank_streams, stream_count
from zwerm.errors import InvalidArgument

VERSION = 2


@dataclass(frozen=True)
class State:
    """The records that one rank has yet to read."""

    seed: int | None
    rank: int
    world_size: int
    next_epoch: int
    """The first epoch that has not been added to ``todo``."""
    todo: dict[int, list[Stream]] = field(default_factory=dict)
    """What is left of each epoch's streams."""

    def line_up(self, epoch: int, extents: Iterable[Extent]) -> Stream:
        """Joins the extents into one stream, in the epoch's order of blocks."""
        line = sorted(extents)
        if self.seed is None:
            return Stream(line)
        blocks = np.array([block for block, _, _ in line], np.uint64)
        order = Keys(self.seed, epoch).of(blocks).argsort(kind="stable")
        return Stream(line[index] for index in order.tolist())

    def epoch_streams(
        self,
        files: Files,
        epoch: int,
        extents: Iterable[Extent] | None = None,
        file_count: int | None = None,
    ) -> list[Stream]:
        """Returns this rank's streams of ``extents``, or of ``file_count`` files."""
        blocks = list(files.blocks(file_count))
        if extents is None:
            extents = ((block, 0, each.records) for block, each in blocks)
        largest = max((each.size for _, each in blocks), default=0)
        count = 1 if self.seed is None else stream_count(largest)
        return rank_streams(
            self.line_up(epoch, extents), count, epoch, self.rank, self.world_size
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
                [epoch, [list(each) for each in stream.extents]]
                for epoch, streams in self.todo.items()
                for stream in streams
                if stream
            ],
        }


def fresh(files: Files, seed: int | None, rank: int, world: int, epoch: int) -> State:
    """Returns the state at the start of ``epoch``."""
    state = State(seed, rank, world, epoch + 1)
    state.todo[epoch] = state.epoch_streams(files, epoch)
    return state


def _restore(saved: Mapping[str, Any], files: Files, until: int) -> State:
    """Parses a saved state, and drops blocks that have been masked since.

    Other ranks may have begun later epochs than this one. So all epochs before
    ``until`` are added, sharded by the saved world size.
    """
    if (version := saved["version"]) not in (1, VERSION):
        raise InvalidArgument(f"a state has version {version!r}, which is unknown")
    file_count, fingerprint = saved["dataset"]
    if fingerprint != files.fingerprint(file_count):
        raise InvalidArgument(f"a state is not of {files.folder} as it is now")
    seed = None if saved["seed"] is None else check_int("seed", saved["seed"])
    world_size = check_int("world_size", saved["world_size"], 1)
    rank = check_int("rank", saved["rank"], 0, world_size - 1)
    state = State(seed, rank, world_size, until)
    streams = saved["todo"]
    missed_epochs = range(saved["next_epoch"], until)
    if version == 1:
        streams = _streams_of_version_1(saved, state, files, missed_epochs)
    for epoch, extents in streams:
        unread = (
            (
                block,
                check_int("a start", start),
                min(check_int("an end", end), files.records_in(block)),
            )
            for block, start, end in extents
        )
        state.todo.setdefault(check_int("an epoch", epoch), []).append(Stream(unread))
    if version == VERSION:
        for epoch in missed_epochs:
            state.todo[epoch] = state.epoch_streams(files, epoch, file_count=file_count)
    return state


def _streams_of_version_1(
    saved: Mapping[str, Any], state: State, files: Files, missed_epochs: range
) -> Iterable[tuple[int, list[Extent]]]:
    """Converts the ``todo`` of version 1, which has one stream for each epoch.

    That version read whole blocks one after another. A rank had the blocks whose number
    was its rank, modulo the world size.
    """
    streams: dict[int, list[Extent]] = {}
    for epoch, block, taken in saved["todo"]:
        streams.setdefault(epoch, []).append((block, taken, files.records_in(block)))
    own = [
        (block, 0, each.records)
        for block, each in files.blocks(saved["dataset"][0])
        if block % state.world_size == state.rank
    ]
    streams.update(
        (epoch, state.line_up(epoch, own).extents) for epoch in missed_epochs
    )
    return streams.items()


def load(saved: Sequence[Any], files: Files, rank: int, world_size: int) -> State:
    """Loads this rank's state, or reshards all ranks' states for a new world size."""
    try:
        until = max(check_int("next_epoch", each["next_epoch"]) for each in saved)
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
    old_world_size = states[0].world_size
    ranks = sorted(state.rank for state in states)
    if len(ranks) != old_world_size or ranks != list(range(old_world_size)):
        raise InvalidArgument(
            f"another rank or world size needs the states of all {old_world_size} ranks"
        )
    resharded = State(states[0].seed, rank, world_size, until)
    for epoch in sorted({epoch for state in states for epoch in state.todo}):
        streams = (each for state in states for each in state.todo.get(epoch, ()))
        extents = (each for stream in streams for each in stream.extents)
        resharded.todo[epoch] = resharded.epoch_streams(files, epoch, extents)
    return resharded
