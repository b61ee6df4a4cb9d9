"""The optimizer's modes, each against a plain statement of its rule in one process."""

import copy
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, ReduceLROnPlateau

import zwerm
from harness import until
from harness.waiting import simulate_compute
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    assert_alike,
    assert_near,
    backward,
    batch,
    by_local_steps,
    flat,
    model,
    sgd,
    together,
    toy_trainers,
)

SIZES = [3, 8, 17, 32]


@pytest.mark.quick
def test_gradients_of_unequal_batches_are_those_of_the_whole_batch(cluster):
    members = toy_trainers(cluster)
    together(lambda m: [m.step(SIZES[m.node]) for _ in range(20)], members)

    reference = model(0)
    optimizer = sgd(reference)
    for step in range(20):
        backward(reference, *(batch(k, step, SIZES[k]) for k in range(4)))
        optimizer.step()
    assert_near(members, reference)
    assert members[3].optimizer.round == 20
    assert members[3].optimizer.total_samples == 20 * sum(SIZES)


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["diloco", "local"])
def test_local_steps_follow_their_rule(cluster, mode):
    members = toy_trainers(cluster, mode=mode, sync_every=5, inner=adam)
    together(lambda m: [m.step(SIZES[m.node]) for _ in range(20)], members)
    assert_near(members, by_local_steps(mode, SIZES, 20, 5))


@pytest.mark.quick
@pytest.mark.parametrize("is_handed_over", [False, True])
def test_schedules_and_clipping_act_on_the_common_step(cluster, is_handed_over):
    def schedule(optimizer):
        return MultiStepLR(optimizer, [3, 6], 0.5)

    given = {"scheduler": schedule} if is_handed_over else {}
    members = toy_trainers(cluster, 2, max_grad_norm=0.1, **given)

    def train(member):
        own = None if is_handed_over else schedule(member.optimizer)
        for _ in range(10):
            member.step()
            own and own.step()

    together(train, members)
    reference = model(0)
    optimizer = sgd(reference)
    scheduler = schedule(optimizer)
    for step in range(10):
        backward(reference, batch(0, step), batch(1, step))
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1) > 0.1
        optimizer.step()
        scheduler.step()
    assert_near(members, reference)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_members_whose_schedules_differ_take_the_same_step(cluster, kind):
    members = toy_trainers(
        cluster, 2, inner=lambda net: torch.optim.AdamW(net.parameters(), lr=kind(0.05))
    )
    for member in members:
        LambdaLR(member.optimizer, lambda _, k=member.node: 1 + k)
    together(lambda member: member.train_to(3), members)
    assert_alike(members)
    assert members[1].optimizer.param_groups[0]["lr"] == pytest.approx(0.1)
    assert members[1].steps == 3, "it has not had to catch up"


@pytest.mark.parametrize("kind", [tuple, list])
def test_members_whose_betas_differ_take_the_same_step(cluster, kind):
    members = toy_trainers(cluster, 2, inner=adam)
    own_betas = [kind([0.9, 0.95]), kind([0.5, 0.6])]
    for member, betas in zip(members, own_betas, strict=True):
        member.optimizer.param_groups[0]["betas"] = betas
    together(lambda member: member.train_to(3), members)
    assert_alike(members)
    assert [member.steps for member in members] == [3, 3], "neither has had to catch up"
    assert [m.optimizer.param_groups[0]["betas"] for m in members] == own_betas


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["gradients", "local"])
def test_an_overflow_skips_the_batch_even_on_all_members(cluster, mode):
    members = toy_trainers(cluster, 2, mode=mode, sync_every=1)
    overflows = [[], [1], [0, 1], []]

    def train(member):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step, who in enumerate(overflows):
            backward(member.net, batch(member.node, step), scale=scaler.scale)
            if member.node in who:
                member.net[0].bias.grad[0] = math.inf
            if member.node:
                scaler.unscale_(member.optimizer)
            scaler.step(member.optimizer, samples=8)
            scaler.update()
        return scaler.get_scale()

    assert together(train, members) == [512, 256]
    assert_alike(members)
    assert members[0].optimizer.total_samples == 5 * 8
    assert flat(members[0].net).isfinite().all()
    if mode == "gradients":
        reference = model(0)
        optimizer = sgd(reference)
        for step, who in [(0, [0, 1]), (1, [0]), (3, [0, 1])]:
            backward(reference, *(batch(k, step) for k in who))
            optimizer.step()
        assert_near(members, reference)


def test_only_what_needs_gradients_is_exchanged_and_stepped(cluster):
    nets = [model(k, ballast=1_000_000) for k in range(2)]
    for net in nets:
        net.ballast.requires_grad_(False).fill_(1)
        net.unused = torch.nn.Parameter(torch.ones(5))
    members = [ToyTrainer(cluster, k, adam, net) for k, net in enumerate(nets)]
    together(lambda member: member.train_to(2), members)
    assert {member["bytes"] for member in cluster.members().values()} == {4 * 98}
    assert torch.equal(nets[0][0].weight, nets[1][0].weight)
    assert (nets[1].unused == 1).all(), "weight decay is for parameters with gradients"
    nets[0].ballast.requires_grad_(True)
    with pytest.raises(zwerm.InvalidArgument, match="needs gradients now"):
        members[0].step()


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_bf16_parameters_learn_and_stay_alike(cluster, codec):
    nets = [model(k).bfloat16() for k in range(2)]
    options = {"mode": "diloco", "sync_every": 4, "codec": codec}
    members = [
        ToyTrainer(cluster, k, adam, net, **options) for k, net in enumerate(nets)
    ]

    def train(member):
        data = [part.bfloat16() for part in batch(0, 0, 32)]
        losses = []
        for _ in range(100):
            losses.append(backward(member.net, data))
            member.optimizer.step()
        return losses

    losses = together(train, members)[1]
    assert losses[-1] < 0.5 * losses[0]
    assert_alike(members)


def test_the_run_accumulates_to_its_target_and_the_fast_do_more(cluster):
    members = toy_trainers(cluster, 2, target_batch_size=160)
    totals = []
    members[0].optimizer.on_round(
        lambda: totals.append(members[0].optimizer.total_samples)
    )
    together(lambda m: m.train_to(5, pause=[0.01, 0.08][m.node]), members)
    assert_alike(members)
    assert all(160 <= b - a <= 168 for a, b in zip([0, *totals], totals, strict=False))
    assert members[0].steps > members[1].steps


def test_accumulated_gradients_are_the_whole_batch_when_a_member_leaves(cluster):
    members = toy_trainers(cluster, 3, target_batch_size=48, min_members=2)
    for member in members[:2]:
        member.step()
    members[2].optimizer.close(wait=False)

    def train(member):
        while not member.optimizer.total_samples:
            member.step()

    together(train, members[:2])
    reference = model(0)
    backward(
        reference, *(batch(m.node, i) for m in members[:2] for i in range(m.steps))
    )
    sgd(reference).step()
    assert members[0].optimizer.total_samples >= 48
    assert_near(members[:2], reference)


def test_a_period_lets_each_go_at_its_own_pace_and_weighs_it_by_samples(cluster):
    def inner(net):
        return torch.optim.SGD(net.parameters(), lr=1)

    members = toy_trainers(cluster, 2, mode="local", sync_every="1s", inner=inner)

    def train(member):
        """Only the fast member moves the bias, by 1 for each step."""
        bias = member.net[0].bias
        start = bias[0].item()
        while not member.optimizer.round:
            simulate_compute([0.01, 0.2][member.node])
            bias.grad = torch.full_like(bias, member.node - 1)
            member.steps += 1
            member.optimizer.step(samples=8)
        return bias[0].item() - start

    moved = together(train, members)
    fast, slow = (member.steps for member in members)
    assert fast > slow
    assert moved == pytest.approx([fast * fast / (fast + slow)] * 2, rel=1e-4)


def test_the_group_forms_while_the_members_compute(cluster):
    members = toy_trainers(cluster, 2)
    together(ToyTrainer.step, members)
    until(lambda: [s["stage"] for s in cluster.steps()] == ["awaiting_trigger"] * 2)
    assert {step["wait"]["kind"] for step in cluster.steps()} == {"compute"}
    assert not [f for f in cluster.zwerm("why")["findings"] if f["run"] == cluster.run]


def test_an_operator_can_ask_for_a_round(cluster):
    members = toy_trainers(cluster, 2, mode="diloco", sync_every=1000)
    together(ToyTrainer.step, members)
    cluster.zwerm("allreduce", "--run", cluster.run)
    together(ToyTrainer.step, members)
    assert [member.optimizer.round for member in members] == [1, 1]
    together(ToyTrainer.step, members)
    assert members[0].optimizer.round == 1
    together(lambda member: member.optimizer.sync(), members)
    assert members[0].optimizer.total_samples == 6 * 8
    assert_alike(members)


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["gradients", "diloco"])
def test_a_cancelled_step_loses_nothing(cluster, mode):
    members = toy_trainers(cluster, 2, mode=mode, sync_every=1)
    together(ToyTrainer.step, members)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(members[0].step)
        until(lambda: [s["loaded"] for s in cluster.steps()] == [True, False])
        cluster.zwerm("step", "cancel", "--run", cluster.run, "--yes")
        waiting.result()
    members[1].step()
    assert [member.optimizer.round for member in members] == [1, 1]
    together(ToyTrainer.step, members)
    assert members[0].optimizer.total_samples == 6 * 8
    assert_alike(members, since=2)


def test_a_timeout_names_who_is_late_and_the_batch_is_kept(cluster):
    members = toy_trainers(cluster, 2, timeout="5s")
    with pytest.raises(zwerm.Timeout, match="waiting for n1 to step"):
        members[0].step()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(members[0].step)
        members[1].step()
        waiting.result()
    assert members[1].optimizer.total_samples == 3 * 8


def test_an_optimizer_may_keep_its_state_in_its_groups(cluster):
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] += 1

    members = toy_trainers(
        cluster, 2, inner=lambda net: Counting([{"params": net.parameters(), "k": 0}])
    )
    together(lambda member: member.train_to(3), members)
    assert members[1].optimizer.param_groups[0]["k"] == 3


def test_a_sync_leaves_the_gradients_as_they_were(cluster):
    member = ToyTrainer(cluster, 0, sync_every=5, min_members=1)
    member.step()
    member.optimizer.zero_grad()
    member.optimizer.sync()
    assert member.optimizer.round == 1
    assert all(parameter.grad is None for parameter in member.net.parameters())


def test_a_scaler_is_not_left_in_the_optimizer_by_an_error(cluster):
    member, scaler = ToyTrainer(cluster, 0, timeout=0.05), torch.amp.GradScaler("cpu")
    seen = []
    for _ in range(2):
        backward(member.net, batch(0, 0), scale=scaler.scale)
        with pytest.raises(zwerm.Timeout):
            scaler.step(member.optimizer)
        seen.append(member.net[0].bias.grad.clone())
    assert torch.equal(*seen)


def test_without_a_quorum_the_last_member_goes_on_if_the_others_left_and_not_if_lost(
    own_cluster,
):
    members = toy_trainers(own_cluster, 3, min_members=None, timeout=2, quorum="any")
    members[2].optimizer.on_round(members[2].optimizer.close)
    together(ToyTrainer.step, members)
    own_cluster.kill(1)
    with pytest.raises(zwerm.Timeout, match="1 more member"):
        members[0].step()
    members[1].optimizer.close(wait=False)
    own_cluster.revive()
    members[0].train_to(3)
    assert members[0].optimizer.members == ["n0"]


def test_the_console_has_the_loss_and_the_pace(cluster):
    class Falling(ToyTrainer):
        def step(self):
            self.steps += 1
            self.optimizer.step(samples=8, loss=1 + 1 / self.steps)

    members = [Falling(cluster, k, mode="local", sync_every=5) for k in range(2)]

    def has_history():
        run = cluster.training(via=3)["runs"][0]
        return run if run["loss"] and run["history"][0]["ago"] > 3 else None

    with Background(members):
        until(lambda: cluster.training(via=3)["runs"][0]["history"])
        run = until(has_history)
    assert 1 < run["loss"] < run["history"][0]["loss"] <= 2
    assert 8 < run["samples_per_second"] <= 2 * 8 / 0.01


def test_weights_that_are_loaded_after_the_optimizer_is_made_are_the_start(cluster):
    members = toy_trainers(cluster, 2, mode="diloco", sync_every=1)
    for member in members:
        member.net.load_state_dict(model(7).state_dict())
    together(lambda member: member.optimizer.step(), members)
    assert members[1].optimizer.round == 1
    assert torch.equal(flat(members[1].net), flat(model(7)))


def test_a_closure_is_called_as_often_as_the_wrapped_optimizer_likes(cluster):
    def inner(net):
        return torch.optim.LBFGS(net.parameters(), max_iter=5)

    members = toy_trainers(cluster, 2, inner=inner, mode="local", sync_every=1)
    before = backward(members[0].net, batch(0, 0))
    together(lambda m: m.optimizer.step(lambda: backward(m.net, batch(0, 0))), members)
    assert backward(members[0].net, batch(0, 0)) < 0.5 * before
    assert_alike(members)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "local", "sync_every": 1}, "local.*gradients"),
        ({"inner": adam}, "AdamW.*SGD"),
    ],
)
def test_members_of_another_kind_are_refused(cluster, options, words):
    members = [*toy_trainers(cluster, 2), ToyTrainer(cluster, 2, **options)]
    with pytest.raises(zwerm.Mismatch, match=words):
        members[2].step()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "gradient"}, "must be one of gradients, local, diloco"),
        ({"sync_every": 0}, "sync_every is 0"),
        ({"sync_every": 2.5}, 'or a time such as "5m"'),
        ({"sync_every": "5 parsecs"}, "a time is written like"),
        ({"sync_every": 2, "target_batch_size": 8}, "give one"),
        ({"outer_lr": 0.5}, "for mode 'diloco'"),
        ({"mode": "diloco", "outer_momentum": 1}, "must be below 1"),
        ({"quorum": "most"}, "'any' or 'majority'"),
        ({"min_members": 0}, "min_members is 0"),
        ({"codec": "zip"}, "zip"),
        ({"process_group": 2}, "not a ProcessGroup"),
        ({"max_grad_norm": 0}, "leave it out"),
        ({"scheduler": ReduceLROnPlateau}, "step it yourself"),
        ({"timeout": -1}, "must not be negative"),
    ],
)
def test_a_wrong_argument_is_named(cluster, options, words):
    with pytest.raises(zwerm.InvalidArgument, match=words):
        ToyTrainer(cluster, 0, **options)


def test_a_state_that_does_not_fit_changes_nothing(cluster):
    member = ToyTrainer(cluster, 0, min_members=1)
    member.train_to(2)
    saved, before = member.checkpoint(), flat(member.net)
    for damage, words in [
        (lambda s: s["zwerm"].update(mode="local"), "of mode 'local'"),
        (lambda s: s["zwerm"].update(version=99), "a later zwerm"),
        (lambda s: s["zwerm"]["shared"].reverse(), r"number 0 is \[3\], not \[9, 6\]"),
        (lambda s: s.pop("state"), "not the state_dict"),
    ]:
        damaged = copy.deepcopy(saved)
        damaged["zwerm"]["shared"][0] += 1
        damage(damaged)
        with pytest.raises(zwerm.InvalidArgument, match=words):
            member.optimizer.load_state_dict(damaged)
    assert torch.equal(flat(member.net), before)


def test_the_package_imports_torch_only_for_the_optimizer():
    check = "import sys, zwerm; assert 'torch' not in sys.modules; zwerm.Optimizer"
    subprocess.run([sys.executable, "-c", check], check=True)
