"""One worker's records, taken from its streams in turn and decoded."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from zwerm.data._deal import turns
from zwerm.data._files import Files
from zwerm.data._index import HEADER
from zwerm.data._order import Keys
from zwerm.data._progress import Assignment, Part
from zwerm.data._serializers import Decode
from zwerm.errors import BadDataset

# The records whose places are Python objects at once, in each stream.
_AT_ONCE = 1024


class _Block:
    """A block's records, in their order for one epoch."""

    def __init__(self, files: Files, number: int, seed: int | None, epoch: int) -> None:
        self.data, bounds = files.read(number)
        edges = np.array(bounds, np.uint32)
        self.spans = np.column_stack([edges[:-1] + HEADER.size, edges[1:]])
        if seed is not None:
            numbers = np.arange(len(self.spans), dtype=np.uint64)
            self.spans = self.spans[Keys(seed, epoch, number).of(numbers).argsort()]


class Reader:
    """``report`` hears how far a part has come, just before each record is given."""

    def __init__(
        self,
        files: Files,
        seed: int | None,
        decode: Decode,
        report: Callable[[Part, int], None],
    ) -> None:
        self._files, self._seed = files, seed
        self._decode, self._report = decode, report
        # Streams that are in the same block share it.
        self._open: WeakValueDictionary[tuple[int, int], _Block] = WeakValueDictionary()

    def read(self, assignments: Iterator[Assignment], skip: int) -> Iterator[Any]:
        for assigned in assignments:
            skipped = assigned.advanced(skip)
            skip -= sum(skipped)
            left = [own[n:] for own, n in zip(assigned.ranges, skipped, strict=True)]
            streams = [self._stream(assigned, k, own) for k, own in enumerate(left)]
            for number in turns([len(own) for own in left]):
                yield next(streams[number])

    def _stream(self, assigned: Assignment, number: int, left: range) -> Iterator[Any]:
        part = assigned.epoch, number, assigned.ranges[number].start
        position = left.start
        for each in assigned.streams[number].cut(left.start, left.stop):
            for record in self._slice(assigned.epoch, *each):
                position += 1
                self._report(part, position)
                yield record

    def _slice(self, epoch: int, number: int, start: int, end: int) -> Iterator[Any]:
        block = self._open.get((epoch, number))
        if block is None:
            block = self._open[epoch, number] = _Block(
                self._files, number, self._seed, epoch
            )
        for first in range(start, end, _AT_ONCE):
            for a, b in block.spans[first : min(first + _AT_ONCE, end)].tolist():
                try:
                    record = self._decode(block.data[a:b])
                except Exception as error:
                    where = self._files.place(number, a - HEADER.size)
                    raise BadDataset(f"{where} cannot be decoded: {error}") from error
                yield record
