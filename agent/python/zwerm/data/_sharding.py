"""Shards an epoch's records among ranks, and a rank's records among its workers.

The epoch's blocks are lined up in a seeded order, and the line is cut into equal
*streams*. A reader takes one record from each stream in turn, so a batch mixes blocks
from all over the dataset. Each rank has one contiguous part of every stream, so it
reads few blocks that other ranks read too. The Rust crate computes the same shards.

Start at ``rank_streams``. ``reader_ranges`` divides streams among ranks or workers.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

Extent = tuple[int, int, int]
"""A block's number, and a range of its records in their order for the epoch."""

# A reader keeps one block of each stream in memory. Together they take about this much.
_OPEN_BLOCKS_BYTES = 128 << 20
_MIN_STREAMS = 2
_MAX_STREAMS = 32


class Stream:
    """A sequence of records: extents of blocks that are read one after another."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents = [(block, a, b) for block, a, b in extents if a < b]
        self._starts = [0, *accumulate(end - start for _, start, end in self.extents)]

    def __len__(self) -> int:
        return self._starts[-1]

    def extents_between(self, start: int, stop: int) -> Iterator[Extent]:
        """Yields the extents that hold the stream's records ``start`` to ``stop``."""
        number = bisect.bisect_right(self._starts, start) - 1
        while start < min(stop, len(self)):
            block, first, end = self.extents[number]
            first += start - self._starts[number]
            yield block, first, min(end, first + stop - start)
            number += 1
            start = self._starts[number]


def stream_count(block_bytes: int) -> int:
    """Returns how many streams fit in memory with such blocks: a power of two."""
    fitting = min(
        max(_OPEN_BLOCKS_BYTES // max(block_bytes, 1), _MIN_STREAMS), _MAX_STREAMS
    )
    return 1 << (fitting.bit_length() - 1)


def interleave(lengths: Sequence[int]) -> Iterator[int]:
    """Yields the stream to take each record from: the first with the most left."""
    for level in range(max(lengths, default=0), 0, -1):
        yield from [number for number, left in enumerate(lengths) if left >= level]


def stream_offsets(lengths: Sequence[int], records: int) -> list[int]:
    """Returns how far each stream has come after ``records`` of ``interleave``.

    Interleaving shortens the longest streams first. So this bisects for the length,
    ``level``, that they have been cut down to, and takes the ``extra`` records from the
    first streams of that length.
    """

    def above(level: int) -> int:
        return sum(length - level for length in lengths if length > level)

    levels = range(max(lengths, default=0) + 1)
    level = bisect.bisect_left(levels, True, key=lambda level: above(level) <= records)
    extra = records - above(level)
    found = []
    for length in lengths:
        one_more = extra > 0 and length >= level
        extra -= one_more
        found.append(max(length - level, 0) + one_more)
    return found


def reader_ranges(
    lengths: Sequence[int], before: int, reader: int, readers: int, unit: int = 1
) -> list[range]:
    """Returns the range of each stream that reader number ``reader`` gets.

    The ranges are contiguous. Their total size is what the reader would get if records
    were dealt round-robin to ``readers``, ``unit`` at a time, with ``before`` records
    dealt earlier.
    """

    def boundary(count: int) -> list[int]:
        def records_of_first_readers(records: int) -> int:
            rounds, rest = divmod(records, readers * unit)
            return rounds * count * unit + min(rest, count * unit)

        return stream_offsets(
            lengths,
            records_of_first_readers(before + sum(lengths))
            - records_of_first_readers(before),
        )

    return list(map(range, boundary(reader), boundary(reader + 1)))


def rank_streams(
    line: Stream, count: int, epoch: int, rank: int, world: int
) -> list[Stream]:
    """Cuts an epoch's line into ``count`` streams, and returns one rank's parts.

    The ranks' shares differ by one record at most. The ranks that get the extra record
    rotate with the epoch.
    """
    total = len(line)
    bits = count.bit_length() - 1
    # In bit-reversed order, neighbouring streams come from distant parts of the line.
    places = [int(f"{number:0{bits}b}"[::-1], 2) for number in range(count)]
    parts = [range(total * k // count, total * (k + 1) // count) for k in places]
    rank_ranges = reader_ranges(
        [len(part) for part in parts], epoch * total, rank, world
    )
    return [
        Stream(line.extents_between(part.start + span.start, part.start + span.stop))
        for part, span in zip(parts, rank_ranges, strict=True)
        if span
    ]
