"""Measures the cost of scale: many requests, many members of a run, and many runs."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import zwerm
from cluster import crowds
from harness import Cluster, peak_memory
from teams import MB, Target

REQUESTS = 20_000
CLIENTS = 16
ROUNDS = 9


def requests() -> list[Target]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), 2) as cluster:
        _, url = crowds.chain_of_two(cluster)
        answers = crowds.complete(url, CLIENTS, REQUESTS)
    times = [seconds for *_, seconds in answers]
    print(f"{len(times)} requests: median {1e3 * statistics.median(times):.0f} ms")
    failed = sum(status != 200 for status, *_ in answers)
    return [
        (f"{REQUESTS} requests: failed", failed, "<=", 0),
        (f"{REQUESTS} requests: seconds of the slowest", max(times), "<=", 2),
    ]


def cost(
    what: str, attach: Callable[[Cluster], list[zwerm.Averager]]
) -> tuple[float, int, int]:
    """Both agents' CPU seconds a round, the larger's memory, and deaths declared."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), 2) as cluster:
        averagers = attach(cluster)
        for _ in range(2):
            crowds.one_round(averagers)
        before = crowds.cpu_seconds(cluster)
        for _ in range(ROUNDS):
            crowds.one_round(averagers)
        seconds = (crowds.cpu_seconds(cluster) - before) / ROUNDS
        memory = max(peak_memory(cluster.pid(node)) for node in (0, 1))
        print(f"{what:12} {1e3 * seconds:7.1f} ms of CPU a round, {memory / MB:.0f} MB")
        return seconds, memory, len(cluster.events("node_down"))


def members(count: int) -> tuple[float, int, int]:
    return cost(f"{count} members", lambda cluster: crowds.crowd(cluster, count)[1])


def runs(count: int) -> float:
    def attach(cluster: Cluster) -> list[zwerm.Averager]:
        averagers = []
        for run in range(count):
            cluster.run = f"run{run}"
            pair = [[np.ones(crowds.VALUES, np.float32)] for _ in range(2)]
            averagers += cluster.attach(pair)
        return averagers

    return cost(f"{count} runs", attach)[0]


def measure() -> list[Target]:
    (few, _, _), (many, memory, deaths) = members(64), members(256)
    return [
        ("256 members: CPU / that of 64", many / few, "<=", 20),
        ("256 members: MB of an agent", memory / MB, "<=", 200),
        ("256 members: agents declared down", deaths, "<=", 0),
        ("200 runs: CPU / that of 20", runs(200) / runs(20), "<=", 15),
        *requests(),
    ]
