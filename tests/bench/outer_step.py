"""DiLoCo's outer step on one core and on two, with torchrun's ``OMP_NUM_THREADS=1``.

Run as a program it is the member.
"""

import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from harness import Cluster
from teams import show

PARAMETERS, TURNS = 100_000_000, 9


def speed_up(cluster: Cluster) -> float:
    cluster.run = "outer step"
    member = cluster.spawn(0, __file__, enter=["env", "OMP_NUM_THREADS=1"])
    one, two = json.loads(member.stdout.readline())
    cluster.leave()
    show(4 * PARAMETERS, "outer step", one, "on one core")
    show(4 * PARAMETERS, "outer step", two, "on two cores")
    print(
        f"A bare sum of two such arrays gains {memory_speed_up():.2f} from two cores."
    )
    return one / two


def memory_speed_up() -> float:
    """It is near 1 where one core already takes all of the memory's bandwidth."""
    left, right = np.ones((2, 2, PARAMETERS // 2), np.float32)

    def seconds(threads: int) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.add, left, right, left))
        return time.perf_counter() - began

    return statistics.median(seconds(1) / seconds(2) for _ in range(TURNS))


def member() -> None:
    """Times all that a round does in this process, and none of the agent's part."""
    import torch

    import zwerm

    weights = [torch.nn.Parameter(torch.randn(PARAMETERS // 100)) for _ in range(100)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    inner, spent = torch.optim.SGD(weights, lr=0.1), []
    optimizer = zwerm.Optimizer(inner, os.environ["RUN"], "diloco", 1, min_members=1)

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = call(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return wrapper

    replica = optimizer._loop.replica
    replica.mode.stage = timed(replica.mode.stage)
    replica.apply, replica.digest = timed(replica.apply), timed(replica.digest)
    cores = sorted(os.sched_getaffinity(0))

    def round_on(count: int) -> float:
        os.sched_setaffinity(0, cores[:count])
        spent.clear()
        optimizer.step()
        return sum(spent)

    turns = [(round_on(1), round_on(2)) for _ in range(1 + TURNS)][1:]
    print(json.dumps([statistics.median(own) for own in zip(*turns, strict=True)]))


if __name__ == "__main__":
    member()
