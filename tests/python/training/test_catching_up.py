"""Joiners, members that drift or fall behind, partitions, and checkpoints."""

import json
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import zwerm
from harness import ROOT, until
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
from zwerm._training import snapshot
from zwerm._training.digest import digest
from zwerm._training.rounds import RoundMetadata

MODES = [{"mode": "gradients"}, {"mode": "diloco", "sync_every": 3}]
each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode["mode"])
GOLDEN = ROOT / "tests/golden"


@pytest.mark.quick
@each_mode
@pytest.mark.parametrize("node", [0, 3], ids=["beside a donor", "elsewhere"])
def test_a_joiner_takes_on_the_whole_state(cluster, mode, node):
    options = {**mode, "inner": adam, "scheduler": lambda o: StepLR(o, 2, 0.99)}
    members = toy_trainers(cluster, 2, **options)
    with Background(members) as training:
        for _ in range(2):
            training.round_of(members)
        joiner = ToyTrainer(cluster, node, net=model(9), **options)
        assert joiner.optimizer.round >= 1
        assert joiner.optimizer.param_groups[0]["lr"] < 0.01
        assert len(joiner.optimizer.state) == 4
        training.add(joiner)
        for _ in range(3):
            training.round_of([*members, joiner])
    assert_alike([*members, joiner])
    loads = [text for text in cluster.events("state_loaded") if cluster.run in text]
    assert len(loads) == 2, "n1 at the start, and the joiner once"


def test_the_others_go_on_while_a_joiner_loads_and_a_dead_donor_costs_little(
    make_hosts,
):
    hosts = make_hosts()

    def member(node):
        """Adam's state makes a snapshot 3 times a round."""
        net = model(0, ballast=1_000_000)
        return ToyTrainer(hosts, node, adam, net, bandwidth="1Gbit")

    members = [member(node) for node in range(3)]
    hosts.shape(3, "40mbit")

    def loading():
        run = hosts.training(via=1)["runs"][0]
        loads = [m["loading"] for m in run["members"] if m["catching_up"]]
        return next((x for x in loads if x and x["bytes"] > 4e6), None)

    with Background(members, pause=0.3) as training, ThreadPoolExecutor() as pool:
        first = training.round_of(members)
        joining = pool.submit(member, 3)
        load = until(loading, "the joiner to load a third")
        assert 12e6 < load["total"] < 12.1e6
        (finding,) = hosts.findings("catching_up", via=1)
        assert re.search(r"n3 is catching up.*% loaded from n[012]", finding["text"])
        donor = members.pop(int(load["from"][0][1]))
        hosts.kill(donor.node)
        training.leave(donor)
        joiner = joining.result()
        assert joiner.optimizer.round >= first + 2, "rounds went on, and were replayed"
        training.add(joiner)
        training.round_of([*members, joiner])
    assert_alike([*members, joiner])
    assert len(hosts.events("donor_lost")) == 1
    assert len(hosts.events("state_loaded")) == 1


def test_a_second_donor_sends_only_what_the_first_did_not(make_hosts):
    hosts = make_hosts(nodes=3)
    nets = [model(seed, ballast=5_000_000) for seed in (0, 0, 1)]
    for node in range(2):
        ToyTrainer(hosts, node, net=nets[node])
    hosts.shape(2, "50mbit")

    def donor():
        members = hosts.training(via=2)["runs"][0]["members"]
        loads = [member["loading"] for member in members if member["loading"]]
        return next((x["from"][0] for x in loads if x["bytes"] > 8e6), None)

    with ThreadPoolExecutor() as pool:
        joining = pool.submit(ToyTrainer, hosts, 2, net=nets[2])
        hosts.signal(int(until(donor)[1]), signal.SIGSTOP)
        joining.result()
    assert torch.equal(flat(nets[2]), flat(nets[0]))
    (text,) = until(lambda: hosts.events("state_loaded"))
    assert 20 <= float(re.search(r"receiving ([\d.]+) MB", text)[1]) < 22, text
    assert "silent" in hosts.events("donor_lost")[0]


def test_a_member_that_has_drifted_is_reloaded_even_if_it_is_the_senior(cluster):
    members = toy_trainers(cluster, 3)
    together(lambda member: member.train_to(2), members)
    members[0].net[0].bias.data[0] += 1e-6
    together(lambda member: member.train_to(6), members)
    assert_alike(members, since=4)
    assert_alike(members[1:])
    assert [member.steps for member in members] == [7, 6, 6]


@pytest.mark.parametrize("sync_every", [1, 3])
def test_a_member_that_always_drifts_is_repaired_in_every_round_and_loses_no_batch(
    cluster, sync_every
):
    members = toy_trainers(cluster, 2, sync_every=sync_every)
    gaps = []

    def nudge(*_):
        members[1].net[0].bias.data.add_(1e-3)

    members[1].optimizer.register_step_post_hook(nudge)
    with pytest.warns(RuntimeWarning, match="keep drifting"):
        together(lambda member: member.train_to(20), members)
    for number in range(4, 21):
        ours, theirs = (member.rounds[number][1] for member in members)
        gaps.append((ours - theirs).abs().max().item())
    assert gaps == pytest.approx([1e-3] * 17, rel=0.01), "one round's, never two"
    before = [member.steps for member in members], members[0].optimizer.total_samples
    together(lambda member: member.train_to(25), members)
    assert [m.steps - 5 * sync_every for m in members] == before[0]
    assert members[0].optimizer.total_samples == before[1] + 5 * sync_every * 16


@each_mode
def test_a_member_whose_agent_was_down_catches_up(own_cluster, mode):
    members = toy_trainers(own_cluster, 3, min_members=2, **mode)
    with Background(members) as training:
        training.round_of(members)
        own_cluster.kill(0)
        training.round_of(members[1:])
        own_cluster.revive()
        since = training.round_of(members)
    assert_alike(members, since)


@each_mode
def test_after_everything_is_killed_the_newest_checkpoint_wins(
    own_cluster, mode, tmp_path
):
    script = f"""
        import torch
        from pathlib import Path
        from training.toy import adam, backward, batch, model
        k = int(os.environ["ZWERM_AGENT"][-12])
        net = model(k)
        optimizer = zwerm.Optimizer(adam(net), RUN, min_members=3, **{mode})

        @optimizer.on_round
        def save(number):
            if number == [2, 5, 3][k]:
                torch.save(optimizer.state_dict(), f"{tmp_path}/{{k}}.pt")
            if number == 6:
                print(flush=True)

        while True:
            backward(net, batch(k, optimizer.round))
            optimizer.step()
    """
    scripts = [own_cluster.script(k, script) for k in range(3)]
    assert all(script.stdout.readline() for script in scripts)
    for node in range(4):
        own_cluster.kill(node)
    own_cluster.leave()
    own_cluster.revive()

    saved = [torch.load(tmp_path / f"{k}.pt", weights_only=True) for k in range(3)]
    members = []
    for k in range(3):
        members.append(ToyTrainer(own_cluster, k, adam, model(10 + k), **mode))
        members[k].optimizer.load_state_dict(saved[k])
    newest = torch.cat([p.flatten() for p in saved[1]["zwerm"]["shared"]])
    assert torch.equal(flat(members[2].net), newest)
    together(lambda member: member.train_to(8), members)
    assert torch.equal(members[0].rounds[5][1][: len(newest)], newest)
    assert all(min(member.rounds) >= 5 for member in members)
    assert members[0].rounds[8][0] == ["n0", "n1", "n2"]
    assert_alike(members)


@pytest.mark.quick
@each_mode
def test_resuming_gives_the_bits_of_a_run_that_never_stopped(cluster, mode):
    options = {**mode, "inner": adam, "scheduler": lambda o: StepLR(o, 2, 0.9)}
    members = toy_trainers(cluster, 2, **options)
    together(lambda member: [member.step() for _ in range(7)], members)
    saved = [member.checkpoint() for member in members]
    together(lambda member: [member.step() for _ in range(8)], members)
    cluster.leave()

    cluster.run = cluster.run[-90:] + " again"
    again = toy_trainers(cluster, 2, **options)
    for member, own in zip(again, saved, strict=True):
        member.optimizer.load_state_dict(own)
        member.steps = 7
    together(lambda member: [member.step() for _ in range(8)], again)
    assert torch.equal(flat(again[1].net), flat(members[1].net))
    assert again[1].optimizer.total_samples == members[1].optimizer.total_samples


@pytest.mark.parametrize("saved_at", [8, 10], ids=["at a round", "in mid-period"])
def test_members_that_resume_one_after_the_other_keep_their_rounds(cluster, saved_at):
    """The later one has the other's state first, as a joiner, and is slower."""
    options = {"mode": "diloco", "sync_every": 4, "inner": adam, "min_members": 2}
    members = toy_trainers(cluster, 2, **options)
    together(lambda member: [member.step() for _ in range(saved_at)], members)
    saved = [member.checkpoint() for member in members]
    together(lambda member: member.train_to(4), members)
    cluster.leave()

    cluster.run = cluster.run[-90:] + " again"
    again = []
    for node, own in enumerate(saved):
        again.append(ToyTrainer(cluster, node, **options))
        again[node].optimizer.load_state_dict(own)
        again[node].steps = saved_at
    with ThreadPoolExecutor() as pool:
        ahead = pool.submit(again[0].train_to, 4)
        until(lambda: any(step["loaded"] for step in cluster.steps()))
        again[1].train_to(4, pause=0.05)
        ahead.result()
    assert [member.steps for member in again] == [16, 16]
    assert torch.equal(flat(again[1].net), flat(members[1].net))


@pytest.mark.quick
def test_the_first_format_of_checkpoints_opens_whole(cluster):
    saved = torch.load(GOLDEN / "optimizer-1.pt", weights_only=True)
    options = {"mode": "diloco", "sync_every": 3, "min_members": 1}
    member = ToyTrainer(
        cluster, 0, adam, scheduler=lambda o: StepLR(o, 2, 0.9), **options
    )
    member.optimizer.load_state_dict(saved)
    again = member.optimizer.state_dict()
    assert again["zwerm"].keys() >= saved["zwerm"].keys()
    for key, value in saved["zwerm"].items():
        if key in ("shared", "momentum", "own"):
            torch.testing.assert_close(again["zwerm"][key], value, rtol=0, atol=0)
        elif key != "version":
            assert again["zwerm"][key] == value
    assert (saved["zwerm"]["version"], member.optimizer.steps) == (1, 7)
    torch.testing.assert_close(again["state"], saved["state"], rtol=0, atol=0)
    member.step()
    member.step()
    assert member.optimizer.round == 3


@each_mode
def test_a_joiners_old_weights_and_checkpoint_do_not_undo_the_run(cluster, mode):
    first = ToyTrainer(cluster, 0, min_members=1, **mode)
    first.train_to(1)
    old = first.checkpoint()
    with Background([first]) as training:
        training.round_of([first])
        joiner = ToyTrainer(cluster, 1, min_members=1, **mode)
    number, weights = joiner.optimizer.round, flat(joiner.net)
    joiner.optimizer.load_state_dict(joiner.checkpoint())
    joiner.optimizer.load_state_dict(old)
    joiner.net.load_state_dict(model(0).state_dict())
    with pytest.warns(RuntimeWarning, match="set back"):
        joiner.step()
    assert joiner.optimizer.round >= number > 1
    assert torch.equal(flat(joiner.net), weights)


def test_a_script_that_clamps_after_each_step_can_be_joined(cluster):
    def train(member, last_round):
        while member.optimizer.round < last_round:
            member.step()
            member.net[0].weight.data.clamp_(-0.1, 0.1)

    members = toy_trainers(cluster, 2)
    together(lambda member: train(member, 100), members)
    members[1].optimizer.close(wait=False)
    with ThreadPoolExecutor() as pool:
        going_on = pool.submit(train, members[0], 103)
        joiner = ToyTrainer(cluster, 2, min_members=2)
        train(joiner, 103)
        going_on.result()
    assert joiner.steps == 3


def test_a_state_that_cannot_be_given_is_the_joiners_error_alone(cluster):
    member = ToyTrainer(cluster, 0, min_members=1)
    member.step()
    member.optimizer.state[member.net[0].bias]["projector"] = object()
    words = r"n0 cannot give its state.* object"
    with Background([member]) as training:
        with (
            pytest.warns(RuntimeWarning, match=words),
            pytest.raises(zwerm.Error, match=words),
        ):
            ToyTrainer(cluster, 1)
        training.round_of([member])


def test_a_sync_has_its_round_after_catching_up(cluster):
    members = toy_trainers(cluster, 2, mode="local", sync_every=9)
    members[1].net.load_state_dict(model(5).state_dict())
    together(lambda member: (member.step(), member.optimizer.sync()), members)
    assert [member.optimizer.round for member in members] == [1, 1]
    assert_alike(members)


@each_mode
def test_without_a_quorum_both_sides_of_a_split_go_on_and_end_alike(make_hosts, mode):
    hosts = make_hosts()
    members = toy_trainers(hosts, min_members=2, quorum="any", **mode)
    with Background(members) as training:
        training.round_of(members)
        hosts.cut([0, 1], [2, 3])
        hosts.cut([2, 3], [0, 1])
        for side in (members[:2], members[2:]):
            training.round_of(side)
        hosts.heal()
        since = training.round_of(members)
        training.round_of(members)
    assert_alike(members, since)


def test_a_joiner_says_whom_it_waited_for(cluster):
    members = toy_trainers(cluster, 2)
    together(ToyTrainer.step, members)
    with pytest.raises(zwerm.Timeout, match=r"n2 could not catch up.* from n0 or n1"):
        ToyTrainer(cluster, 2, timeout=4)
    together(ToyTrainer.step, members)
    assert members[0].optimizer.round == 2


@pytest.mark.quick
def test_what_members_give_one_another_is_read_as_it_was():
    golden = json.loads((GOLDEN / "training.json").read_text())
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes.fromhex(golden["snapshot"]))
        tree = snapshot.read(file.fileno())
    assert (tree["w"].dtype, tree["w"].tolist()) == (torch.bfloat16, [[1.5, -2]])
    assert (tree[3], tree["step"].item()) == ([(0.9, None), {2: 2}, "x"], 4)
    metadata = RoundMetadata(
        "n1:1:3", False, 8, 4, 0.5, 7, True, 64, "5", [{"lr": 0.1}]
    )
    assert RoundMetadata.decode("n0", bytes.fromhex(golden["note"])) == metadata
    tensors = [torch.arange(1000.0), torch.arange(5.0).bfloat16()]
    assert digest(tensors) == golden["digest"]
