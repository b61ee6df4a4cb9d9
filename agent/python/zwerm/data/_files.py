"""Reads a dataset's blocks, and verifies every marker, length and checksum.

Start at ``Files.read``.
"""

import bisect
import os
import warnings
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zwerm.data._index import (
    CHECKSUMS,
    HEADER,
    BlockChecksum,
    Entry,
    read_checksums,
    read_entries,
)
from zwerm.errors import BadDataset

_MARKER = 0x1F
# The fingerprint covers this much of the first file, so that two shuffles of the same
# records differ.
_FINGERPRINT_BYTES = 4096
# Counting the records of more bytes than this is slow enough for a warning.
_SLOW_COUNT_BYTES = 1 << 30


def _record_bounds(data: bytes) -> "array[int]":
    """Returns where each complete record starts, and where the last one ends."""
    bounds = array("q", [0])
    at = 0
    last = len(data) - 1
    unpack = HEADER.unpack_from
    size = HEADER.size
    while at + size <= last:
        marker, length = unpack(data, at)
        at += size + length
        if marker != _MARKER or at > last:
            break
        bounds.append(at)
    return bounds


class Files:
    """A dataset's files, as they were at construction. None of them is kept open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries = read_entries(folder)
        self.unmasked = [entry for entry in self.entries if not entry.mask]
        self._ends = [entry.block_end for entry in self.entries]
        self._inodes = {
            entry: self._stat_checked(entry).st_ino for entry in self.unmasked
        }
        self._checksums = read_checksums(folder, self.unmasked)
        uncounted = [entry for entry in self.unmasked if entry not in self._checksums]
        if sum(entry.nbytes for entry in uncounted) > _SLOW_COUNT_BYTES:
            warnings.warn(
                f"{folder} lacks checksums, so it is read once to count its records; "
                "`zwerm data checksum` stores them, and saves that time",
                stacklevel=3,
            )
        self._checksums.update(
            (entry, self._compute_checksums(entry)) for entry in uncounted
        )
        self._head = b""
        if (first := folder / self.entries[0].file_name).is_file():
            with open(first, "rb") as file:
                self._head = file.read(_FINGERPRINT_BYTES)

    def fingerprint(self, count: int) -> int:
        """Hashes the first ``count`` files' index entries, to identify the dataset.

        A saved state keeps its ``count``, so it stays valid after files are appended.
        """
        lines = (
            f"{e.file_name} {e.block_end} {e.nbytes} {e.nlines}\n"
            for e in self.entries[:count]
        )
        return zlib.crc32(self._head + "".join(lines).encode())

    def blocks(self, count: int | None = None) -> Iterator[tuple[int, BlockChecksum]]:
        """Yields each unmasked block of the first ``count`` files, with its sums."""
        for entry in self.entries[:count]:
            yield from enumerate(self._checksums.get(entry, ()), entry.block_begin)

    def records_in(self, block: int) -> int:
        """Returns a block's number of records: 0 if it is masked or does not exist."""
        if not 0 <= block < self._ends[-1] or (entry := self._entry_of(block)).mask:
            return 0
        return self._checksums[entry][block - entry.block_begin].records

    def place(self, block: int, offset: int) -> str:
        """Returns the file and offset of a place in a block, for error messages."""
        entry = self._entry_of(block)
        offset += (block - entry.block_begin) * entry.block_size
        return f"{self.folder / entry.file_name}, offset {offset}"

    def read(self, block: int) -> tuple[bytes, "array[int]"]:
        """Returns a block's bytes, each record's start, and the last record's end."""
        entry = self._entry_of(block)
        expected = self._checksums[entry][block - entry.block_begin]
        data, bounds, found = self._read(block, expected.size + 1)
        if found == expected:
            return data, bounds
        cause = f"the block does not match its checksum in {CHECKSUMS}"
        if found.records != expected.records:
            cause = f"the block has {found.records} of its {expected.records} records"
        raise BadDataset(f"{self.place(block, 0)} is damaged: {cause}")

    def _compute_checksums(self, entry: Entry) -> list[BlockChecksum]:
        """Reads a file without stored checksums, and checks it against the index."""
        blocks = range(entry.block_begin, entry.block_end)
        sums = []
        for block in blocks:
            _, _, block_sum = self._read(block, entry.block_size)
            sums.append(block_sum)
        records = sum(each.records for each in sums)
        nbytes = sum(each.size for each in sums) - records
        if (records, nbytes) != (entry.nlines, entry.nbytes):
            raise BadDataset(
                f"{self.folder / entry.file_name} is damaged: it has {records} records "
                f"of {nbytes} bytes, and the index lists {entry.nlines} of "
                f"{entry.nbytes}"
            )
        return sums

    def _read(self, block: int, size: int) -> tuple[bytes, "array[int]", BlockChecksum]:
        """Reads a block's first ``size`` bytes, which must end in padding."""
        entry = self._entry_of(block)
        self._stat_checked(entry)
        with open(self.folder / entry.file_name, "rb") as file:
            if os.fstat(file.fileno()).st_ino != self._inodes[entry]:
                raise BadDataset(f"{file.name} was replaced after it was opened")
            file.seek((block - entry.block_begin) * entry.block_size)
            data = file.read(size)
        bounds = _record_bounds(data)
        end = bounds[-1]
        if len(data) < size or np.frombuffer(data, np.uint8)[end:].any():
            cause = "neither a whole record nor the block's padding starts there"
            raise BadDataset(f"{self.place(block, end)} is damaged: {cause}")
        crc = zlib.crc32(memoryview(data)[:end])
        return data, bounds, BlockChecksum(len(bounds) - 1, end, crc)

    def _entry_of(self, block: int) -> Entry:
        return self.entries[bisect.bisect_right(self._ends, block)]

    def _stat_checked(self, entry: Entry) -> os.stat_result:
        """Returns the file's ``stat``. Raises if it is missing or of the wrong size."""
        path = self.folder / entry.file_name
        if not path.is_file():
            hint = "put it back, or drop it with `zwerm data compact`"
            raise BadDataset(f"{path} is listed, and missing", hint)
        stat = path.stat()
        needed = (entry.block_end - entry.block_begin) * entry.block_size
        if stat.st_size != needed:
            how = "truncated" if stat.st_size < needed else "damaged"
            raise BadDataset(
                f"{path} is {how} at offset {min(stat.st_size, needed)}: "
                f"its blocks take {needed} bytes"
            )
        return stat
