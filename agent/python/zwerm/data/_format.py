"""The index and the blocks. Every marker, length and zero of padding is checked."""

import bisect
import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from zwerm.errors import BadDataset

_INDEX = "meta.bin"
_MAX_INDEX = 64 << 20
_MAX_BLOCKS = 1 << 32
_MAX_BLOCK_SIZE = 1 << 30
_MARKER = 0x1F
HEADER = struct.Struct("<BI")
"""A record's marker and length."""
# This much of the first file tells one shuffle of a dataset from another.
_HEAD = 4096


class Entry(NamedTuple):
    file_name: str
    block_begin: int
    block_end: int
    nbytes: int
    nlines: int
    mask: bool
    block_size: int


def _entry(line: str, begin: int) -> Entry:
    fields = json.loads(line)
    for key, kind in Entry.__annotations__.items():
        if not isinstance(fields, dict) or type(fields.get(key)) is not kind:
            raise ValueError(f"its {key} is missing, or no {kind.__name__}")
    entry = Entry(*(fields[key] for key in Entry._fields))
    name = PurePosixPath(entry.file_name)
    if name.is_absolute() or ".." in name.parts or str(name) in (".", _INDEX):
        raise ValueError(f"{entry.file_name!r} names no data file in its folder")
    if entry.block_begin != begin:
        raise ValueError(f"its first block is {entry.block_begin}, not {begin}")
    if not begin <= entry.block_end <= _MAX_BLOCKS:
        raise ValueError(f"its block_end is not from {begin} to {_MAX_BLOCKS}")
    if not HEADER.size < entry.block_size <= _MAX_BLOCK_SIZE:
        raise ValueError(f"its block_size is not from 6 to {_MAX_BLOCK_SIZE}")
    return entry


def _entries(folder: Path) -> list[Entry]:
    path = folder / _INDEX
    if not path.is_file():
        raise BadDataset(f"{folder} is no dataset: there is no {path}")
    if path.stat().st_size > _MAX_INDEX:
        raise BadDataset(f"{path} is over 64 MiB")
    data = path.read_bytes()
    if data.startswith(b"\x80"):
        raise BadDataset(f"{folder} has the legacy layout (v0), which is not read")
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    entries: dict[str, Entry] = {}
    end = 0
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                entry = _entry(line, end)
                if entries.setdefault(entry.file_name, entry) is not entry:
                    raise ValueError(f"it lists {entry.file_name!r} again")
            except (ValueError, RecursionError) as error:
                raise BadDataset(f"{path}, line {number}: {error}") from None
            end = entry.block_end
    if not entries:
        raise BadDataset(f"{path} lists no file")
    return list(entries.values())


class Files:
    """A dataset as it was when this was made. It keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, _entries(folder)
        self.unmasked = [entry for entry in self.entries if not entry.mask]
        self._ends = [entry.block_end for entry in self.entries]
        self._inodes = {entry: self._check(entry).st_ino for entry in self.unmasked}
        self._counted: set[Entry] = set()
        self._head = b""
        if (first := folder / self.entries[0].file_name).is_file():
            with open(first, "rb") as file:
                self._head = file.read(_HEAD)

    def checksum(self, count: int) -> int:
        """Of the first ``count`` files, so that a state outlasts an append."""
        lines = (
            f"{e.file_name} {e.block_end} {e.nbytes} {e.nlines}\n"
            for e in self.entries[:count]
        )
        return zlib.crc32(self._head + "".join(lines).encode())

    def blocks(self, rank: int, world_size: int) -> Iterator[int]:
        for entry in self.unmasked:
            first = entry.block_begin + (rank - entry.block_begin) % world_size
            yield from range(first, entry.block_end, world_size)

    def is_read(self, block: int) -> bool:
        return 0 <= block < self._ends[-1] and not self._entry_of(block).mask

    def place(self, block: int, offset: int) -> str:
        entry = self._entry_of(block)
        offset += (block - entry.block_begin) * entry.block_size
        return f"{self.folder / entry.file_name}, offset {offset}"

    def read(self, block: int) -> tuple[bytes, list[tuple[int, int]]]:
        """The block, and where each of its payloads starts and ends."""
        entry, (data, spans) = self._entry_of(block), self._read(block)
        # A writer may leave a block empty, and so may a crash. The totals tell which.
        if not spans and entry not in self._counted:
            blocks = range(entry.block_begin, entry.block_end)
            if (found := sum(len(self._read(n)[1]) for n in blocks)) != entry.nlines:
                raise BadDataset(
                    f"{self.place(block, 0)} is damaged: the block is empty, and the "
                    f"file has {found} of its {entry.nlines} records"
                )
            self._counted.add(entry)
        return data, spans

    def _read(self, block: int) -> tuple[bytes, list[tuple[int, int]]]:
        entry = self._entry_of(block)
        self._check(entry)
        with open(self.folder / entry.file_name, "rb") as file:
            if os.fstat(file.fileno()).st_ino != self._inodes[entry]:
                raise BadDataset(f"{file.name} was replaced after it was opened")
            file.seek((block - entry.block_begin) * entry.block_size)
            data = file.read(entry.block_size)
        spans, at, last = [], 0, len(data) - 1
        while at + HEADER.size <= last and data[at] == _MARKER:
            start = at + HEADER.size
            end = start + HEADER.unpack_from(data, at)[1]
            if end > last:
                break
            spans.append((start, end))
            at = end
        if len(data) < entry.block_size or np.frombuffer(data, np.uint8)[at:].any():
            cause = "neither a whole record nor the block's padding starts there"
            raise BadDataset(f"{self.place(block, at)} is damaged: {cause}")
        return data, spans

    def _entry_of(self, block: int) -> Entry:
        return self.entries[bisect.bisect_right(self._ends, block)]

    def _check(self, entry: Entry) -> os.stat_result:
        path = self.folder / entry.file_name
        if not path.is_file():
            hint = "put it back, or drop it with `zwerm data compact`"
            raise BadDataset(f"{path} is listed, and missing", hint)
        about = path.stat()
        needed = (entry.block_end - entry.block_begin) * entry.block_size
        if about.st_size != needed:
            how = "truncated" if about.st_size < needed else "damaged"
            raise BadDataset(
                f"{path} is {how} at offset {min(about.st_size, needed)}: "
                f"its blocks take {needed} bytes"
            )
        return about
