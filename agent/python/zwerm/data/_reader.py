"""Reads and decodes one worker's records, taking from its streams in turn.

Start at ``Reader.read``.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from zwerm.data._files import Files
from zwerm.data._index import HEADER
from zwerm.data._order import Keys
from zwerm.data._progress import Part, WorkerShare
from zwerm.data._serializers import Decode
from zwerm.data._sharding import interleave
from zwerm.errors import BadDataset

# For each stream, this many records' offsets are converted to Python ints at a time.
_CHUNK = 1024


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
    """Reads a worker's shares, and calls ``report`` before it yields each record."""

    def __init__(
        self,
        files: Files,
        seed: int | None,
        decode: Decode,
        report: Callable[[Part, int], None],
    ) -> None:
        self._files = files
        self._seed = seed
        self._decode = decode
        self._report = report
        # Streams that are in the same block share it.
        self._open_blocks: WeakValueDictionary[tuple[int, int], _Block] = (
            WeakValueDictionary()
        )

    def read(self, shares: Iterator[WorkerShare], skip: int) -> Iterator[Any]:
        """Yields the assigned records, except the first ``skip``."""
        for share in shares:
            skipped = share.advanced(skip)
            skip -= sum(skipped)
            left = [span[n:] for span, n in zip(share.ranges, skipped, strict=True)]
            streams = [self._read_stream(share, k, span) for k, span in enumerate(left)]
            for number in interleave([len(span) for span in left]):
                yield next(streams[number])

    def _read_stream(
        self, share: WorkerShare, number: int, left: range
    ) -> Iterator[Any]:
        part = share.epoch, number, share.ranges[number].start
        offset = left.start
        for each in share.streams[number].extents_between(left.start, left.stop):
            for record in self._read_extent(share.epoch, *each):
                offset += 1
                self._report(part, offset)
                yield record

    def _read_extent(
        self, epoch: int, number: int, start: int, end: int
    ) -> Iterator[Any]:
        """Yields the decoded records ``start`` to ``end`` of block ``number``."""
        block = self._open_blocks.get((epoch, number))
        if block is None:
            block = self._open_blocks[epoch, number] = _Block(
                self._files, number, self._seed, epoch
            )
        for first in range(start, end, _CHUNK):
            for begin, stop in block.spans[first : min(first + _CHUNK, end)].tolist():
                try:
                    record = self._decode(block.data[begin:stop])
                except Exception as error:
                    where = self._files.place(number, begin - HEADER.size)
                    raise BadDataset(f"{where} cannot be decoded: {error}") from error
                yield record
