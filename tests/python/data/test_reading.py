"""``zwerm.data``: orders, saved states, loaders and prefetchers."""

import gc
import json
import threading
from collections import Counter
from itertools import count, islice

import pytest
import torch

import zwerm
from data.blocks import CASES, data, write
from harness import golden, until
from zwerm.data import CudaPrefetcher, DataLoader, Dataset, Prefetcher, random_range

ALL = list(range(1000))


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "set", ALL[:600], 256)
    return write(tmp_path / "set", ALL[600:], 128, "more")


def saved(source):
    return json.loads(json.dumps(source.state_dict()))


RANGES = [vector for vector in golden.lines("orders.jsonl") if "range" in vector]


@pytest.mark.quick
@pytest.mark.parametrize("vector", RANGES + golden.lines("orders-2.jsonl"))
def test_orders_and_states_are_those_of_the_vectors_that_rust_has_too(vector):
    if "range" in vector:
        order = random_range(*vector["range"], seed=vector["seed"])
    else:
        seed, place = vector["seed"], (CASES / vector["dataset"], *vector["place"])
        dataset = Dataset(
            *place, seed or 0, shuffle=seed is not None, repeat=True, serializer=len
        )
        dataset.set_epoch(vector["epoch"])
        if vector["from"]:
            dataset.load_state_dict(vector["from"])
        order = iter(dataset)
    assert list(islice(order, len(vector["order"]))) == vector["order"]
    assert "range" in vector or saved(dataset) == vector["state"]


def test_the_seed_and_the_epoch_fix_the_order(folder):
    dataset = Dataset(folder, seed=3)
    first = list(dataset)
    assert sorted(first) == ALL == list(Dataset(folder, shuffle=False))
    assert first == list(dataset) != list(Dataset(folder, seed=4))
    dataset.set_epoch(1)
    second = list(dataset)
    assert second != first
    assert list(islice(Dataset(folder, seed=3, repeat=True), 2000)) == first + second


@pytest.mark.quick
@pytest.mark.parametrize("taken", [0, 1, 35, 999, 1000])
def test_a_state_goes_on_in_the_same_order(folder, taken):
    dataset = Dataset(folder, seed=3)
    with Prefetcher(dataset, 50) as ahead:
        before, state = list(islice(ahead, taken)), saved(ahead)
    resumed = Dataset(folder, seed=3)
    resumed.load_state_dict(state)
    assert before + list(resumed) == list(Dataset(folder, seed=3))


@pytest.mark.parametrize("worlds", [(2, 1), (1, 2), (3, 5, 2), (4, 4, 7)])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_record_comes_once_across_world_sizes(folder, worlds, workers):
    seen, states = [], None
    for turn, world in enumerate(worlds, 1):
        loaders = [
            DataLoader(Dataset(folder, rank, world), 7, num_workers=workers)
            for rank in range(world)
        ]
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_state_dict(states)
            with Prefetcher(loader, 3) as batches:
                wanted = None if turn == len(worlds) else 3 * rank + 2
                seen += [
                    record
                    for batch in islice(batches, wanted)
                    for record in batch.tolist()
                ]
        states = [saved(loader) for loader in loaders]
    assert sorted(seen) == ALL


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}]
)
def test_torchs_own_loader_gives_each_record_once_an_epoch(folder, options):
    dataset, orders = Dataset(folder), []
    loader = torch.utils.data.DataLoader(dataset, 16, num_workers=2, **options)
    for epoch in range(1 if "multiprocessing_context" in options else 2):
        dataset.set_epoch(epoch)
        orders.append(tuple(torch.cat(list(loader)).tolist()))
        assert sorted(orders[-1]) == ALL
    assert len(set(orders)) == len(orders)
    with pytest.raises(zwerm.Error, match=r"zwerm\.data\.DataLoader"):
        dataset.state_dict()


def test_ranks_in_different_epochs_lose_nothing_to_another_world_size(folder):
    ranks = [Dataset(folder, rank, 2, repeat=True) for rank in range(2)]
    seen = [*islice(ranks[0], 700), *islice(ranks[1], 100)]
    resumed = Dataset(folder, repeat=True)
    resumed.load_state_dict([saved(rank) for rank in ranks])
    assert Counter([*seen, *islice(resumed, 1200)]) == Counter(ALL * 2)


def test_a_state_that_does_not_fit_is_refused(folder, tmp_path):
    state = saved(Dataset(folder, 0, 2))
    with pytest.raises(zwerm.InvalidArgument, match="all 2 ranks"):
        Dataset(folder).load_state_dict(state)
    with pytest.raises(zwerm.InvalidArgument, match="no state"):
        Dataset(folder).load_state_dict({"states": []})
    data("mask", folder, "more")
    masked = Dataset(folder, 0, 2)
    masked.load_state_dict(state)
    assert max(masked) < 600
    data("shuffle", folder, tmp_path / "other")
    with pytest.raises(zwerm.InvalidArgument, match="not of"):
        Dataset(tmp_path / "other", 0, 2).load_state_dict(state)


def on_cpu(source):
    return CudaPrefetcher(source, "cpu")


@pytest.mark.quick
@pytest.mark.parametrize("ahead", [Prefetcher, on_cpu])
def test_a_prefetcher_ends_and_passes_errors_on(ahead, folder):
    def failing():
        yield from (None, error := KeyError("data"))
        raise OSError(error)

    items = ahead(failing())
    assert next(items) is None and isinstance(next(items), KeyError)
    with pytest.raises(OSError, match="data"):
        next(items)
    assert list(items) == [] == list(items)
    batches = ahead(DataLoader(Dataset(folder), 10))
    first, resumed = next(batches).tolist(), Dataset(folder)
    resumed.load_state_dict(saved(batches))
    assert (
        sorted(first + list(resumed))
        == ALL
        == sorted(first + torch.cat(list(batches)).tolist())
    )


def test_a_prefetcher_that_is_dropped_leaves_no_thread():
    before, source = set(threading.enumerate()), count()
    ahead = Prefetcher(source, 4)
    assert next(ahead) == 0
    (thread,) = set(threading.enumerate()) - before
    del ahead
    gc.collect()
    until(lambda: not thread.is_alive())
    assert next(source) <= 6


def test_a_block_that_has_become_zeros_is_no_empty_block(folder):
    with (folder / "more").open("r+b") as file:
        file.write(bytes(128))
    with pytest.raises(zwerm.BadDataset, match="more is damaged"):
        list(Dataset(folder))


def test_a_second_iterator_repeats_no_record_of_a_loaded_state_or_a_stream(folder):
    stream, resumed = Dataset(folder, repeat=True), Dataset(folder)
    taken = list(islice(stream, 100)) + list(islice(stream, 200))
    resumed.load_state_dict(saved(stream))
    iter(resumed)
    assert sorted(taken + list(resumed)) == ALL
