"""Times zwerm, Gloo and hivemind in one run, and holds the ratios to their targets.

    run.py HIVEMIND_PYTHON [loopback] [local] [links] [nat] [churn] [training]
                           [sharing] [serving] [data] [store] [console]
                           [launching] [scale]

With no part named, all are run. The exit status is 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import checkpoints
import console_cost
import data_speed
import launching
import outer_step
import scale
import serving_speed
import sharing_cost
import store
import training_speed
from averaging import churn
from harness import Cluster, hosts, memory
from harness.networks import Natted
from teams import GB, KB, MB, MEMBERS, MIB, Entrant, Target, race, show

IDLE_SECONDS = 20
LARGE = 100 * MB


class Agents:
    def __init__(self, cluster: Cluster) -> None:
        self._pids = [cluster.pid(node) for node in range(MEMBERS)]

    def memory(self, field: str) -> int:
        """The largest of any agent, in bytes."""
        return max(memory(pid, field) for pid in self._pids)

    def busiest(self, seconds: float) -> float:
        """The largest share of a core that any agent uses over that time."""
        before = [console_cost.nanoseconds(pid) for pid in self._pids]
        time.sleep(seconds)
        used = (
            console_cost.nanoseconds(pid) - was
            for pid, was in zip(self._pids, before, strict=True)
        )
        return max(used) / 1e9 / seconds


@contextmanager
def running(kind: type[Cluster], **options: Any) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory(prefix="zwerm-bench-") as folder,
        kind(Path(folder), **options) as cluster,
    ):
        yield cluster


def lane_limit(cluster: Cluster) -> float:
    program = cluster.program.with_name("zwerm-lane-limit")
    times = subprocess.check_output([program, str(MEMBERS), str(LARGE), "16"])
    seconds = statistics.median(map(float, times.split()[1:]))
    show(LARGE, "bare TLS", seconds)
    return seconds


def loopback() -> list[Target]:
    with running(Cluster) as cluster:
        agents, place = Agents(cluster), str(cluster.folder)
        idle_core, idle_memory = agents.busiest(IDLE_SECONDS), agents.memory("VmRSS")
        ours_small, gloo_small = race(
            place, Entrant("zwerm", KB, 500), Entrant("gloo", KB, 500)
        )
        ours, gloo = race(
            place, Entrant("zwerm", LARGE, 21), Entrant("gloo", LARGE, 21)
        )
        print(f"The bare lanes take {lane_limit(cluster) / ours:.0%} of our time.")
        beyond_large = agents.memory("VmHWM") - 2 * LARGE
        huge, tenth = race(place, Entrant("zwerm", GB, 7), Entrant("zwerm", LARGE, 7))
        beyond_huge = agents.memory("VmHWM") - 2 * (GB + LARGE)
        hivemind = Entrant("hivemind", LARGE, 7, python=sys.argv[1])
        theirs, beside = race(place, hivemind, Entrant("zwerm", LARGE, 7))
    return [
        ("100 MB: hivemind's time / ours", theirs / beside, ">=", 5),
        ("100 MB: our time / Gloo's", ours / gloo, "<=", 3),
        ("1 KB: our time / Gloo's", ours_small / gloo_small, "<=", 2),
        ("1 GB round / 100 MB round", huge / tenth, "<=", 11),
        ("idle agent, MiB", idle_memory / MIB, "<=", 40),
        ("idle agent, % of a core", 100 * idle_core, "<=", 1),
        ("100 MB round, MiB beyond two copies", beyond_large / MIB, "<=", 64),
        ("1 GB round, MiB beyond two copies", beyond_huge / MIB, "<=", 64),
    ]


def local() -> list[Target]:
    with running(Cluster, settings=["net.lanes=plain"]) as cluster:
        plain, together, gloo = race(
            str(cluster.folder),
            Entrant("zwerm", LARGE, 21, "empty"),
            Entrant("zwerm", LARGE, 21, "one agent"),
            Entrant("gloo", LARGE, 21),
        )
    return [
        ("plain lanes, zwerm.empty: speed / Gloo's", gloo / plain, ">=", 0.75),
        ("one agent: speed / Gloo's", gloo / together, ">=", 1),
    ]


def links() -> list[Target]:
    """Nothing is declared: the agents measure, and find the link that has slowed."""
    if reason := hosts.Hosts.why_not():
        sys.exit(f"error: links cannot be shaped here: {reason}")
    with running(hosts.Hosts) as cluster:
        place, entries = str(cluster.folder), [host.enter for host in cluster.hosts]
        ours, gloo = Entrant("zwerm", LARGE, 7), Entrant("gloo", LARGE, 7)
        for node in range(MEMBERS):
            cluster.shape(node, "1gbit")
        even, even_gloo = race(place, ours, gloo, hosts=entries)
        cluster.shape(MEMBERS - 1, "200mbit")
        packed = Entrant("zwerm", LARGE, 7, "int8")
        uneven, int8, uneven_gloo = race(place, ours, packed, gloo, hosts=entries)
    return [
        ("all at 1 Gbit/s: speed / Gloo's", even_gloo / even, ">=", 0.9),
        ("one at 200 Mbit/s: speed / Gloo's", uneven_gloo / uneven, ">=", 1.35),
        ("one at 200 Mbit/s, int8: speed / Gloo's", uneven_gloo / int8, ">=", 4.5),
    ]


def nat() -> list[Target]:
    """Figures with no target: what it costs that two of the four are relayed."""
    if reason := Natted.why_not():
        sys.exit(f"error: there can be no NAT here: {reason}")
    for hidden in ([], [3], [2, 3]):
        with running(Natted, hidden=hidden) as cluster:
            place, entries = str(cluster.folder), [h.enter for h in cluster.hosts]
            for node in range(MEMBERS):
                cluster.shape(node, "1gbit")
            print(f"{len(hidden)} behind NAT")
            race(place, Entrant("zwerm", LARGE, 5), hosts=entries)
    return []


def measure_churn() -> list[Target]:
    with running(Cluster) as cluster:
        early, late = churn.run(cluster, warm_up=1_000, rounds=5_000)
    print(f"After 1,000 rounds: {early}\nAfter 5,000 more:   {late}")
    return [
        (
            "5,000 rounds: MiB of memory gained",
            (late.memory - early.memory) / MIB,
            "<=",
            2,
        ),
        (
            "5,000 rounds: descriptors gained",
            late.descriptors - early.descriptors,
            "<=",
            churn.IDLE_LANES,
        ),
        (
            "5,000 rounds: bytes of shared memory gained",
            late.shared - early.shared,
            "<=",
            0,
        ),
    ]


def train() -> list[Target]:
    if reason := hosts.Hosts.why_not():
        sys.exit(f"error: links cannot be shaped here: {reason}")
    with running(Cluster) as cluster:
        shares = {
            m: training_speed.compute_share(cluster, m) for m in ("gradients", "diloco")
        }
        speed_up = outer_step.speed_up(cluster)
        saving = checkpoints.cost(cluster)
    with running(hosts.Hosts, nodes=2) as cluster:
        unshaped = training_speed.joiner_share(cluster, "unshaped")
        print(
            f"With no limit on the link, a joiner has {unshaped:.0%} of a lane's rate."
        )
        for node in range(2):
            cluster.shape(node, "1gbit")
        joiner = training_speed.joiner_share(cluster, "1 Gbit/s")
    return [
        *((f"{m}: % of time in compute", 100 * s, ">=", 95) for m, s in shares.items()),
        ("checkpoints every 30 s: % of compute time", 100 * saving, "<=", 2),
        ("outer step: speed on two cores / on one", speed_up, ">=", 1.6),
        ("1 Gbit/s: joiner's rate / a bare lane's", joiner, ">=", 0.8),
    ]


def share() -> list[Target]:
    if reason := hosts.Hosts.why_not():
        sys.exit(f"error: links cannot be shaped here: {reason}")

    def rings(rounds: int) -> list[Entrant]:
        return [Entrant(name, LARGE, rounds, "ring") for name in ("zwerm", "gloo")]

    with running(Cluster) as cluster:
        ours, gloo = race(str(cluster.folder), *rings(21))
    with running(hosts.Hosts) as cluster:
        for node in range(MEMBERS):
            cluster.shape(node, "1gbit")
        entries = [host.enter for host in cluster.hosts]
        wired, wired_gloo = race(str(cluster.folder), *rings(7), hosts=entries)
    peaks = []
    for degree in (1, 8):
        with running(Cluster) as cluster:
            peaks.append(sharing_cost.peak_of_a_hub(cluster, degree, LARGE) / MIB)
    with running(Cluster) as cluster:
        pause = sharing_cost.pause_after_a_kill(cluster)
    return [
        ("ring, 100 MB: our time / Gloo's", ours / gloo, "<=", 3),
        ("ring, 1 Gbit/s: our time / Gloo's", wired / wired_gloo, "<=", 1.1),
        ("peak memory: degree 8 / degree 1", peaks[1] / peaks[0], "<=", 1.05),
        ("ring of 6: seconds lost to a kill", pause, "<=", 2),
    ]


def serve() -> list[Target]:
    peer = serving_speed.Peer()
    with running(Cluster, nodes=3) as cluster:
        rates, peak = serving_speed.rates(cluster, peer)
    with running(Cluster) as cluster:
        pause = serving_speed.pause_beyond_prefill(cluster, peer)
    seconds, share = serving_speed.planning(cluster.program)

    def ratio(ours: str, theirs: str, target: float) -> Target:
        return f"{ours} / {theirs}", rates[ours] / rates[theirs], ">=", target

    return [
        ratio("3 agents", "transformers", 1.25),
        ratio("3 agents, int8", "transformers", 2),
        ratio("3 agents", "1 agent", 0.9),
        ratio("prefill, 3 agents", "prefill, transformers", 0.9),
        ratio("8 requests", "1 request", 3),
        ("10 blocks, no head: MB", peak / MB, "<=", 400),
        ("failover: seconds beyond a prefill", pause, "<=", 1),
        ("planning 200 servers: seconds", seconds, "<=", 1),
        ("planning 200 servers: share of the bound", share, ">=", 0.97),
    ]


def datasets() -> list[Target]:
    with tempfile.TemporaryDirectory(prefix="zwerm-bench-") as folder:
        return data_speed.run(Path(folder))


def measure_store() -> list[Target]:
    with tempfile.TemporaryDirectory(prefix="zwerm-bench-") as folder:
        found = store.measure(Path(folder))
    targets: list[Target] = []
    for case in dict.fromkeys(case for _, case in found):
        ours, torch, away = (found[name, case] for name in ("zwerm", "torch", "away"))
        if case == "release":
            what = f"{store.WAITERS} waiters released: ms"
            ours, torch, away = (1000 * seconds for seconds in (ours, torch, away))
            targets.append(
                (
                    f"{store.WAITERS} waiters: our time / PyTorch's",
                    ours / torch,
                    "<=",
                    2,
                )
            )
        else:
            what = f"{case} clients: calls a second"
            # We write each add to a journal before we answer, and PyTorch has none.
            least = 0.9 if case.startswith("add") else 1
            targets.append(
                (f"{case} clients: our rate / PyTorch's", ours / torch, ">=", least)
            )
        print(f"{what:32} ours {ours:8.1f}  PyTorch {torch:8.1f}  away {away:8.1f}")
    return targets


def main() -> int:
    parts = {
        "loopback": loopback,
        "local": local,
        "links": links,
        "nat": nat,
        "churn": measure_churn,
        "training": train,
        "sharing": share,
        "serving": serve,
        "data": datasets,
        "store": measure_store,
        "console": console_cost.measure,
        "launching": launching.measure,
        "scale": scale.measure,
    }
    if unknown := set(sys.argv[2:]) - set(parts):
        sys.exit(f"error: there is no part {min(unknown)}: choose from {list(parts)}")
    print(f"{MEMBERS} members, f32, {os.cpu_count()} cores")
    targets = []
    for name in sys.argv[2:] or parts:
        print(f"\n{name}")
        targets += parts[name]()
    print()
    missed = 0
    for what, figure, sign, target in targets:
        met = figure >= target if sign == ">=" else figure <= target
        missed += not met
        verdict = "met" if met else "MISSED"
        print(f"{what:44}{figure:8.2f}   target {sign} {target:<4} {verdict}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
