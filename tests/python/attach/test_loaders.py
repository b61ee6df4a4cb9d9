"""How ``zwerm.attach`` divides a loader's data, without a trainer or an agent."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from zwerm._attach.loaders import LoaderUsage, count_samples, shard_loader
from zwerm._attach.sharding import ShardAssignment

pytestmark = pytest.mark.quick


NAMES, COUNT = ["n0", "n1", "n2"], 120


class Range(IterableDataset):
    start, stop = 0, COUNT

    def __iter__(self):
        return iter(range(self.start, self.stop))


def give_range(worker):
    dataset = get_worker_info().dataset
    dataset.start, dataset.stop = worker * COUNT // 2, (worker + 1) * COUNT // 2


LOADERS = {
    "shuffled": lambda: DataLoader(range(COUNT), 4, shuffle=True),
    "in order": lambda: DataLoader(range(COUNT), 4),
    "distributed": lambda: DataLoader(
        range(COUNT), 4, sampler=DistributedSampler(range(COUNT), 1, 0)
    ),
    "batch sampler": lambda: DataLoader(
        range(COUNT), batch_sampler=torch.arange(COUNT).view(-1, 4).tolist()
    ),
    "stream": lambda: DataLoader(Range(), 4),
    "workers": lambda: DataLoader(Range(), 4, num_workers=2, worker_init_fn=give_range),
    "list": lambda: list(torch.arange(COUNT).view(-1, 4)),
}
EACH = pytest.mark.parametrize("kind", LOADERS)


def member(kind, name, members=NAMES, position=0):
    assignment = ShardAssignment(common_seed=0)
    assignment.begin(NAMES.index(name), position)
    assignment.assign_slot(name, members, position)
    return shard_loader(LOADERS[kind](), assignment, LoaderUsage(ranks=1)), assignment


def epoch(loader):
    return [record for batch in loader for record in batch.tolist()]


@EACH
def test_members_divide_each_pass_and_an_epoch_keeps_its_length(kind):
    epochs = [epoch(member(kind, name)[0]) for name in NAMES]
    assert [len(each) for each in epochs] == [COUNT] * 3
    for first in range(0, COUNT, COUNT // 3):
        one_pass = itertools.chain(*(each[first:][: COUNT // 3] for each in epochs))
        assert sorted(one_pass) == list(range(COUNT))


@EACH
@pytest.mark.parametrize("passes", [0, 1])
def test_a_member_begins_where_the_run_is(kind, passes):
    unbroken = epoch(member(kind, "n1")[0])
    position = passes * COUNT + 48
    late = epoch(member(kind, "n1", position=position)[0])
    assert late[:40] == unbroken[position // 3 :][:40]


@pytest.mark.parametrize("kind", ["shuffled", "in order", "stream", "workers"])
def test_members_without_a_place_have_no_batch_in_common(kind):
    torch.manual_seed(0)
    loaders = [member(kind, name, members=[])[0] for name in NAMES]
    batches = [tuple(batch.tolist()) for loader in loaders for batch in loader]
    assert len(set(batches)) == len(batches) == 3 * COUNT // 4


def test_what_the_first_round_passed_over_is_not_lost():
    loader, assignment = member("in order", "n1", members=[])
    batches = iter(loader)
    next(batches)
    assignment.assign_slot("n1", NAMES, total_samples=12)
    assert next(batches).tolist() == [12, 15, 18, 21]


def test_workers_that_are_running_hear_of_a_new_place():
    loader, assignment = member("workers", "n0", members=["n0"])
    batches = iter(loader)
    assert next(batches).diff().tolist() == [1, 1, 1]
    assignment.assign_slot("n0", NAMES, total_samples=0)
    assert [3, 3, 3] in [batch.diff().tolist() for batch in batches]


def test_a_stream_that_can_be_read_only_once_ends():
    assignment = ShardAssignment(common_seed=0)
    assignment.assign_slot("n0", NAMES, total_samples=0)
    once = iter(torch.arange(9).view(-1, 1))
    assert len(epoch(shard_loader(once, assignment, LoaderUsage(ranks=1)))) == 3


def test_the_scripts_own_loader_is_left_as_it_was():
    loader, (_, assignment) = LOADERS["in order"](), member("list", "n1")
    shard_loader(loader, assignment, LoaderUsage(ranks=1))
    assert epoch(loader) == list(range(COUNT))


@dataclass
class Batch:
    name: str
    images: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(5, 2),
        (torch.zeros(5, 2), torch.zeros(5)),
        {"scale": torch.tensor(1.0), "x": {"ids": torch.zeros(5, 2).numpy()}},
        Batch("b", torch.zeros(5, 2)),
        [{"prompt": "a"}] * 5,
        {"text": ["a"] * 5},
    ],
)
def test_a_batchs_samples_are_counted_whatever_holds_them(batch):
    assert count_samples(batch) == 5
