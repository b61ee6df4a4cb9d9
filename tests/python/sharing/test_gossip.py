"""The optimizer's gossip mode, and the digits example on a ring."""

import re

import numpy as np
import pytest
import torch

import zwerm
from harness import EXAMPLES, LIMIT, until
from sharing.graphs import KITE, assert_close, d_psgd, ring, set_graph
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    batch,
    flat,
    model,
    sgd,
    together,
)

EXAMPLE = EXAMPLES / "digits.py"


def gossipers(cluster, ranks, **options):
    return [
        ToyTrainer(
            cluster, rank % 4, net=model(rank), mode="gossip", rank=rank, **options
        )
        for rank in ranks
    ]


@pytest.mark.quick
@pytest.mark.parametrize("sync_every", [None, 3])
def test_it_trains_as_one_process_would(cluster, sync_every):
    set_graph(cluster, KITE)
    members = gossipers(cluster, range(6), sync_every=sync_every)
    together(lambda member: member.train_to(8), members)
    expected = d_psgd(KITE, 8, sync_every or 1, lambda k, step: [batch(k % 4, step)])
    assert_close([flat(member.net) for member in members], expected)
    assert list(members[4].rounds) == list(range(1, 9))
    assert members[4].optimizer.members == ["n0#2", "n3"]
    (run,) = cluster.training()["runs"]
    assert (run["round"], len(run["members"])) == (8, 6)
    with Background(members):
        until(lambda: cluster.training()["runs"][0]["loss"])


@pytest.mark.parametrize("codec", ["none", "choco"])
def test_a_joiner_starts_from_a_neighbour_and_does_not_drag_the_run(cluster, codec):
    def still(net):
        return torch.optim.SGD(net.parameters(), lr=0)

    options = {"mode": "gossip", "inner": still, "codec": codec}
    members = [
        ToyTrainer(cluster, k, net=model(0), min_members=3, **options) for k in range(3)
    ]
    together(lambda member: member.train_to(30), members)
    joiner = ToyTrainer(cluster, 3, net=model(99), **options)
    with Background([*members, joiner]):
        until(lambda: len(joiner.optimizer.members) == 3)
    assert min(joiner.rounds) == 31
    assert_close([flat(m.net) for m in [*members, joiner]], flat(model(0)).numpy())


@pytest.mark.quick
def test_a_run_resumes_from_its_checkpoints(cluster):
    set_graph(cluster, ring(3))
    members = gossipers(cluster, range(3), inner=adam)
    together(lambda member: member.train_to(4), members)
    saved = [member.checkpoint() for member in members]
    together(lambda member: member.train_to(7), members)
    cluster.leave()
    resumed = gossipers(cluster, range(3), inner=adam)
    for member, state in zip(resumed, saved, strict=True):
        member.optimizer.load_state_dict(state)
        member.steps = 4
    together(lambda member: member.train_to(7), resumed)
    assert list(resumed[0].rounds) == [5, 6, 7]
    assert_close(
        [flat(m.net) for m in resumed], np.stack([flat(m.net) for m in members])
    )


def test_it_outlasts_its_agent_and_an_operator_can_ask_for_a_round(own_cluster):
    set_graph(own_cluster, ring(3))
    members = gossipers(own_cluster, range(3), sync_every="1h")
    with Background(members):
        for number in (1, 2):
            until(lambda: len(own_cluster.members()) == 3)
            own_cluster.zwerm("allreduce", "--run", own_cluster.run)
            until(lambda n=number: all(n in member.rounds for member in members))
            own_cluster.kill(1)
            steps = members[1].steps
            until(lambda steps=steps: members[1].steps > steps + 3)
            own_cluster.revive()
    assert members[1].rounds[2][0] == ["n0", "n1", "n2"]


def test_arguments_of_the_other_modes_are_refused(cluster):
    cases = [
        ({"mode": "gossip", "client": True}, "no use for client"),
        ({"mode": "gossip", "quorum": "majority"}, "no use for quorum"),
        ({"mode": "gossip", "outer_lr": 0.5}, "diloco"),
        ({"mode": "local", "rank": 0}, "mode 'gossip'"),
        ({"mode": "local", "codec": "choco"}, "no codec"),
    ]
    for options, words in cases:
        with pytest.raises(zwerm.InvalidArgument, match=words):
            cluster.optimizer(0, sgd(model(0)), **options)


def test_on_the_digits_gossip_and_choco_come_close_to_all_reduce(cluster):
    """Each shard lacks most of the digits."""

    def learn(*arguments):
        scripts = [
            cluster.spawn(k, EXAMPLE, "--shard", str(k), *arguments) for k in range(4)
        ]
        lines = [s.communicate(timeout=5 * LIMIT)[0].splitlines()[-1] for s in scripts]
        sent = sum(int(n) for line in lines for n in re.findall(r"sent (\d+)", line))
        return [100 * float(line.split()[-1]) for line in lines], sent

    (exact, _), (gossip, whole), (choco, less) = (
        learn(),
        learn("--gossip"),
        learn("--gossip", "choco"),
    )
    print(f"all-reduce {exact}, gossip {gossip}, CHOCO {choco} on {less / whole:.3f}")
    assert EXAMPLE.read_text().count("# zwerm\n") <= 5
    assert len(set(exact)) == 1 and exact[0] > 94
    assert min(gossip) >= exact[0] - 1
    assert min(choco) >= exact[0] - 2 and 0 < less <= whole / 5
