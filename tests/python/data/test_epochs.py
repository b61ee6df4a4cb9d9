"""``zwerm.data``: an epoch is every record once, in even shares and mixed batches."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch

import zwerm
from data.blocks import CASES, data, save, write
from harness import golden
from zwerm.data import DataLoader, Dataset

ALL = list(range(1003))
LOADERS = {"ours": DataLoader, "torch's": torch.utils.data.DataLoader}


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "set", ALL[:900], 2048)
    return write(tmp_path / "set", ALL[900:], 128, "more")


def take(loader, batches):
    return [record for batch in islice(loader, batches) for record in batch.tolist()]


def test_four_ranks_share_a_dataset_of_the_default_block_size_evenly(tmp_path):
    lines = (b'{"id": %d, "text": "%s"}' % (k, b"x" * 960) for k in range(52_500))
    data("convert", save(tmp_path / "in.jsonl", lines), tmp_path / "set")
    ranks = [Dataset(tmp_path / "set", rank, 4, repeat=True) for rank in range(4)]
    seen = [record["id"] for rank in ranks for record in islice(rank, 13_125)]
    assert sorted(seen) == list(range(52_500))
    info = data("info", tmp_path / "set", "--world-size", 4)
    assert info["rank_records"] == [13_125] * 4


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("world", [2, 3, 7, 64])
def test_ranks_differ_by_one_record_at_most_and_never_drift(folder, world, shuffle):
    ranks = [Dataset(folder, rank, world, shuffle=shuffle) for rank in range(world)]
    planned = data("info", folder, "--world-size", world)["rank_records"]
    totals = [0] * world
    for epoch in range(3):
        for rank in ranks:
            rank.set_epoch(epoch)
        shares = [list(rank) for rank in ranks]
        seen = [record for share in shares for record in share]
        assert (sorted(seen) if shuffle else seen) == ALL
        totals = [n + len(share) for n, share in zip(totals, shares, strict=True)]
        assert max(totals) - min(totals) <= 1
        assert epoch or totals == planned


def test_fewer_records_than_ranks_go_round_and_none_is_an_error(tmp_path):
    folder = write(tmp_path, ALL[:2])
    assert [len(list(Dataset(folder, rank, 3))) for rank in range(3)] == [1, 1, 0]
    streams = [Dataset(folder, rank, 3, repeat=True) for rank in range(3)]
    assert Counter(r for each in streams for r in islice(each, 2)) == {0: 3, 1: 3}
    assert len(take(DataLoader(streams[0], 3, num_workers=2), 4)) == 12
    with pytest.raises(zwerm.BadDataset, match="no records"):
        next(iter(Dataset(CASES / "empty", repeat=True)))


@pytest.mark.parametrize("persistent", [False, True])
def test_loops_over_a_stream_go_on_and_lose_nothing(folder, persistent):
    dataset = Dataset(folder, repeat=True)
    loader = DataLoader(dataset, 8, num_workers=2, persistent_workers=persistent)
    seen = [record for _ in range(3) for record in take(loader, 10)]
    assert len(set(seen)) == 240
    seen += take(loader, 300)
    assert sorted(seen[:1003]) == ALL == sorted(seen[1003:2006])


@pytest.mark.parametrize("persistent", [False, True])
def test_loops_over_a_stream_go_on_with_torchs_loader_too(folder, persistent):
    dataset = Dataset(folder, repeat=True)
    loader = LOADERS["torch's"](
        dataset, 8, num_workers=2, persistent_workers=persistent
    )
    seen = [record for _ in range(3) for record in take(loader, 10)]
    assert len({*seen, *islice(dataset, 500)}) == 740


def test_persistent_workers_of_torchs_loader_do_not_ignore_a_loaded_state(folder):
    dataset = Dataset(folder)
    state = dataset.state_dict()
    loader = LOADERS["torch's"](dataset, 8, num_workers=1, persistent_workers=True)
    take(loader, 1)
    dataset.load_state_dict(state)
    with pytest.raises(zwerm.Error, match="persistent workers"):
        take(loader, 1)


class Checkpointing(torch.utils.data.IterableDataset):
    """Saves and loads inside each worker, as torchdata's stateful loader does."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from islice(self.dataset, 100)
        self.dataset.load_state_dict(self.dataset.state_dict())
        yield from self.dataset


def test_a_worker_can_save_and_load_its_own_state(folder):
    loader = LOADERS["torch's"](Checkpointing(Dataset(folder)), 8, num_workers=2)
    assert sorted(take(loader, None)) == ALL


@pytest.mark.parametrize("block_size", ["16MiB", 256])
def test_batches_mix_sources_that_were_appended(tmp_path, block_size):
    for source in range(4):
        lines = b"".join(b"%d\n" % (1000 * source + k) for k in range(1000))
        options = ["--append", "--block-size", block_size, "--seed", 0]
        data("convert", "-", tmp_path / "set", *options, given=lines)
    for world, workers in [(1, 0), (4, 0), (4, 2)]:
        dataset = Dataset(tmp_path / "set", world - 1, world)
        batches = list(DataLoader(dataset, 20, num_workers=workers))
        assert len(batches) == 200 // world
        assert min(len(set((batch // 1000).tolist())) for batch in batches) >= 3


def test_another_world_size_gets_even_shares_of_what_is_left(folder):
    ranks = [Dataset(folder, rank, 2) for rank in range(2)]
    seen = [*islice(ranks[0], 400), *islice(ranks[1], 3)]
    states = [rank.state_dict() for rank in ranks]
    for rank in range(3):
        dataset = Dataset(folder, rank, 3)
        dataset.load_state_dict(states)
        seen += (share := list(dataset))
        assert len(share) == 200
    assert sorted(seen) == ALL


def test_appended_records_come_from_the_next_epoch_on(folder):
    ranks = [Dataset(folder, rank, 2, repeat=True) for rank in range(2)]
    seen = [*islice(ranks[0], 600), *islice(ranks[1], 100)]
    write(folder, [-1], name="new")
    resumed = Dataset(folder, repeat=True)
    resumed.load_state_dict([rank.state_dict() for rank in ranks])
    assert Counter([*seen, *islice(resumed, 1306)]) == Counter(ALL * 2)
    assert sorted(islice(resumed, 1004)) == [-1, *ALL]


def test_states_of_version_1_go_on_in_their_order_and_lose_nothing():
    *_, first, second, _, _, own = golden.lines("orders.jsonl")

    def resumed(states, *place, **options):
        dataset = Dataset(CASES / "masked", *place, serializer=len, **options)
        dataset.load_state_dict(json.loads(json.dumps(states)))
        return dataset

    assert list(islice(resumed(second["state"], 1, 2), 5)) == own["order"]
    seen, states = first["order"] + second["order"], [first["state"], second["state"]]
    everything = sorted(Dataset(CASES / "masked", serializer=len))
    rest = [length for rank in range(3) for length in resumed(states, rank, 3)]
    assert sorted(seen + rest) == everything
    # Rank 1 has finished epoch 1, which rank 0 has not begun.
    states[1] |= {"next_epoch": 2, "todo": []}
    rank_0 = first["order"] + list(resumed(first["state"], 0, 2))
    assert sorted(first["order"] + list(resumed(states))) == sorted(2 * rank_0)
