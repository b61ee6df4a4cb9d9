"""Graphs, reference results in numpy, and helpers for members that mix on them."""

import threading
import time

import numpy as np
import torch

import zwerm
from harness import LIMIT, until
from harness.waiting import simulate_compute
from training.toy import backward, flat, model, sgd, together

KITE = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (2, 5), (0, 5)]
"""Degrees 3, 2, 4, 2, 1 and 2."""


def ring(size):
    return [(k, (k + 1) % size) for k in range(size)]


def matrix(edges, without=()):
    """Returns the Metropolis-Hastings weights. The vertices ``without`` are dead."""
    size = 1 + max(map(max, edges))
    degrees = np.bincount(np.ravel(edges))
    weights = np.zeros((size, size))
    for a, b in edges:
        if a not in without and b not in without:
            weights[a, b] = weights[b, a] = 1 / (1 + max(degrees[a], degrees[b]))
    return weights + np.diag(1 - weights.sum(1))


def gap(edges):
    """Returns the spectral gap of the graph's weight matrix."""
    return 1 - np.sort(np.abs(np.linalg.eigvalsh(matrix(edges))))[-2]


def d_psgd(edges, rounds, sync_every, data):
    """D-PSGD in one process. ``data`` gives a member's batches for a step."""
    nets = [model(rank) for rank in range(len(matrix(edges)))]
    optimizers = [sgd(net) for net in nets]
    for step in range(rounds * sync_every):
        for rank, (net, optimizer) in enumerate(zip(nets, optimizers, strict=True)):
            backward(net, *data(rank, step))
            optimizer.step()
        if (step + 1) % sync_every == 0:
            mixed = torch.tensor(matrix(edges)).float() @ torch.stack(
                [*map(flat, nets)]
            )
            for net, row in zip(nets, mixed, strict=True):
                torch.nn.utils.vector_to_parameters(row, net.parameters())
    return np.stack([*map(flat, nets)])


def set_graph(cluster, edges, *arguments):
    """Sets the run's graph to these edges."""
    path = cluster.folder / "graph.edges"
    path.write_text("".join(f"{a} {b}\n" for a, b in edges))
    return cluster.graph("set", "--file", path, *arguments)


def values(members, size=1000, dtype=np.float32):
    """Returns a random row for each member, which is that member's tensor."""
    return np.random.default_rng(members).normal(size=(members, size)).astype(dtype)


def attach_sharers(cluster, rows, nodes=None, **options):
    """Attaches a sharing member for each row, with the row's index as its rank."""
    nodes = nodes or [k % cluster.nodes for k in range(len(rows))]
    return [
        cluster.share([row], node, rank=rank, **options)
        for rank, (row, node) in enumerate(zip(rows, nodes, strict=True))
    ]


def mix(members, rounds=1):
    """Runs that many rounds on each member's own thread. Returns each one's last."""
    return together(lambda m: [m.step(LIMIT) for _ in range(rounds)][-1], members)


def attempt(member, timeout=LIMIT):
    """Runs one round, and returns its result or its error."""
    try:
        return member.step(timeout)
    except zwerm.Error as error:
        return error


def assert_close(found, expected, tolerance=1e-5):
    assert np.abs(np.asarray(found, np.float64) - expected).max() < tolerance


def longest_pause(mixing, members):
    return max(np.diff([at for _, at, _ in mixing.history[k]]).max() for k in members)


class Mixing:
    """Members that step until the block ends, and then all stop after the same round.

    ``history`` has each member's rounds: the result, the time and its first values.
    """

    def __init__(self, members, rows, pause=0.002):
        self.history = {member: [] for member in members}
        self._rows = dict(zip(members, rows, strict=True))
        self._pause, self._last, self._errors = pause, float("inf"), []
        self._threads = []
        for member in members:
            self._start(member)

    def add(self, member, row):
        self.history[member], self._rows[member] = [], row
        self._start(member)

    def round_where(self, members, holds):
        """Waits until each member has had a new round for which ``holds`` is true."""
        since = [len(self.history[member]) for member in members]

        def have():
            assert not self._errors, self._errors
            return all(
                any(holds(member, mixed) for mixed, _, _ in self.history[member][at:])
                for member, at in zip(members, since, strict=True)
            )

        until(have, "a round")

    def whole_round(self, members):
        """Waits until each member has had a new round with all its neighbours."""
        self.round_where(members, lambda _, mixed: mixed.members and not mixed.left_out)

    def totals(self, members):
        """Returns the sum of the members' first values, for each round that all had."""
        rows = [{m.round: row for m, _, row in self.history[k]} for k in members]
        common = sorted(set.intersection(*map(set, rows)))
        return {number: sum(own[number] for own in rows) for number in common}

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        rounds = [own[-1][0].round for own in self.history.values() if own]
        self._last = max(rounds, default=0) + 10
        for member in self.history if kind else ():
            member.close()
        for thread in self._threads:
            thread.join(LIMIT)
            assert not thread.is_alive()
        assert kind or not self._errors, self._errors

    def _start(self, member):
        thread = threading.Thread(target=self._mix, args=[member], daemon=True)
        self._threads.append(thread)
        thread.start()

    def _mix(self, member):
        history, row = self.history[member], self._rows[member]
        while not history or history[-1][0].round < self._last:
            try:
                mixed = member.step(LIMIT)
            except zwerm.AgentUnavailable:
                if self._last < float("inf"):
                    return
            except zwerm.Error as error:
                if "closed" not in str(error):
                    self._errors.append(error)
                return
            else:
                history.append((mixed, time.monotonic(), row[:8].astype(np.float64)))
            simulate_compute(self._pause)
