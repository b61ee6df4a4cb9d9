"""Injects the soak's faults, and records when the cluster was not healthy."""

import contextlib
import math
import os
import time
from signal import SIGCONT, SIGKILL, SIGSTOP

from loads import NODES

KILLS = ("agent killed", "two agents killed", "worker killed", "trainer killed")
FREEZES = ("agent frozen", "worker frozen", "trainer frozen")
CUTS = ("node cut off", "cut one way", "split in two")


class FaultInjector:
    def __init__(self, hosts, rng):
        self._hosts, self._rng = hosts, rng
        self._whole_since = 0.0

    def may_excuse(self, began):
        """Returns whether a fault has been active since ``began``."""
        return began < self._whole_since

    def end(self):
        self._whole_since = time.monotonic()

    def inject(self, training, serving):
        """Injects a random fault and repairs it. Returns its kind and description."""
        hosts, rng = self._hosts, self._rng
        kind = rng.choice(KILLS + FREEZES + CUTS)
        number = 2 if "two" in kind else 1
        # A frozen worker is ended by its agent, so that spares n0 too.
        spares_n0 = kind in KILLS or "worker" in kind
        victims = sorted(rng.sample(NODES[1:] if spares_n0 else NODES, number))
        others = [node for node in NODES if node not in victims]
        pid_of = hosts.pid
        if "worker" in kind:
            pid_of = serving.worker
        elif "trainer" in kind:
            pid_of = lambda node: training.scripts[node].pid
        pids = [] if kind in CUTS else [pid_of(node) for node in victims]

        self._whole_since = math.inf
        for pid in pids:
            os.kill(pid, SIGKILL if kind in KILLS else SIGSTOP)
        if kind in CUTS:
            hosts.cut(victims, others)
            if kind != "cut one way":
                hosts.cut(others, victims)
        seconds = rng.uniform(0.5, 10)
        time.sleep(seconds)

        if kind in FREEZES:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[0], SIGCONT)
        if kind == "trainer killed":
            training.start(victims[0])
        hosts.heal()
        hosts.revive()
        names = " ".join(f"n{node}" for node in victims)
        return kind, f"{kind}: {names}, {seconds:.1f} s"
