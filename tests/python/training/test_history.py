"""A run has one history: through splits, restarts and stray checkpoints."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import zwerm
from averaging.steps import average
from harness import LIMIT, until
from training.toy import (
    Background,
    ToyTrainer,
    assert_alike,
    flat,
    model,
    together,
    toy_trainers,
)


def split(hosts, one, other):
    hosts.cut(one, other)
    hosts.cut(other, one)


def waits(cluster, node):
    steps = cluster.zwerm("step", "list", "--run", cluster.run, via=node)["steps"]
    return [step["wait"] for step in steps if step["node"] == f"n{node}"]


def lacks_quorum(cluster, node):
    return any(wait["kind"] == "quorum" for wait in waits(cluster, node))


def checkpoints_at(cluster, rounds):
    """Of a run of as many members, each from its own round. The run is interrupted."""
    members, saved = toy_trainers(cluster, len(rounds)), {}
    for number in sorted(set(rounds)):
        together(lambda member, last=number: member.train_to(last), members)
        saved[number] = [member.checkpoint() for member in members]
    weights = flat(members[0].net)
    cluster.leave()
    return [saved[number][k] for k, number in enumerate(rounds)], weights


def resume(cluster, node, saved):
    member = ToyTrainer(cluster, node)
    member.optimizer.load_state_dict(saved)
    return member


def history_of_another_run(cluster, rounds):
    name, cluster.run = cluster.run, cluster.run[-90:] + " other"
    other = ToyTrainer(cluster, 3, min_members=1)
    other.train_to(rounds)
    cluster.run = name
    saved = other.checkpoint()
    other.optimizer.close(wait=False)
    return saved


@pytest.fixture
def patient_donors(monkeypatch):
    """The members wait for a joiner's download, and so cannot finish before it asks."""
    monkeypatch.setattr("zwerm._training.state_fetch._QUICK_DOWNLOAD_SECONDS", LIMIT)


@pytest.mark.usefixtures("patient_donors")
@pytest.mark.parametrize("quorum", ["majority", "any"])
@pytest.mark.parametrize("has_identity", [True, False])
def test_a_checkpoint_of_another_run_is_refused(cluster, quorum, has_identity):
    stray = history_of_another_run(cluster, 200)
    if not has_identity:
        del stray["zwerm"]["history"]
    members = toy_trainers(cluster, 2, quorum=quorum)
    together(lambda member: member.train_to(40), members)
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(ToyTrainer, cluster, 2, quorum=quorum)
        until(lambda: len(cluster.members()) == 3)
        going_on = [pool.submit(member.train_to, 45) for member in members]
        joiner = joining.result()
        number, weights = joiner.optimizer.round, flat(joiner.net)
        with pytest.raises(zwerm.InvalidArgument, match=r"round 200.*another history"):
            joiner.optimizer.load_state_dict(stray)
        assert joiner.optimizer.round == number
        assert torch.equal(flat(joiner.net), weights)
        joiner.train_to(45)
        assert not any(each.result() for each in going_on)
    assert [member.optimizer.round for member in (*members, joiner)] == [45] * 3
    assert_alike([*members, joiner])


def test_a_copy_of_the_run_under_another_name_is_another_history(cluster):
    members = toy_trainers(cluster, 2)
    together(lambda member: member.train_to(3), members)
    name, cluster.run = cluster.run, cluster.run[-90:] + " copy"
    fork = ToyTrainer(cluster, 3, min_members=1, timeout=6)
    fork.optimizer.load_state_dict(members[0].checkpoint())
    fork.train_to(9)
    with pytest.raises(zwerm.InvalidArgument, match=f"another history.*{name[-20:]}"):
        members[1].optimizer.load_state_dict(fork.checkpoint())


@pytest.mark.parametrize("is_renamed", [False, True], ids=["same name", "new name"])
def test_a_restart_waits_for_the_member_that_has_the_newest_checkpoint(
    cluster, is_renamed
):
    saved, newest = checkpoints_at(cluster, [10, 10, 30])
    cluster.run += " again" * is_renamed
    members = [resume(cluster, node, saved[node]) for node in range(2)]
    with ThreadPoolExecutor() as pool:
        early = [pool.submit(member.train_to, 31) for member in members]
        until(lambda: "n2 to start again" in str(waits(cluster, 0)))
        members.append(resume(cluster, 2, saved[2]))
        members[2].train_to(31)
        assert not any(each.result() for each in early)
    assert sorted(members[0].rounds) == [30, 31]
    assert torch.equal(members[0].rounds[30][1][: len(newest)], newest)
    assert_alike(members)


@pytest.mark.usefixtures("patient_donors")
def test_a_newer_checkpoint_that_comes_too_late_is_refused_or_set_aside(cluster):
    saved, _ = checkpoints_at(cluster, [10, 10, 30])
    # The wait for n2 is half of what their timeout leaves.
    members = [ToyTrainer(cluster, node, timeout=12) for node in range(2)]
    for member in members:
        member.optimizer.load_state_dict(saved[0])
    together(lambda member: member.train_to(12), members)
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(ToyTrainer, cluster, 2)
        until(lambda: len(cluster.members()) == 3)
        going_on = [pool.submit(member.train_to, 14) for member in members]
        late = joining.result()
        with pytest.raises(zwerm.InvalidArgument, match=r"round 30.*gone on"):
            late.optimizer.load_state_dict(saved[2])
        late.train_to(14)
        assert not any(each.result() for each in going_on)
    together(lambda member: member.train_to(40), [*members, late])
    with Background(members) as training:
        with pytest.warns(RuntimeWarning, match="round 30.*set aside"):
            late.optimizer.load_state_dict(saved[2])
        assert late.optimizer.round >= 40
        training.add(late)
        training.round_of([*members, late])
    [finding] = until(lambda: cluster.findings("state_set_aside"))
    assert "round 30" in finding["text"]
    cluster.zwerm("train", "forget", cluster.run, "--set-aside", "--yes")
    until(lambda: not cluster.findings("state_set_aside"))


@pytest.mark.parametrize(
    "mode",
    [{"mode": "gradients"}, {"mode": "diloco", "sync_every": 3}],
    ids=lambda mode: mode["mode"],
)
def test_one_side_of_an_even_split_goes_on_and_all_end_with_the_same_bits(
    make_hosts, mode
):
    hosts = make_hosts()
    members = toy_trainers(hosts, min_members=None, **mode)
    with (
        warnings.catch_warnings(record=True) as caught,
        Background(members) as training,
    ):
        training.round_of(members)
        split(hosts, [0, 1], [2, 3])
        training.round_of(members[:2])
        until(lambda: lacks_quorum(hosts, 2) and lacks_quorum(hosts, 3))
        [finding] = until(lambda: hosts.findings("no_quorum", via=2))
        assert "without n0 and n1" in finding["text"]
        apart = training.round_of(members[:2])
        hosts.heal()
        training.round_of(members)
    assert not [each for each in caught if "set aside" in str(each.message)]
    assert all(names != ["n2", "n3"] for m in members for names, _ in m.rounds.values())
    assert max(members[2].rounds) > apart
    assert_alike(members)
    last = max(members[0].rounds)
    assert set(range(1, last + 1)) <= members[0].rounds.keys(), "it never went back"


def test_the_side_that_waits_can_be_released_and_the_other_is_then_set_aside(
    make_hosts, tmp_path
):
    hosts = make_hosts(nodes=3)
    members = toy_trainers(hosts, 3, min_members=None)
    # Both sides count the same round numbers, so n1 may see a number twice.
    weights_apart = {}

    @members[1].optimizer.on_round
    def record(number):
        if members[1].optimizer.members == ["n1", "n2"]:
            weights_apart[number] = flat(members[1].net)

    with Background(members) as training:
        training.round_of(members)
        split(hosts, [0], [1, 2])
        training.round_of(members[1:])
        [finding] = until(lambda: hosts.findings("no_quorum", via=0))
        evict = ["evict", "--run", hosts.run, "n1", "n2"]
        assert evict in [action["command"] for action in finding["actions"]]
        assert "set aside" in hosts.text(*evict, status=2)
        hosts.zwerm(*evict, "--yes")
        training.round_of(members[:1])

        def heal_and_train():
            hosts.heal()
            return training.round_of(members)

        # The warning may come before the last link is open again.
        with pytest.warns(RuntimeWarning, match="set aside"):
            since = heal_and_train()
        until(lambda: hosts.findings("state_set_aside"))
    assert all(
        torch.equal(m.rounds[since][1], members[0].rounds[since][1]) for m in members
    )
    assert set(range(1, since)) <= members[0].rounds.keys()
    saved = hosts.zwerm("train", "save", hosts.run, tmp_path / "lost", "--set-aside")
    lost = model(9)
    lost.load_state_dict(load_file(tmp_path / "lost/model.safetensors"))
    assert torch.equal(flat(lost), weights_apart[saved["round"]])


def test_a_run_shrinks_to_one_whichever_members_die(own_cluster):
    members = toy_trainers(own_cluster, min_members=None)
    with Background(members) as training:
        training.round_of(members)
        own_cluster.kill(3)
        training.leave(members[3])
        training.round_of(members[:3])
        # The first breaks ties, so the others need to know that it has gone.
        training.leave(members[0])
        training.round_of(members[1:3])
        training.leave(members[1])
        training.round_of(members[2:3])


def test_a_member_that_is_restarted_in_a_split_does_not_tip_it(make_hosts):
    hosts = make_hosts(nodes=3)
    members = toy_trainers(hosts, 3, min_members=None)
    with Background(members) as training:
        training.round_of(members)
        split(hosts, [0, 1], [2])
        training.round_of(members[:2])
        hosts.kill(1)
        training.leave(members[1])
        training.round_of(members[:1])
        hosts.heal()
        split(hosts, [0], [1, 2])
        hosts.start_agents()
        until(lambda: len(hosts.events("agent_started")) == 4)
        training.add(heir := ToyTrainer(hosts, 1))
        until(lambda: lacks_quorum(hosts, 1) and lacks_quorum(hosts, 2))
        training.round_of(members[:1])
        hosts.heal()
        training.round_of([members[0], heir, members[2]])
    assert_alike([members[0], heir, members[2]])


def test_an_averager_that_has_missed_rounds_is_behind(own_cluster):
    arrays = [[np.ones(4, np.float32)] for _ in range(3)]
    averagers = own_cluster.attach(arrays)
    average(averagers)
    assert not any(averager.behind for averager in averagers)
    own_cluster.kill(2)
    for _ in range(200):
        average(averagers[:2])
    own_cluster.revive()
    until(lambda: averagers[2].behind)
    assert not averagers[0].behind
    until(lambda: len(own_cluster.members()) == 3)
    average(averagers)
    assert not averagers[2].behind
