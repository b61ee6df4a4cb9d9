"""Assigns a state's records to workers, and tracks which have been consumed.

``worker_shares`` assigns them, and ``Progress`` tracks them.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

from zwerm.data._files import Files
from zwerm.data._sharding import Extent, Stream, reader_ranges, stream_offsets
from zwerm.data._state import State

Part = tuple[int, int, int]
"""One worker's range of one stream: (epoch, the stream's number, the range's start)."""


class Worker(NamedTuple):
    """A process that reads for a rank. A loader takes a batch from each in turn."""

    number: int = 0
    workers: int = 1
    batch_size: int = 1


class WorkerShare(NamedTuple):
    """What one worker reads in one epoch: a range of each stream."""

    epoch: int
    streams: list[Stream]
    ranges: list[range]

    def advanced(self, records: int) -> list[int]:
        """Returns how far each range has come after ``records``, or after all."""
        lengths = [len(each) for each in self.ranges]
        return stream_offsets(lengths, min(records, sum(lengths)))


def worker_shares(
    state: State, files: Files, repeat: bool, worker: Worker
) -> Iterator[WorkerShare]:
    """Yields what ``worker`` reads in each epoch, starting from ``state``.

    Workers get whole batches, so that in a loader's output one epoch ends before the
    next begins.
    """
    later = (
        (epoch, state.epoch_streams(files, epoch)) for epoch in count(state.next_epoch)
    )
    before = 0
    for epoch, streams in chain(state.todo.items(), later if repeat else ()):
        lengths = [len(stream) for stream in streams]
        yield WorkerShare(epoch, streams, reader_ranges(lengths, before, *worker))
        before += sum(lengths)


class Progress:
    """A starting state, and the records that have been consumed since."""

    def __init__(self, state: State, files: Files) -> None:
        self.start = state
        self._files = files
        self._todo = dict(state.todo)
        self._next_epoch = state.next_epoch
        # How far each part has been consumed.
        self._ends: dict[Part, int] = {}

    def record(self, files: Files, part: Part, end: int) -> None:
        """Marks ``part`` as consumed up to ``end``.

        ``files`` also tells a loader which dataset a report belongs to.
        """
        epoch, _, _ = part
        while epoch >= self._next_epoch:
            self._drop_finished()
            self._todo[self._next_epoch] = self.start.epoch_streams(
                files, self._next_epoch
            )
            self._next_epoch += 1
        self._ends[part] = end

    def skip(self, worker: Worker, records: int) -> None:
        """Marks the worker's first ``records`` as consumed."""
        remaining = worker_shares(self.start, self._files, True, worker)
        while records:
            share = next(remaining)
            steps = share.advanced(records)
            for number, (worker_range, step) in enumerate(
                zip(share.ranges, steps, strict=True)
            ):
                if step:
                    part = share.epoch, number, worker_range.start
                    self.record(self._files, part, worker_range.start + step)
            records -= sum(steps)

    def state(self) -> State:
        """Returns the starting state without the consumed records."""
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
        self._ends = {
            (epoch, stream, start): end
            for (epoch, stream, start), end in self._ends.items()
            if epoch in self._todo
        }


def _without(stream: Stream, consumed: list[range]) -> Iterator[Extent]:
    """Yields the stream's extents outside the sorted ranges ``consumed``."""
    start = 0
    for each in consumed:
        yield from stream.extents_between(start, each.start)
        start = max(start, each.stop)
    yield from stream.extents_between(start, len(stream))
