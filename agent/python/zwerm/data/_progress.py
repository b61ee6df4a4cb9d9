"""From a state to the records that one process reads, and back to a later state."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

from zwerm.data._deal import Slice, Stream, positions, share
from zwerm.data._files import Files
from zwerm.data._state import State

Part = tuple[int, int, int]
"""An epoch, the number of one of its streams, and where a worker's range starts."""


class Worker(NamedTuple):
    """A process that reads for a rank. A loader takes a batch of each in turn."""

    number: int = 0
    workers: int = 1
    batch_size: int = 1


class Assignment(NamedTuple):
    """What one worker reads in one epoch: a range of each stream."""

    epoch: int
    streams: list[Stream]
    ranges: list[range]

    def advanced(self, records: int) -> list[int]:
        """How far each range has come after that many records, or after all."""
        lengths = [len(each) for each in self.ranges]
        return positions(lengths, min(records, sum(lengths)))


def assignments(
    state: State, files: Files, repeat: bool, worker: Worker
) -> Iterator[Assignment]:
    """Workers' shares are whole batches, so that in a loader's output one epoch ends
    before the next begins."""
    later = ((epoch, state.deal(files, epoch)) for epoch in count(state.next_epoch))
    before = 0
    for epoch, streams in chain(state.todo.items(), later if repeat else ()):
        lengths = [len(stream) for stream in streams]
        yield Assignment(epoch, streams, share(lengths, before, *worker))
        before += sum(lengths)


class Progress:
    """A state, and what has been consumed since."""

    def __init__(self, state: State, files: Files) -> None:
        self.start, self._files = state, files
        self._todo, self._next_epoch = dict(state.todo), state.next_epoch
        # How far each part has been consumed.
        self._ends: dict[Part, int] = {}

    def note(self, files: Files, part: Part, end: int) -> None:
        """``files`` tells a loader which dataset a note is of."""
        while part[0] >= self._next_epoch:
            self._drop_finished()
            self._todo[self._next_epoch] = self.start.deal(files, self._next_epoch)
            self._next_epoch += 1
        self._ends[part] = end

    def skip(self, worker: Worker, records: int) -> None:
        """That worker's first records count as consumed."""
        remaining = assignments(self.start, self._files, True, worker)
        while records:
            assigned = next(remaining)
            steps = assigned.advanced(records)
            for number, (own, step) in enumerate(
                zip(assigned.ranges, steps, strict=True)
            ):
                if step:
                    part = assigned.epoch, number, own.start
                    self.note(self._files, part, own.start + step)
            records -= sum(steps)

    def state(self) -> State:
        consumed: dict[tuple[int, int], list[range]] = {}
        for (epoch, number, start), end in sorted(self._ends.items()):
            consumed.setdefault((epoch, number), []).append(range(start, end))
        todo = {
            epoch: [
                Stream(_without(stream, consumed.get((epoch, number), [])))
                for number, stream in enumerate(streams)
            ]
            for epoch, streams in list(self._todo.items())
        }
        return replace(self.start, next_epoch=self._next_epoch, todo=todo)

    def _drop_finished(self) -> None:
        left = {epoch: sum(map(len, streams)) for epoch, streams in self._todo.items()}
        for (epoch, _, start), end in self._ends.items():
            left[epoch] = left.get(epoch, 0) - (end - start)
        self._todo = {e: streams for e, streams in self._todo.items() if left[e] > 0}
        self._ends = {p: end for p, end in self._ends.items() if p[0] in self._todo}


def _without(stream: Stream, consumed: list[range]) -> Iterator[Slice]:
    start = 0
    for each in consumed:
        yield from stream.cut(start, each.start)
        start = max(start, each.stop)
    yield from stream.cut(start, len(stream))
