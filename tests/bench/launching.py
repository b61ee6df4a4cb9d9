"""How long it takes to launch a task, to start from bare hosts, and to name a fault."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import Cluster, until
from harness.ssh_hosts import SshHosts
from tasks.launching import Task, project
from teams import Target

NODES = 16
REPEATS = 15
# Each fault of the trainer, the kind of its finding, and words that this must have.
FAULTS = [
    ("raise", "task_restarted", "bad batch"),
    ("hang", "trainer_hung", "wait_for_data"),
    ("native", "trainer_hung", "decode_image"),
]


def seconds(work: Callable[[], Any]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def fan_out(folder: Path) -> float:
    """A launch on all nodes of a cluster, over one on a single node of it.

    Each sends a changed file, and returns when the processes have started.
    """
    times: dict[int, list[float]] = {1: [], NODES: []}
    with Cluster(folder / "lab", nodes=NODES) as cluster:
        task = Task(cluster, "idle", project(folder / "project"))
        for repeat in range(REPEATS):
            for count, taken in times.items():
                (task.workdir / "settings").write_text(f"{repeat} {count}")
                nodes = ",".join(f"n{node}" for node in range(count))
                began = time.monotonic()
                task.launch(["sleep", "600"], "--nodes", nodes)
                taken.append(time.monotonic() - began)
                task.do("stop")
                # The cluster's gossip about the stop would otherwise be timed too.
                time.sleep(2)
    one, all_nodes = map(statistics.median, times.values())
    print(f"  on 1 node: {one * 1e3:.0f} ms; on {NODES}: {all_nodes * 1e3:.0f} ms")
    return all_nodes / one


def from_bare_hosts(folder: Path) -> float:
    with SshHosts(folder / "hosts", only_ssh=[0]) as hosts:
        task = Task(hosts, "gpt", project(folder / "project"))
        up = seconds(lambda: hosts.up(*hosts.names))
        launch = seconds(lambda: task.launch(["python", "trainer.py"]))
        first_round = seconds(lambda: task.await_round_of(*hosts.names))
    print(
        f"  up: {up:.1f} s; launch: {launch:.1f} s; a round of all: {first_round:.1f} s"
    )
    return up + launch + first_round


def await_finding(cluster: Cluster, kind: str, cause: str) -> None:
    until(lambda: any(cause in found["text"] for found in cluster.findings(kind)))


def naming_faults(folder: Path) -> list[float]:
    """From each fault until ``zwerm why`` has its finding, which names its cause."""
    taken = []
    with Cluster(folder / "faults", nodes=3) as cluster:
        task = Task(cluster, cluster.run, project(folder / "project"))
        task.launch([sys.executable, "trainer.py"])
        for fault, kind, cause in FAULTS:
            task.await_round_of("n0", "n1", "n2")
            path = task.folder("n1") / fault
            began = time.monotonic()
            path.touch()
            await_finding(cluster, kind, cause)
            taken.append(time.monotonic() - began)
            if fault != "raise":
                task.do("restart", "--nodes", "n1")
    return taken


def measure() -> list[Target]:
    with tempfile.TemporaryDirectory(prefix="zwerm-bench-") as name:
        folder = Path(name)
        ratio, first_round = fan_out(folder), from_bare_hosts(folder)
        raised, hung, hung_natively = naming_faults(folder)
    return [
        (f"a launch on {NODES} nodes / on 1", ratio, "<=", 2),
        ("bare hosts to a first round, s", first_round, "<=", 60),
        ("an exception is named, s", raised, "<=", 5),
        ("a hang in Python is named, s", hung, "<=", 30),
        ("a hang in a native call is named, s", hung_natively, "<=", 30),
    ]
