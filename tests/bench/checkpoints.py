"""What checkpoints every 30 s cost a model of 100M parameters, with AdamW and DiLoCo.

Run as a program it is the member. A sleep stands in for a GPU's compute.
"""

import json
import os
import sys
import time

from harness import Cluster
from teams import show

PARAMETERS = 100_000_000
STEP, STEPS_A_ROUND, ROUNDS = 0.1, 100, 13
STATE_BYTES = 16 * PARAMETERS


def cost(cluster: Cluster) -> float:
    """Returns the time that checkpoints add, as a fraction of the compute time."""
    seconds = {}
    for every in ("never", "30s"):
        cluster.run = f"checkpoints {every}"
        member = cluster.spawn(0, __file__, every)
        seconds[every] = json.loads(member.stdout.readline())
        cluster.leave()
    written = [text for text in cluster.events("checkpoint") if cluster.run in text]
    compute = STEP * STEPS_A_ROUND * ROUNDS
    if len(written) < compute // 30:
        sys.exit(f"error: only {len(written)} checkpoints in {compute:g} s")
    cluster.zwerm("train", "forget", cluster.run, "--yes")
    added = seconds["30s"] - seconds["never"]
    show(STATE_BYTES, "checkpoint", added / len(written), f"{len(written)} of them")
    return added / compute


def member(every: str) -> None:
    import torch

    import zwerm

    torch.set_num_threads(1)
    model = torch.nn.ParameterList(torch.ones(PARAMETERS // 100) for _ in range(100))
    optimizer = zwerm.Optimizer(
        torch.optim.AdamW(model.parameters()),
        os.environ["RUN"],
        "diloco",
        STEPS_A_ROUND,
        model=model,
        min_members=1,
        checkpoint_every=every != "never" and every,
    )
    # One real step and round make the optimizer's state and the outer momentum.
    for weights in model:
        weights.grad = torch.ones_like(weights)
    optimizer.step()
    optimizer.sync()
    optimizer.zero_grad()
    began = time.perf_counter()
    for _ in range(STEPS_A_ROUND * ROUNDS):
        time.sleep(STEP)
        optimizer.step()
    print(time.perf_counter() - began)
    optimizer.close(wait=False)


if __name__ == "__main__":
    member(*sys.argv[1:])
