"""Shuffle and convert, beside shuf, cp and a Python loop. Every output is synced."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from harness import program
from teams import GB, MIB, Target

TURNS, TENFOLD_TURNS = 5, 3
COPY_TEN_TIMES = """
set -e
mkdir "$2"
for copy in $(seq 10); do cp --reflink=never "$1" "$2/$copy"; done
sync "$2"/*
"""
LOOP = """
import json, pickle, sys
with open(sys.argv[1], "rb") as lines, open(sys.argv[2], "wb") as out:
    for line in lines:
        out.write(pickle.dumps(json.loads(line)))
"""
# A child inherits its parent's peak memory, so a small process starts each command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, 1024 * used.ru_maxrss)
"""


@dataclass
class Cost:
    seconds: float
    cpu: float
    memory: float


def generate(path: Path) -> None:
    """Pieces of Python's manual, as lines of 200 B to 4 KB."""
    prose, rng, size = "\n".join(topics.values()), random.Random(0), 0
    with path.open("wb") as file:
        while size < GB:
            start = rng.randrange(len(prose) - 4000)
            text = prose[start : start + rng.randint(150, 3900)]
            record = {"id": size, "source": "manual", "text": text}
            line = json.dumps(record, ensure_ascii=False).encode() + b"\n"
            size += file.write(line) if 200 <= len(line) <= 4096 else 0


def measure(command: list[str | Path], out: Path) -> Cost:
    shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    os.sync()
    began = time.perf_counter()
    used = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *command, out])
    subprocess.run(["sync", out], check=True)
    return Cost(time.perf_counter() - began, *map(float, used.split()))


def race(
    commands: dict[str, list[str | Path]], out: Path, turns: int
) -> dict[str, Cost]:
    runs = [
        {name: measure(words, out) for name, words in commands.items()}
        for _ in range(turns)
    ]
    found = {}
    for name in commands:
        own = [run[name] for run in runs]
        seconds, cpu = (
            statistics.median(getattr(c, part) for c in own)
            for part in ("seconds", "cpu")
        )
        found[name] = cost = Cost(seconds, cpu, max(c.memory for c in own))
        memory = cost.memory / MIB
        print(f"{name:24}{seconds:7.2f} s {cpu:7.2f} s of CPU {memory:7.0f} MiB")
    return found


def records(folder: Path) -> int:
    verified = subprocess.check_output([program(), "--json", "data", "verify", folder])
    return json.loads(verified)["records"]


def run(folder: Path) -> list[Target]:
    lines, blocks, out = folder / "in.jsonl", folder / "blocks", folder / "out"
    shuffle, convert = ([program(), "data", verb] for verb in ("shuffle", "convert"))
    generate(lines)
    measure([*convert, lines], blocks)
    commands = {
        "cp": ["cp", "--reflink=never", lines],
        "shuf": ["shuf", lines, "-o"],
        "shuffle, lines": [*shuffle, lines],
        "shuffle, blocks": [*shuffle, blocks],
        "Python": [sys.executable, "-c", LOOP, lines],
        "convert, in order": [*convert, "--no-shuffle", lines],
        "convert, shuffled": [*convert, lines],
    }
    cost = race(commands, out, TURNS)
    with lines.open("rb") as file:
        count = sum(1 for _ in file)
    assert records(out) == count
    tenfold = {
        "cp, ten times": ["sh", "-c", COPY_TEN_TIMES, "sh", lines],
        "ten times": [*shuffle, *[blocks] * 10],
    }
    cost |= race(tenfold, out, TENFOLD_TURNS)
    assert records(out) == 10 * count

    def ratio(a: str, b: str, sign: str, target: float) -> Target:
        return f"{a} / {b}", cost[a].seconds / cost[b].seconds, sign, target

    ours, one, ten = (
        ("shuffle, lines", "shuffle, blocks"),
        cost["shuffle, blocks"],
        cost["ten times"],
    )
    growth = ten.seconds / one.seconds
    growth_of_cp = cost["cp, ten times"].seconds / cost["cp"].seconds
    return [
        *(ratio("shuf", name, ">=", 1.5) for name in ours),
        *(ratio(name, "cp", "<=", 2) for name in ours),
        ("shuffle: MiB", max(cost[name].memory for name in ours) / MIB, "<=", 256),
        ratio("Python", "convert, in order", ">=", 5),
        ("ten times the size: memory", ten.memory / one.memory, "<=", 1.1),
        ("ten times the size: our growth / cp's", growth / growth_of_cp, "<=", 1.2),
    ]
