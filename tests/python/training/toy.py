"""Toy models, and trainers that run them in threads of the test."""

import copy
import hashlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from harness import LIMIT, until
from harness.waiting import simulate_compute

torch.set_num_threads(1)


def model(seed, ballast=0):
    """Returns a small MLP. ``ballast`` adds parameters that cost little to train."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    if ballast:
        net.ballast = nn.Parameter(torch.randn(ballast))
    return net


def normed(seed):
    """Returns a small model with batch norm, two masks and a frozen weight."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 3))
    net.register_buffer("mask", torch.full([256, 256], -torch.inf).triu(1))
    net.register_buffer("small_mask", torch.full([4, 4], -torch.inf).triu(1) + 0.1)
    net.base = nn.Parameter(torch.arange(4.0), requires_grad=False)
    return net


def batch(member, step, size=8):
    generator = torch.Generator().manual_seed(1000 * step + member)
    inputs = torch.randn(size, 6, generator=generator)
    return inputs, inputs[:, :3] * inputs[:, 3:]


def backward(net, *batches, scale=lambda loss: loss):
    first = next(net.parameters())
    parts = (torch.cat(part) for part in zip(*batches, strict=True))
    inputs, targets = (part.to(first.device, first.dtype) for part in parts)
    loss = nn.functional.mse_loss(net(inputs), targets)
    if hasattr(net, "ballast"):
        loss = loss + 0.01 * net.ballast[::1000].square().sum()
    net.zero_grad()
    scale(loss).backward()
    return loss.item()


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)


def adam(net):
    return torch.optim.AdamW(net.parameters(), lr=0.01)


def flat(net):
    return torch.cat([p.detach().flatten() for p in net.parameters()]).cpu()


def checksum(net):
    """Hashes the model's whole ``state_dict()``, sharded or not."""
    values = net.state_dict().values()
    whole = (v.full_tensor() if hasattr(v, "full_tensor") else v for v in values)
    return hashlib.sha256(
        b"".join(v.cpu().numpy().tobytes() for v in whole)
    ).hexdigest()


def by_local_steps(mode, sizes, steps, sync_every):
    """Computes local SGD or DiLoCo in one process, for batches of ``sizes``."""
    shared, copies = model(0), [model(0) for _ in sizes]
    inners = [adam(net) for net in copies]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for first in range(0, steps, sync_every):
        for k, net in enumerate(copies):
            net.load_state_dict(shared.state_dict())
            for step in range(first, first + sync_every):
                backward(net, batch(k, step, sizes[k]))
                inners[k].step()
        everyone = (net.parameters() for net in (shared, *copies))
        for ours, *theirs in zip(*everyone, strict=True):
            weighted = (n * p.data for n, p in zip(sizes, theirs, strict=True))
            mean = sum(weighted) / sum(sizes)
            if mode == "local":
                ours.data.copy_(mean)
            else:
                ours.grad = ours.data - mean
        outer.step()
    return shared


def together(call, items):
    """Calls ``call`` on each item in a thread of its own, and returns the results."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


class ToyTrainer:
    """A toy model with a ``zwerm.Optimizer``, which records each round."""

    def __init__(self, cluster, node, inner=sgd, net=None, scheduler=None, **options):
        self.node = node
        self.net = net or model(seed=node)
        inner = inner(self.net)
        if scheduler:
            options["scheduler"] = scheduler(inner)
        self.optimizer = cluster.optimizer(node, inner, **options)
        self.steps = 0
        self.rounds = {}
        """By number: the members, and a sample of the parameters."""
        self.optimizer.on_round(self._record)

    def step(self, size=8):
        loss = backward(self.net, batch(self.node, self.steps, size))
        self.steps += 1
        self.optimizer.step(samples=size, loss=loss)

    def train_to(self, last_round, size=8, pause=0.0):
        while self.optimizer.round < last_round:
            simulate_compute(pause)
            self.step(size)

    def checkpoint(self):
        return copy.deepcopy(self.optimizer.state_dict())

    def _record(self, number):
        values = flat(self.net)
        sample = torch.cat([values[:: max(1, len(values) // 10_000)], values[-100:]])
        self.rounds[number] = (self.optimizer.members, sample.clone())


def toy_trainers(cluster, count=4, **options):
    options.setdefault("min_members", count)
    return [ToyTrainer(cluster, node, **options) for node in range(count)]


def assert_alike(members, since=0):
    """Checks that all members of each round held the same bits after it."""
    compared = 0
    for one, other in itertools.combinations(members, 2):
        for number in one.rounds.keys() & other.rounds.keys():
            if number >= since:
                assert torch.equal(one.rounds[number][1], other.rounds[number][1])
                compared += 1
    assert compared


def assert_near(members, reference, tolerance=1e-5):
    assert_alike(members)
    assert (flat(members[0].net) - flat(reference)).abs().max() < tolerance
    assert (flat(reference) - flat(model(0))).abs().max() > 1e-2


class Background:
    """Members that train until the block ends."""

    def __init__(self, members, pause=0.01):
        self._pause = pause
        self._threads = {}
        self._leaving = set()
        self._errors = []
        for member in members:
            self.add(member)

    def add(self, member):
        thread = threading.Thread(target=self._train, args=[member], daemon=True)
        self._threads[member] = thread
        thread.start()

    def leave(self, member):
        self._leaving.add(member)
        member.optimizer.close(wait=False)

    def round_of(self, members, names=None):
        """Waits until all have had a new round of exactly those members."""
        names = names or sorted(member.optimizer.name for member in members)
        known = [set(member.rounds) for member in members]

        def shared():
            assert not self._errors, self._errors
            new = (
                {n for n, (had, _) in list(m.rounds.items()) if had == names} - before
                for m, before in zip(members, known, strict=True)
            )
            return max(set.intersection(*new), default=None)

        return until(shared, f"a round of {names}")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._leaving.update(self._threads)
        for member in self._threads:
            member.optimizer.close(wait=False)
        for thread in self._threads.values():
            thread.join(LIMIT)
            assert not thread.is_alive()
        assert kind or not self._errors, self._errors

    def _train(self, member):
        try:
            while member not in self._leaving:
                simulate_compute(self._pause)
                member.step()
        except Exception as error:  # noqa: BLE001
            if member not in self._leaving:
                self._errors.append(error)
