"""Runs ``zwerm data``, and reads and writes datasets independently of it."""

import hashlib
import json
import pickle
import random
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from harness import LIMIT, ROOT, program

CASES = ROOT / "tests/cases/cpm"


def launch(*arguments, enter=(), **options):
    command = [*enter, program(), "data", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, **pipes | options)


def output(*arguments, status=0, given=None, **options):
    process = launch(*arguments, **options)
    printed, said = process.communicate(given, timeout=LIMIT)
    assert process.returncode == status, said
    return printed


def data(*arguments, **options):
    """Runs ``zwerm data``, and returns its JSON output."""
    return json.loads(output("--json", *arguments, **options))


def refusal(*arguments, status=1, **options):
    return data(*arguments, status=status, **options)["error"]["message"]


def complaint(*arguments, status=1, **options):
    """The error's message and its hint."""
    error = data(*arguments, status=status, **options)["error"]
    return f"{error['message']}; {error.get('hint')}"


def converted(folder, *arguments, **options):
    """The records that ``convert`` makes of those sources, in order, and its report."""
    words = ["convert", *arguments, folder / "out", "--no-shuffle", "--replace"]
    report = data(*words, **options)
    return [pickle.loads(payload) for payload in payloads(folder / "out")], report


def peak(*arguments):
    """Returns a command's peak memory in bytes.

    A small process starts the command, since a child inherits its parent's peak.
    """
    source = (
        "import resource as r, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", source, program(), "data"]
    printed = subprocess.check_output([*command, *map(str, arguments)])
    return 1024 * int(printed.split()[-1])


def case(name, folder):
    """A copy of a reference dataset, which may be changed."""
    return Path(shutil.copytree(CASES / name, folder / name))


def expected(name):
    return json.loads((CASES / name / "expected.json").read_text())


def figures(found):
    digests = sorted(hashlib.sha256(payload).hexdigest() for payload in found)
    digest = hashlib.sha256("\n".join(digests).encode()).hexdigest()
    return {"records": len(digests), "sha256": digest}


def index(folder):
    return [
        json.loads(line) for line in (folder / "meta.bin").read_bytes().splitlines()
    ]


def checksums(folder):
    """Returns each file's checksums: a count, a length and a CRC-32 for each block."""
    path = folder / "meta.crc"
    lines = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    return {line["file_name"]: line["blocks"] for line in lines}


def payloads(folder):
    """Returns the unmasked records in order, checking the index and the checksums."""
    found, block, stored = [], 0, checksums(folder)
    for entry in index(folder):
        assert entry["block_begin"] == block
        block, size, own = entry["block_end"], entry["block_size"], []
        content = (folder / entry["file_name"]).read_bytes()
        assert len(content) == size * (block - entry["block_begin"])
        sums = []
        for start in range(0, len(content), size):
            at, before = start, len(own)
            while content[at] == 0x1F:
                end = at + 5 + int.from_bytes(content[at + 1 : at + 5], "little")
                own.append(content[at + 5 : end])
                at = end
            assert content.count(0, at, start + size) == start + size - at > 0
            sums.append([len(own) - before, at - start, zlib.crc32(content[start:at])])
        assert stored.get(entry["file_name"], sums) == sums
        assert entry["nlines"] == len(own)
        assert entry["nbytes"] == sum(len(payload) + 4 for payload in own)
        found += [] if entry["mask"] else own
    return found


def write(folder, records, block_size=4096, name="data"):
    """Adds a file to a dataset. Values that are not bytes are written as JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    own = [r if isinstance(r, bytes) else json.dumps(r).encode() for r in records]
    blocks = [bytearray()]
    for payload in own:
        if len(blocks[-1]) + len(payload) + 6 > block_size:
            blocks.append(bytearray())
        blocks[-1] += b"\x1f" + len(payload).to_bytes(4, "little") + payload
    (folder / name).write_bytes(b"".join(b.ljust(block_size, b"\0") for b in blocks))
    first = index(folder)[-1]["block_end"] if (folder / "meta.bin").exists() else 0
    entry = {
        "file_name": name,
        "block_begin": first,
        "block_end": first + len(blocks),
        "nbytes": sum(len(payload) + 4 for payload in own),
        "nlines": len(own),
        "mask": False,
        "block_size": block_size,
    }
    with (folder / "meta.bin").open("a") as file:
        print(json.dumps(entry), file=file)
    return folder


def texts(count, size=100):
    """Lines of JSON of about that size, each different."""
    rng = random.Random(count)
    noise = (rng.randbytes(rng.randrange(size)).hex().encode() for _ in range(count))
    return [b'{"id": %d, "text": "%s"}' % pair for pair in enumerate(noise)]


def save(path, lines):
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    return path


def contents(path):
    """A checksum of each file at or under the path, hidden ones too."""
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    return {
        str(file.relative_to(path)): file.is_file()
        and hashlib.sha1(file.read_bytes()).digest()
        for file in files
    }
