"""The checkpoints that agents keep: resuming from them, their copies and limits."""

import os
import random
import re
import shutil
import signal
import warnings
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import zwerm
from harness import ROOT, Cluster, until
from harness.forks import Forks, Script
from harness.mounts import Mount
from harness.waiting import await_random_moment
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    assert_alike,
    flat,
    model,
    together,
    toy_trainers,
)

GOLDEN = ROOT / "tests/golden"


def files(cluster, node="*", pattern="*.checkpoint"):
    return sorted(cluster.folder.glob(f"n{node}/checkpoints/{pattern}"))


def kept(cluster, via=0):
    """By round and kind, the nodes."""
    runs = cluster.zwerm("train", "list", "--all", "--run", cluster.run, via=via)[
        "runs"
    ]
    listed = [each for run in runs for each in run["checkpoints"]]
    return {(each["round"], each["kind"]): each["nodes"] for each in listed}


def interrupted_at(cluster, number, count=2, **options):
    """Members that have gone, and have left a checkpoint of that round on two nodes."""
    members = toy_trainers(cluster, count, checkpoint_every=number, **options)
    together(lambda member: member.train_to(number), members)
    weights = flat(members[0].net)
    together(lambda member: member.train_to(number + 1), members)
    until(lambda: len(kept(cluster).get((number, "periodic"), ())) == 2)
    cluster.leave()
    return weights


@pytest.mark.quick
@pytest.mark.parametrize(
    "mode",
    [{"mode": "gradients"}, {"mode": "diloco", "sync_every": 3}],
    ids=lambda mode: mode["mode"],
)
def test_a_script_resumes_with_no_code_of_its_own_even_on_other_nodes(cluster, mode):
    options = {**mode, "inner": adam, "scheduler": lambda o: StepLR(o, 2, 0.9)}
    weights = interrupted_at(cluster, 4, **options)
    again = [ToyTrainer(cluster, node, timeout=10, **options) for node in (3, 2)]
    for member in again:
        assert member.optimizer.round == 4
        assert torch.equal(flat(member.net), weights)
        assert member.optimizer.steps == 4 * mode.get("sync_every", 1)
        rate = member.optimizer.param_groups[0]["lr"]
        assert rate == pytest.approx(0.01 * 0.9 ** (member.optimizer.steps // 2))
        assert len(member.optimizer.state) == 4
    together(lambda member: member.train_to(6), again)
    assert torch.equal(flat(again[0].net), flat(again[1].net))


def newest_round(cluster):
    return max((int(path.name.split("-")[1]) for path in files(cluster)), default=0)


def send_all(pids, number):
    for pid in pids:
        os.kill(pid, number)


def freeze_if_writing(cluster, pids):
    """Stops the processes if a checkpoint is half written, and says whether it is."""
    if not files(cluster, pattern=".zwerm-*"):
        return False
    send_all(pids, signal.SIGSTOP)
    if files(cluster, pattern=".zwerm-*"):
        return True
    send_all(pids, signal.SIGCONT)
    return False


def test_everything_is_killed_twenty_times_and_the_newest_whole_checkpoint_wins(
    tmp_path,
):
    rng, script = random.Random(1), Script("training.counting_trainer")
    newest = in_mid_write = 0
    with (
        Cluster(tmp_path / "cluster", nodes=3) as cluster,
        Forks(cluster, tmp_path) as forks,
    ):
        for turn in range(21):
            trainers = [forks.start(k, script.train, size=2_000_000) for k in range(3)]

            def first_rounds(trainers=trainers):
                assert all(t.process.is_alive() for t in trainers), trainers[0].output()
                found = [re.search(r"round (\d+)\n", t.output()) for t in trainers]
                return all(found) and min(int(each[1]) for each in found)

            assert until(first_rounds) == newest + 1
            if turn == 20:
                break
            pids = [*map(cluster.pid, range(3)), *(t.process.pid for t in trainers)]
            if turn % 2 == 0:
                until(lambda before=newest: newest_round(cluster) > before)
            await_random_moment(rng, within=0.5)
            if turn % 2:
                until(partial(freeze_if_writing, cluster, pids))
            send_all(pids, signal.SIGSTOP)
            for node, trainer in enumerate(trainers):
                cluster.kill(node)
                trainer.kill()
            in_mid_write += bool(files(cluster, pattern=".zwerm-*"))
            newest = newest_round(cluster)
            cluster.revive()
    assert in_mid_write >= 3
    assert newest >= 10


def test_a_run_resumes_without_the_node_that_wrote_its_checkpoint(own_cluster):
    weights = interrupted_at(own_cluster, 3, count=3)
    assert kept(own_cluster) == {(3, "periodic"): ["n0", "n1"]}
    own_cluster.kill(0)
    until(lambda: kept(own_cluster, via=1) == {(3, "periodic"): ["n1", "n2"]})
    again = [ToyTrainer(own_cluster, node, timeout=10) for node in (1, 2)]
    assert torch.equal(flat(again[1].net), weights)
    together(lambda member: member.train_to(4), again)


def test_of_two_newcomers_that_are_cut_from_each_other_one_resumes(make_hosts):
    hosts = make_hosts(nodes=4)
    interrupted_at(hosts, 3)
    hosts.cut([2], [3])
    hosts.cut([3], [2])
    with pytest.warns(RuntimeWarning, match="resumes"):
        newcomers = [ToyTrainer(hosts, node, min_members=1) for node in (2, 3)]
    with Background(newcomers) as training:
        until(lambda: max(len(member.rounds) for member in newcomers) > 100)
        assert not all(member.rounds for member in newcomers)
        hosts.heal()
        training.round_of(newcomers)
    assert_alike(newcomers)


def test_a_damaged_checkpoint_is_passed_over_for_its_copy_and_made_again(own_cluster):
    weights = interrupted_at(own_cluster, 3)
    [path] = files(own_cluster, 0)
    sound = path.read_bytes()
    path.write_bytes(bytes([sound[0] ^ 1]) + sound[1:])
    assert torch.equal(flat(ToyTrainer(own_cluster, 0, net=model(5)).net), weights)
    failures = until(lambda: own_cluster.events("checkpoint_failed"))
    assert "does not match its hash" in failures[0]
    until(lambda: len(files(own_cluster)) >= 2)
    assert all(copy.read_bytes() == sound for copy in files(own_cluster))


def test_with_every_copy_damaged_the_one_before_is_taken(own_cluster):
    members = toy_trainers(own_cluster, 2, checkpoint_every=2)
    for number in (2, 4):
        together(lambda member, last=number + 1: member.train_to(last), members)
        until(lambda n=number: len(kept(own_cluster).get((n, "periodic"), ())) == 2)
    own_cluster.leave()
    for path in files(own_cluster, pattern="*-4-*"):
        with path.open("r+b") as file:
            file.write(b"damage")
    with pytest.warns(RuntimeWarning, match="resumes from .* round 2"):
        assert ToyTrainer(own_cluster, 0).optimizer.round == 2
    assert own_cluster.findings("checkpoint_failed")


def test_a_node_keeps_two_of_a_run_and_then_only_the_final_one(own_cluster):
    members = toy_trainers(own_cluster, 2, checkpoint_every=2)
    for number in (2, 4, 6):
        together(lambda member, last=number + 1: member.train_to(last), members)
        until(lambda n=number: len(kept(own_cluster).get((n, "periodic"), ())) == 2)
    until(lambda: list(kept(own_cluster)) == [(4, "periodic"), (6, "periodic")])
    together(lambda member: member.optimizer.close(), members)
    assert len(files(own_cluster, pattern="*-final.*")) == 2, "before close() returns"
    until(lambda: kept(own_cluster) == {(7, "final"): ["n0", "n1"]})
    assert len(files(own_cluster)) == 2


def test_a_node_keeps_those_of_sixteen_runs(tmp_path):
    with Cluster(tmp_path, nodes=1) as cluster:
        for count in range(1, 18):
            assert not cluster.events("checkpoints_deleted")
            cluster.run = f"run {count}"
            with (member := ToyTrainer(cluster, 0, min_members=1)).optimizer:
                member.step()
        [text] = until(lambda: cluster.events("checkpoints_deleted"))
        assert text.startswith("run run 1:")
        assert len(files(cluster)) == 16


def test_a_node_remembers_thirty_two_runs(tmp_path):
    with Cluster(tmp_path, nodes=1) as cluster:
        for count in range(1, 34):
            cluster.run = str(count)
            member = ToyTrainer(cluster, 0, min_members=1, checkpoint_every=False)
            with member.optimizer:
                member.step()
        runs = cluster.zwerm("train", "list", "--all")["runs"]
        assert sorted(int(run["name"]) for run in runs if run["round"]) == [
            *range(2, 34)
        ]


def test_a_timed_checkpoint_comes_without_a_script_asking(cluster):
    members = toy_trainers(cluster, 2, checkpoint_every="300ms")
    with Background(members):
        first = min(until(lambda: kept(cluster)))
        until(lambda: len({key for key in kept(cluster) if key > first}) == 2)


@pytest.mark.parametrize(
    ("every", "resumed"), [(None, 0), ("30m", 3), (False, 0)], ids=str
)
def test_a_run_that_has_ended_goes_on_only_if_checkpoints_are_asked_for(
    cluster, every, resumed
):
    with (first := ToyTrainer(cluster, 0, min_members=1)).optimizer:
        first.train_to(3)
    again = ToyTrainer(cluster, 1, min_members=1, checkpoint_every=every)
    assert again.optimizer.round == resumed
    with warnings.catch_warnings(record=True) as caught:
        again.step()
    assert again.optimizer.round == resumed + 1
    assert ("started anew" in str([w.message for w in caught])) == (every is None)
    until(lambda: list(kept(cluster)) == [(3, "final" if resumed else "set_aside")])


def test_a_checkpoint_of_another_model_says_how_to_start_afresh(cluster):
    interrupted_at(cluster, 2)
    with pytest.raises(zwerm.InvalidArgument, match=r"(?s)not fit.*zwerm train forget"):
        ToyTrainer(cluster, 0, net=model(0, ballast=5))
    assert "--yes" in cluster.text("train", "forget", cluster.run, status=2)
    until(lambda: not cluster.members())
    cluster.zwerm("train", "forget", cluster.run, "--yes")
    until(lambda: not kept(cluster))
    fresh = ToyTrainer(cluster, 0, net=model(0, ballast=5), min_members=1)
    fresh.step()
    assert fresh.optimizer.round == 1
    assert "still has members" in cluster.text("train", "forget", cluster.run, status=1)


def test_a_full_disk_is_a_finding_and_training_goes_on(tmp_path):
    with Mount("tmpfs", tmp_path / "disk", "size=1m") as disk:
        settings = [f"checkpoints.dir={tmp_path / 'disk'}"]
        cluster = Cluster(tmp_path / "cluster", nodes=1, settings=settings)
        cluster.enter = disk.enter
        with cluster:
            net = model(0, ballast=500_000)
            member = ToyTrainer(cluster, 0, net=net, min_members=1, checkpoint_every=1)
            member.train_to(3)
            [finding] = until(lambda: cluster.findings("checkpoint_failed"))
            assert "has less than" in finding["text"]
            with pytest.warns(RuntimeWarning, match="final checkpoint.*less than"):
                member.optimizer.close()


@pytest.mark.quick
def test_the_first_format_of_kept_checkpoints_opens_whole(tmp_path):
    with Cluster(tmp_path, nodes=1) as cluster:
        cluster.kill(0)
        shutil.copytree(GOLDEN / "kept-1", tmp_path / "n0", dirs_exist_ok=True)
        cluster.revive()
        [run] = cluster.zwerm("train", "list", "--all")["runs"]
        assert (run["name"], run["round"], run["state"]) == ("test", 4, "ended")
        assert run["loss"] > 0
        options = {"mode": "diloco", "sync_every": 2, "min_members": 1}
        member = ToyTrainer(
            cluster, 0, adam, model(3), checkpoint_every="1h", **options
        )
        assert (member.optimizer.round, member.optimizer.total_samples) == (4, 64)
        member.train_to(5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"checkpoint_every": 0}, "checkpoint_every is 0"),
        ({"checkpoint_every": True}, "checkpoint_every"),
        ({"checkpoint_every": "often"}, "a time is written like"),
        ({"checkpoint_every": 1, "mode": "gossip"}, "no use for checkpoint_every"),
    ],
)
def test_a_wrong_checkpoint_every_is_named(cluster, options, words):
    with pytest.raises(zwerm.InvalidArgument, match=words):
        ToyTrainer(cluster, 0, **options)
