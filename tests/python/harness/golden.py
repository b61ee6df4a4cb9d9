"""Compares the programs' output with the golden copies in ``tests/golden``."""

import json

from harness import ROOT

FOLDER = ROOT / "tests/golden"


def lines(name):
    return [json.loads(line) for line in (FOLDER / name).read_text().splitlines()]


def covers(now, golden):
    """Whether ``now`` has every field of ``golden``, and of the same type."""
    if isinstance(golden, dict) and isinstance(now, dict):
        return all(key in now and covers(now[key], golden[key]) for key in golden)
    if isinstance(golden, list) and isinstance(now, list):
        return len(now) >= len(golden) and all(map(covers, now, golden))
    return golden is None or type(now) is type(golden)


def check_documents(name, run):
    """Runs each command in a golden file, and checks that its fields are all there."""
    for sample in lines(name):
        now = run(*sample["command"].split())
        assert covers(now, sample["prints"]), (now, sample)
