"""How an epoch's records are divided among ranks, and a rank's among its workers.

The epoch's blocks are lined up in a seeded order, and the line is cut into equal
*streams*. A reader takes one record from each stream in turn, so a batch mixes blocks
from all over the dataset. Each rank has one contiguous part of every stream, so it
reads few blocks but its own. The Rust crate computes the same.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

Slice = tuple[int, int, int]
"""A block's number, and a range of positions in that block's order for the epoch."""

# A reader keeps one block of each stream in memory. Together they take about this much.
_MEMORY = 128 << 20
_MIN_STREAMS = 2
_MAX_STREAMS = 32


class Stream:
    """Slices that are read one after another."""

    def __init__(self, slices: Iterable[Slice]) -> None:
        self.slices = [(block, a, b) for block, a, b in slices if a < b]
        self._starts = [0, *accumulate(end - start for _, start, end in self.slices)]

    def __len__(self) -> int:
        return self._starts[-1]

    def cut(self, start: int, stop: int) -> Iterator[Slice]:
        """The records at those positions."""
        number = bisect.bisect_right(self._starts, start) - 1
        while start < min(stop, len(self)):
            block, first, end = self.slices[number]
            first += start - self._starts[number]
            yield block, first, min(end, first + stop - start)
            number += 1
            start = self._starts[number]


def stream_count(block_bytes: int) -> int:
    """A power of two, for blocks that hold up to that many bytes."""
    fitting = min(max(_MEMORY // max(block_bytes, 1), _MIN_STREAMS), _MAX_STREAMS)
    return 1 << fitting.bit_length() - 1


def turns(lengths: Sequence[int]) -> Iterator[int]:
    """The stream of each record: the one with the most left, of several the first."""
    for level in range(max(lengths, default=0), 0, -1):
        yield from [number for number, left in enumerate(lengths) if left >= level]


def positions(lengths: Sequence[int], records: int) -> list[int]:
    """How far each stream has come after that many of ``turns``."""

    def above(level: int) -> int:
        return sum(length - level for length in lengths if length > level)

    levels = range(max(lengths, default=0) + 1)
    level = bisect.bisect_left(levels, True, key=lambda level: above(level) <= records)
    extra, found = records - above(level), []
    for length in lengths:
        one_more = extra > 0 and length >= level
        extra -= one_more
        found.append(max(length - level, 0) + one_more)
    return found


def share(
    lengths: Sequence[int], before: int, reader: int, readers: int, unit: int = 1
) -> list[range]:
    """One reader's part of each stream.

    It has as many records as if ``before`` earlier ones and then these were handed to
    the readers in turn, ``unit`` at a time.
    """

    def edge(count: int) -> list[int]:
        def handed(records: int) -> int:
            rounds, rest = divmod(records, readers * unit)
            return rounds * count * unit + min(rest, count * unit)

        return positions(lengths, handed(before + sum(lengths)) - handed(before))

    return list(map(range, edge(reader), edge(reader + 1)))


def deal(line: Stream, count: int, epoch: int, rank: int, world: int) -> list[Stream]:
    """One rank's streams. Ranks differ by one record at most, and take turns from epoch
    to epoch at having one more."""
    total, bits = len(line), count.bit_length() - 1
    # In bit-reversed order, neighbouring streams come from distant parts of the line.
    places = [int(f"{number:0{bits}b}"[::-1], 2) for number in range(count)]
    parts = [range(total * k // count, total * (k + 1) // count) for k in places]
    own = share([len(part) for part in parts], epoch * total, rank, world)
    return [
        Stream(line.cut(part.start + span.start, part.start + span.stop))
        for part, span in zip(parts, own, strict=True)
        if span
    ]
