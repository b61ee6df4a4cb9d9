"""Measures a hub's memory in a sharing graph, and the pause that a kill causes."""

import numpy as np

from harness import Cluster, peak_memory
from sharing.graphs import (
    Mixing,
    attach_sharers,
    longest_pause,
    mix,
    ring,
    set_graph,
    values,
)
from teams import MIB

KILLS = 20


def peak_of_a_hub(cluster: Cluster, degree: int, size: int) -> int:
    """Returns the peak memory of the hub's agent, which has no other member."""
    set_graph(cluster, [(0, leaf) for leaf in range(1, degree + 1)])
    rows = np.ones((degree + 1, size // 4), np.float32)
    mix(
        attach_sharers(cluster, rows, nodes=[0, *(1 + k % 3 for k in range(degree))]), 5
    )
    peak = peak_memory(cluster.pid(0))
    print(f"A hub of degree {degree}: its agent peaks at {peak / MIB:.0f} MiB.")
    return peak


def pause_after_a_kill(cluster: Cluster) -> float:
    """The longest time between two rounds of any survivor, over all kills."""
    set_graph(cluster, ring(6))
    rows = values(6, 250_000)
    members = attach_sharers(cluster, rows, nodes=[0, 1, 2, 0, 1, 3])
    with Mixing(members, rows) as mixing:
        for _ in range(KILLS):
            mixing.whole_round(members)
            cluster.kill(3)
            mixing.round_where(members[:5], lambda _, mixed: 5 not in mixed.members)
            cluster.revive()
    pause = longest_pause(mixing, members[:5])
    print(f"After {KILLS} kills of an agent, no survivor paused over {pause:.2f} s.")
    return pause
