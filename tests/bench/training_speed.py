"""The training part of the benchmark: the share of compute, and a joiner's rate.

Run as a program it is one member. A sleep stands in for a GPU's compute.
"""

import json
import os
import select
import statistics
import subprocess
import sys
import time

from harness import Cluster, hosts
from teams import MB, MEMBERS, show

ROUND_BYTES, COMPUTE, ROUNDS = 10 * MB, 2.0, 10
STATE_BYTES, JOINS = 400 * MB, 5


def compute_share(cluster: Cluster, mode: str) -> float:
    """Returns the lowest share of compute of any member, with ``step()`` as
    overhead."""
    cluster.run = f"compute {mode}"
    members = [cluster.spawn(k, __file__, "compute", mode) for k in range(MEMBERS)]
    seconds = max(json.loads(member.stdout.readline()) for member in members)
    cluster.leave()
    show(ROUND_BYTES, mode, seconds - COMPUTE, f"beside {COMPUTE:g} s of compute")
    return COMPUTE / seconds


def joiner_share(cluster: hosts.Hosts, link: str) -> float:
    """Returns a bare lane's time to move the state, divided by a joiner's."""
    cluster.run = f"join {link}"
    donor = cluster.spawn(0, __file__, "donate")
    assert donor.stdout.readline()
    joiner = cluster.spawn(1, __file__, "join")
    assert joiner.stdout.readline()
    ours, bare = [], []
    for _ in range(JOINS):
        # A new round, so that the donor has no snapshot at hand.
        print(file=donor.stdin, flush=True)
        expected = json.loads(donor.stdout.readline())
        print(file=joiner.stdin, flush=True)
        seconds, *values = json.loads(joiner.stdout.readline())
        if values != [expected] * 2:
            sys.exit(f"error: the joiner holds {values}, not {expected}")
        ours.append(seconds)
        bare.append(_bare_lane(cluster))
    cluster.leave()
    show(STATE_BYTES, "joiner", statistics.median(ours), link)
    show(STATE_BYTES, "bare lane", statistics.median(bare), link)
    return statistics.median(bare) / statistics.median(ours)


def _bare_lane(cluster: hosts.Hosts) -> float:
    program, size = cluster.program.with_name("zwerm-lane-rate"), str(STATE_BYTES)
    send = [*cluster.hosts[0].enter, program, "send", size, hosts.address(0)]
    with subprocess.Popen(send, stdout=subprocess.PIPE, text=True) as sender:
        receive = [program, "receive", size, *sender.stdout.readline().split()]
        return float(subprocess.check_output([*cluster.hosts[1].enter, *receive]))


def member(part: str, mode: str = "gradients") -> None:
    import torch

    import zwerm

    torch.set_num_threads(1)
    size = ROUND_BYTES if part == "compute" else STATE_BYTES
    weights = [torch.nn.Parameter(torch.ones(size // 400)) for _ in range(100)]
    inner = torch.optim.SGD(weights, lr=1.0)
    run = os.environ["RUN"]

    def set_gradients() -> None:
        for weight in weights:
            weight.grad = torch.ones_like(weight)

    if part == "compute":
        set_gradients()
        optimizer = zwerm.Optimizer(inner, run, mode, 1, min_members=MEMBERS)
        ends = []
        for _ in range(2 + ROUNDS):
            time.sleep(COMPUTE)
            optimizer.step(samples=32, loss=1.0)
            ends.append(time.perf_counter())
        assert optimizer.round == len(ends)
        print((ends[-1] - ends[1]) / ROUNDS)
    elif part == "donate":
        optimizer = zwerm.Optimizer(inner, run, mode, "1h", min_members=1)
        print()
        while True:
            if select.select([sys.stdin], [], [], 0.01)[0] and sys.stdin.readline():
                set_gradients()
                optimizer.step()
                optimizer.sync()
                optimizer.zero_grad()
                print(weights[0][0].item())
            optimizer.step(samples=0)
    else:
        print()
        for _ in sys.stdin:
            began = time.perf_counter()
            with zwerm.Optimizer(inner, run, mode, "1h", min_members=1):
                seconds = time.perf_counter() - began
            values = torch.cat([weight.detach() for weight in weights]).aminmax()
            print(json.dumps([seconds, *map(float, values)]))


if __name__ == "__main__":
    member(*sys.argv[1:])
