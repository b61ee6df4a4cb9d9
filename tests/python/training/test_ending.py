"""Closing: a last round, and one model on all members."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import zwerm
from harness import until
from harness.waiting import simulate_compute
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    flat,
    model,
    together,
    toy_trainers,
)

MODES = [
    {"mode": "gradients"},
    {"mode": "gradients", "target_batch_size": 100},
    {"mode": "local", "sync_every": 4},
    {"mode": "diloco", "sync_every": "5m"},
]


def state_of(cluster):
    listed = cluster.zwerm("train", "list", "--all", "--run", cluster.run)
    return listed["runs"][0]["state"]


@pytest.mark.quick
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: str(list(mode.values())))
def test_members_that_finish_at_different_times_end_with_one_model(cluster, mode):
    members, steps = toy_trainers(cluster, 3, inner=adam, **mode), [3, 8, 21]

    def train(member):
        with member.optimizer:
            for _ in range(steps[member.node]):
                member.step()

    together(train, members)
    assert all(torch.equal(flat(m.net), flat(members[0].net)) for m in members)
    assert not torch.equal(flat(members[0].net), flat(model(0)))
    assert {member.optimizer.total_samples for member in members} == {8 * sum(steps)}
    assert len({member.optimizer.round for member in members}) == 1
    until(lambda: state_of(cluster) == "ended")


def test_closing_adds_no_round_where_there_is_nothing_to_share(cluster):
    members = toy_trainers(cluster, 2)
    together(lambda m: (m.train_to(5), m.optimizer.close()), members)
    assert [member.optimizer.round for member in members] == [5, 5]


def test_a_member_that_has_finished_does_not_set_the_rate_or_take_a_share(cluster):
    members = toy_trainers(cluster, 2, target_batch_size=32)

    def train(member):
        member.train_to([2, 5][member.node])
        if not member.node:
            member.optimizer.param_groups[0]["lr"] = 0
        member.optimizer.close()

    together(train, members)
    rounds = members[1].rounds
    assert not torch.equal(rounds[4][1], rounds[5][1])
    assert members[1].optimizer.total_samples >= 4 * 32


def test_a_member_can_leave_at_once_and_an_error_does(cluster):
    members = toy_trainers(cluster, 3, min_members=None, mode="local", sync_every=1000)
    with Background(members[2:]):
        members[0].step()
        members[0].optimizer.close(wait=False)
        with pytest.raises(KeyError), members[1].optimizer:
            members[1].step()
            raise KeyError
        until(lambda: list(cluster.members()) == ["n2"])
    assert [member.optimizer.round for member in members] == [0, 0, 0]


def test_members_of_one_thread_do_not_wait_for_each_other(cluster):
    members = toy_trainers(cluster, 2, mode="local", sync_every=1000, timeout=None)
    together(lambda member: (member.step(), member.optimizer.sync()), members)
    for member in members:
        member.optimizer.close()
    until(lambda: state_of(cluster) == "ended")


def test_a_timeout_ends_the_wait_for_a_member_that_does_not_finish(cluster):
    other = cluster.script(
        1,
        """
        from training.toy import model, sgd
        net = model(0)
        optimizer = zwerm.Optimizer(sgd(net), RUN, "local", 1000)
        print(flush=True)
        input()
        """,
    )
    other.stdout.readline()
    member = ToyTrainer(cluster, 0, mode="local", sync_every=1000, timeout=1)
    member.step()
    with pytest.warns(RuntimeWarning, match="left before the run's end.*n1"):
        member.optimizer.close()
    with pytest.raises(zwerm.Error, match="closed"):
        member.step()


def test_scripts_that_just_end_hand_over_their_work(cluster, tmp_path):
    script = """
        import torch
        net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(net.weight)
        inner = torch.optim.SGD(net.parameters(), lr=1)
        optimizer = zwerm.Optimizer(inner, RUN, "local", "5m")
        for _ in range({steps}):
            net.weight.grad = -torch.ones(1, 1)
            optimizer.step()
    """
    scripts = [cluster.script(k, script.format(steps=n)) for k, n in enumerate([2, 6])]
    assert [script.wait() for script in scripts] == [0, 0]
    cluster.zwerm("train", "save", cluster.run, tmp_path)
    weight = load_file(tmp_path / "model.safetensors")["weight"]
    assert weight.item() == (2 * 2 + 6 * 6) / 8


def test_a_member_that_is_cut_off_as_it_waits_still_ends_with_the_others(make_hosts):
    hosts = make_hosts(nodes=3)
    members = toy_trainers(hosts, 3, min_members=None)
    together(lambda member: member.train_to(2), members)

    def train(member):
        member.train_to(4 if member.node < 2 else 2)
        while member.node < 2 and member.optimizer.round < last[0]:
            simulate_compute(0.02)
            member.step()
        member.optimizer.close()

    last = [10**9]
    with ThreadPoolExecutor() as pool:
        ends = [pool.submit(train, member) for member in members]
        try:
            until(lambda: members[2].optimizer.round > 4)
            hosts.cut([0, 1], [2])
            hosts.cut([2], [0, 1])
            until(lambda: hosts.findings("no_quorum", via=2))
            assert not ends[2].done()
            hosts.heal()
            until(lambda: len(members[0].optimizer.members) == 3)
        finally:
            last[0] = members[0].optimizer.round + 5
        assert not any(end.result() for end in ends)
    assert all(torch.equal(flat(m.net), flat(members[0].net)) for m in members)


@pytest.mark.parametrize(
    "ending",
    [
        "try: raise KeyError\n        finally: optimizer.close()",
        "with optimizer: sys.exit()",
        "signal.signal(15, lambda *_: sys.exit(0)); os.kill(os.getpid(), 15); input()",
        "net.load_state_dict(torch.nn.Linear(1, 1).state_dict())",
    ],
    ids=["finally", "exit in a block", "SIGTERM", "other weights"],
)
def test_a_script_that_is_cut_short_does_not_end_its_run(cluster, ending):
    script = cluster.script(
        0,
        f"""
        import torch
        net = torch.nn.Linear(1, 1)
        inner = torch.optim.SGD(net.parameters(), lr=1)
        optimizer = zwerm.Optimizer(inner, RUN, "local", 2, model=net, min_members=1)
        for _ in range(3):
            net(torch.ones(1)).backward()
            optimizer.step()
        {ending}
        """,
    )
    script.wait()
    until(lambda: state_of(cluster) != "running")
    [run] = cluster.zwerm("train", "list", "--all", "--run", cluster.run)["runs"]
    assert (run["state"], run["round"]) == ("interrupted", 1)
