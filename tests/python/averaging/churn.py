"""Runs many rounds with members that come and go, and looks for leaks in the agents."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import zwerm
from averaging.steps import outcomes, start
from harness import LIMIT, memory, until

STEADY = range(3)
"""These agents are measured. The fourth is killed now and then."""

IDLE_LANES = 6
"""An agent may or may not have a lane each way with a peer, at any one moment."""

DOOMED = """
    averager = zwerm.Averager([np.ones(100_000, np.float32)], RUN, codec="int8")
    averager.step(wait=False, require_trigger=True)
    print(flush=True)
    sys.stdin.read()
"""


@dataclass(frozen=True)
class Resources:
    """The most of each resource that any steady agent holds."""

    memory: int
    descriptors: int
    shared: int


def holds_closed_sockets(pid):
    """An agent keeps a lane of an attempt that it never joined for some seconds."""
    tables = [Path(f"/proc/{pid}/net/{kind}").read_text() for kind in ("tcp", "unix")]
    listed = set(" ".join(tables).split())
    links = (os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
    sockets = (link.split("socket:[")[1][:-1] for link in links if "socket:[" in link)
    return not listed.issuperset(sockets)


def resources(cluster):
    until(
        lambda: not any(holds_closed_sockets(cluster.pid(node)) for node in STEADY),
        "the agents to let go of closed sockets",
    )

    def of(node):
        folder = Path(f"/proc/{cluster.pid(node)}")
        lines = (folder / "maps").read_text().splitlines()
        ranges = (line.split()[0].split("-") for line in lines if "memfd:" in line)
        return (
            memory(cluster.pid(node), "RssAnon"),
            len(os.listdir(folder / "fd")),
            sum(int(end, 16) - int(begin, 16) for begin, end in ranges),
        )

    return Resources(*map(max, zip(*map(of, STEADY), strict=True)))


def run(cluster, warm_up, rounds):
    """Returns the agents' resources after the warm-up, and after ``rounds`` more."""
    rng = random.Random(0)
    arrays = [np.zeros(100_000, np.float32) for _ in range(4)]

    def attach(node):
        agent = cluster.socket(node)
        return zwerm.Averager([arrays[node]], cluster.run, codec="int8", agent=agent)

    averagers, found = [attach(node) for node in range(4)], []
    for turn in range(1, warm_up + rounds + 1):
        victim, script = rng.randrange(4), None
        if turn % 5 == 1:
            averagers[victim].close()
            averagers[victim] = attach(victim)
        if turn % 100 == 22:
            script = cluster.script(victim, DOOMED)
            script.stdout.readline()
        for node, array in enumerate(arrays):
            array[:] = node + turn
        controls = start(averagers, timeout=LIMIT)
        if script:
            script.kill()
        if turn % 50 == 13:
            controls[victim].cancel()
        if turn % 250 == 37:
            cluster.kill(3)
            controls[3] = None
            averagers[3].close()
        results = outcomes(control for control in controls if control)
        done = [
            (r, a) for r, a in zip(results, arrays, strict=False) if hasattr(r, "id")
        ]
        assert len(done) >= 3, results
        for result, array in done:
            mean = turn + np.mean([int(name[1]) for name in result.members])
            assert abs(array - mean).max() < 1e-3 * turn
        if not controls[3]:
            cluster.revive()
            averagers[3] = attach(3)
        if turn in (warm_up, warm_up + rounds):
            until(lambda: len(cluster.members()) == 4)
            found.append(resources(cluster))
        cluster.leave()
    for averager in averagers:
        averager.close()
    return found
