"""Every service at once, under random kills, freezes and partitions.

    run.py MINUTES [SEED]

It fails on a hang, a wrong result, lost data, or memory that keeps growing. n0 and its
processes are frozen and cut off but never killed, so that their memory can be followed.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict

from harness import memory
from harness.hosts import Hosts
from injector import FaultInjector
from loads import NODES, Averaging, Gossip, Rendezvous, Serving, Shuffling, Training

# A node that keeps coming and going is left out for up to 2 minutes.
RECOVERY_LIMIT = 180
GROWTH, SLACK = 1.1, {"MiB": 2, "descriptors": 20}


def footprint(pid):
    return {
        "MiB": memory(pid, "RssAnon") / 2**20,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def await_recovery(loads, fault):
    """Returns how long it took until every load had gone on with all of its members."""
    since = time.monotonic()
    while waiting := [load for load in loads if not load.is_whole_since(since)]:
        names = ", ".join(type(load).__name__ for load in waiting)
        assert time.monotonic() < since + RECOVERY_LIMIT, f"{names} hung after {fault}"
        time.sleep(0.1)
    return time.monotonic() - since


def is_flat(name, unit, samples):
    """The last third is held against the middle one, since caches fill in the first."""
    third = max(1, len(samples) // 3)
    thirds = [samples[:third], samples[-2 * third :][:third], samples[-third:]]
    first, middle, last = map(statistics.median, thirds)
    flat = last <= middle * GROWTH + SLACK[unit]
    verdict = "flat" if flat else "GROWS"
    print(
        f"{name}: {first:.1f}, {middle:.1f} and {last:.1f} {unit} by thirds: {verdict}"
    )
    return flat


def soak(hosts, minutes, rng):
    injector = FaultInjector(hosts, rng)
    kinds = (Serving, Rendezvous, Shuffling, Gossip, Averaging, Training)
    loads = [kind(hosts, injector) for kind in kinds]
    serving, training = loads[0], loads[-1]
    await_recovery(loads, "the start")
    followed = {
        "n0's agent": hosts.pid(0),
        "n0's worker": serving.worker(0),
        "n0's trainer": training.scripts[0].pid,
    }
    samples, injected, slowest = defaultdict(list), Counter(), 0
    began = time.monotonic()
    while (elapsed := time.monotonic() - began) < 60 * minutes:
        time.sleep(rng.uniform(2, 12))
        kind, fault = injector.inject(training, serving)
        took = await_recovery(loads, fault)
        injector.end()
        injected[kind] += 1
        slowest = max(slowest, took)
        for name, pid in followed.items():
            for unit, amount in footprint(pid).items():
                samples[name, unit].append(amount)
        held = samples["n0's agent", "MiB"][-1]
        print(f"{elapsed:5.0f} s  {fault:40} whole in {took:4.1f} s  {held:.1f} MiB")

    print(f"\n{injected.total()} faults on {len(NODES)} nodes: {dict(injected)}")
    print(f"The slowest recovery took {slowest:.1f} s.")
    for load in loads:
        print(f"{type(load).__name__}: {load.finish()}")
    logs = (log.read_text() for log in hosts.folder.glob("n*.log"))
    assert not any("panicked" in log for log in logs), "an agent panicked"
    verdicts = [is_flat(*key, amounts) for key, amounts in samples.items()]
    return all(verdicts)


def main() -> int:
    if reason := Hosts.why_not():
        sys.exit(f"error: links cannot be cut here: {reason}")
    rng = random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    folder = tempfile.mkdtemp(prefix="zwerm-soak-")
    print(f"The logs are in {folder}, which is kept if this fails.")
    # What the consoles say of each fault would drown the report.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(f"{folder}/consoles.log", os.O_WRONLY | os.O_CREAT), 2)
    with Hosts(folder) as hosts:
        if not soak(hosts, float(sys.argv[1]), rng):
            return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
