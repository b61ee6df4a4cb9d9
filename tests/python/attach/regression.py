"""A small regression that any trainer can run, and checks of its outcome."""

import itertools
import os
from dataclasses import dataclass, field
from signal import SIGKILL

import torch
from torch import nn

import zwerm
from harness import LIMIT

RECORDS, BATCH, RATE, CLIP = 2000, 4, 0.3, 0.2
INPUTS = torch.randn(RECORDS, 6, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, :3] + INPUTS[:, 3:].abs()


class Records(torch.utils.data.Dataset):
    def __init__(self, count=RECORDS):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"ids": index}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return ({"ids": index} for index in range(first, RECORDS, stride))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


def loss_of(net, ids):
    return nn.functional.mse_loss(net(INPUTS[ids]), TARGETS[ids])


def flat(net):
    return torch.cat([p.detach().flatten() for p in net.parameters()]).tolist()


@dataclass
class Trace:
    """What one training process has seen and done."""

    batches: list = field(default_factory=list)
    noise: list = field(default_factory=list)
    """Drawn with each batch, as dropout's masks are."""
    rates: list = field(default_factory=list)
    """The trainer's count of steps, and the learning rate, with each batch."""
    losses: list = field(default_factory=list)
    rounds: dict = field(default_factory=dict)
    """By number: the members, and how many batches this one had had."""

    def attach(self, trainer, options):
        self._optimizer = optimizer = zwerm.attach(
            trainer, os.environ["RUN"], **{"timeout": LIMIT, **options}
        )
        assert (optimizer.round, optimizer.members, optimizer.total_samples) == (
            0,
            [],
            0,
        )

        @optimizer.on_round
        def note(number):
            self.rounds[number] = optimizer.members, len(self.batches)

    def train(self, net, ids, step, rate, faults):
        """Computes a batch's loss. ``faults`` maps a batch's number to a fault."""
        fate = faults.get(len(self.batches))
        if fate == "kill":
            torch.save(self.batches, "killed.pt")
            os.kill(os.getpid(), SIGKILL)
        if isinstance(fate, BaseException):
            raise fate
        if callable(fate):
            fate()
        loss = loss_of(net, ids)
        self.batches.append(tuple(ids.tolist()))
        self.noise.append(float(torch.rand(())))
        self.rates.append((step, rate))
        self.losses.append(loss.item())
        if fate == "constant":
            return 0 * loss + 2.5
        return loss * torch.inf if fate == "overflow" else loss

    def end(self, net, step):
        self.weights, self.step = flat(net), step
        if optimizer := vars(self).pop("_optimizer", None):
            self.round, self.members = optimizer.round, optimizer.members
            self.total_samples = optimizer.total_samples
        return self


def by_one_process(traces, per_step, rate_at):
    """The weights after SGD on the union of the members' batches, with clipping."""
    net = network()
    sgd = torch.optim.SGD(net.parameters(), momentum=0.9)
    for step, first in enumerate(range(0, len(traces[0].batches), per_step)):
        batches = (
            b for trace in traces for b in trace.batches[first : first + per_step]
        )
        sgd.zero_grad()
        loss_of(net, list(itertools.chain(*batches))).backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), CLIP) > CLIP
        sgd.param_groups[0]["lr"] = rate_at(step)
        sgd.step()
    return flat(net)


def assert_near(weights, expected):
    assert max(abs(a - b) for a, b in zip(weights, expected, strict=True)) < 1e-5


def assert_learned(trace, by=0.6):
    net = network()
    before = loss_of(net, range(RECORDS))
    nn.utils.vector_to_parameters(torch.tensor(trace.weights), net.parameters())
    assert loss_of(net, range(RECORDS)) < by * before


def assert_distinct(*lists):
    items = list(itertools.chain(*lists))
    assert items
    assert len(set(items)) == len(items)


def assert_on_schedule(trace, rate_at, since=0):
    assert trace.rates[since:]
    for step, rate in trace.rates[since:]:
        assert abs(rate - rate_at(step)) < 1e-9, (step, rate)
