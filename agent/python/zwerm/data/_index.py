"""Parses a dataset's index (``meta.bin``) and its checksums (``meta.crc``).

Start at ``read_entries`` and ``read_checksums``. Each file has a line of JSON for each
data file. A data file consists of fixed-size blocks, and a block holds whole records
followed by zero padding.
"""

import json
import struct
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from zwerm.errors import BadDataset

_INDEX = "meta.bin"
CHECKSUMS = "meta.crc"
_CHECKSUMS_VERSION = 1
_MAX_INDEX_BYTES = 64 << 20
_MAX_CHECKSUMS_BYTES = 256 << 20
_MAX_BLOCKS = 1 << 32
_MAX_BLOCK_SIZE = 1 << 30
HEADER = struct.Struct("<BI")
"""A record's marker and length."""


class BlockChecksum(NamedTuple):
    """A block's record count, size and CRC, with headers and without padding."""

    records: int
    size: int
    crc: int


class Entry(NamedTuple):
    """One data file's line of the index. The field names are the format's."""

    file_name: str
    block_begin: int
    block_end: int
    """One past the file's last block. Blocks are numbered across all files."""
    nbytes: int
    nlines: int
    """The number of records."""
    mask: bool
    """If true, the file is not read."""
    block_size: int


def _parse_entry(line: str, begin: int) -> Entry:
    """Parses and validates an index line, whose blocks must start at ``begin``."""
    fields = json.loads(line)
    for key, kind in Entry.__annotations__.items():
        if not isinstance(fields, dict) or type(fields.get(key)) is not kind:
            raise ValueError(f"its {key} is missing, or no {kind.__name__}")
    entry = Entry(*(fields[key] for key in Entry._fields))
    name = PurePosixPath(entry.file_name)
    if (
        name.is_absolute()
        or ".." in name.parts
        or str(name) in (".", _INDEX, CHECKSUMS)
    ):
        raise ValueError(f"{entry.file_name!r} names no data file in its folder")
    if entry.block_begin != begin:
        raise ValueError(f"its first block is {entry.block_begin}, not {begin}")
    if not begin <= entry.block_end <= _MAX_BLOCKS:
        raise ValueError(f"its block_end is not from {begin} to {_MAX_BLOCKS}")
    if not HEADER.size < entry.block_size <= _MAX_BLOCK_SIZE:
        raise ValueError(f"its block_size is not from 6 to {_MAX_BLOCK_SIZE}")
    return entry


def read_entries(folder: Path) -> list[Entry]:
    """Returns the entries of the folder's index, or raises ``BadDataset``."""
    path = folder / _INDEX
    if not path.is_file():
        raise BadDataset(f"{folder} is no dataset: there is no {path}")
    if path.stat().st_size > _MAX_INDEX_BYTES:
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
                entry = _parse_entry(line, end)
                if entries.setdefault(entry.file_name, entry) is not entry:
                    raise ValueError(f"it lists {entry.file_name!r} again")
            except (ValueError, RecursionError) as error:
                raise BadDataset(f"{path}, line {number}: {error}") from None
            end = entry.block_end
    if not entries:
        raise BadDataset(f"{path} lists no file")
    return list(entries.values())


def _parse_checksum_line(
    text: bytes,
) -> tuple[tuple[str, int, int, int], list[BlockChecksum]]:
    """Returns the figures that identify a line's entry, and its blocks' checksums."""
    line = json.loads(text)
    if line["version"] != _CHECKSUMS_VERSION:
        raise ValueError(f"it has version {line['version']!r}, which is unknown")
    sums = [BlockChecksum(*block) for block in line["blocks"]]
    nbytes = line["nbytes"]
    nlines = line["nlines"]
    block_size = line["block_size"]
    if (
        any(type(number) is not int or number < 0 for each in sums for number in each)
        or any(each.size >= block_size for each in sums)
        or sum(each.records for each in sums) != nlines
        or sum(each.size for each in sums) != nbytes + nlines
    ):
        raise ValueError("its figures do not add up")
    return (line["file_name"], nbytes, nlines, block_size), sums


def read_checksums(
    folder: Path, entries: list[Entry]
) -> dict[Entry, list[BlockChecksum]]:
    """Returns the stored checksums of each entry that has valid ones.

    CPM's tools may change the index alone, so a line of checksums is used only while
    its figures match its entry's.
    """
    path = folder / CHECKSUMS
    if not path.exists() and not path.is_symlink():
        return {}
    if not path.is_file() or path.stat().st_size > _MAX_CHECKSUMS_BYTES:
        raise BadDataset(f"{path} is no file of at most 256 MiB")
    lines: dict[tuple[str, int, int, int], list[BlockChecksum]] = {}
    for number, text in enumerate(path.read_bytes().split(b"\n"), 1):
        try:
            if text.strip():
                figures, block_sums = _parse_checksum_line(text)
                lines[figures] = block_sums
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise BadDataset(
                f"{path}, line {number}: it is damaged ({error})",
                "restore it, or delete it and run `zwerm data checksum`",
            ) from None
    found = {}
    for entry in entries:
        sums = lines.get(
            (entry.file_name, entry.nbytes, entry.nlines, entry.block_size)
        )
        if sums is not None and len(sums) == entry.block_end - entry.block_begin:
            found[entry] = sums
    return found
