"""Bad contributions are left out and named, and small honest ones are never lost."""

import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from harness import until
from sharing.graphs import ring, set_graph
from training.toy import (
    ToyTrainer,
    adam,
    assert_alike,
    backward,
    batch,
    flat,
    sgd,
    together,
    toy_trainers,
)
from zwerm._training.state_fetch import StateFetch

pytestmark = pytest.mark.filterwarnings("error:the contribution of")


def named(warned):
    """Each warning's member. Every member warns."""
    return [re.match(r"the contribution of (\S+)", str(w.message))[1] for w in warned]


def set_rate(member, rate):
    member.optimizer.param_groups[0]["lr"] = rate


def run_with(cluster, count, spoil, **options):
    """Returns the members, and the shared model after the period that ``spoil`` has."""
    cluster.run += "."
    members = toy_trainers(cluster, count, inner=adam, **options)
    together(lambda member: member.train_to(5), members)

    def period(member):
        for _ in range(options["sync_every"]):
            spoil(member) if member.node == 0 else member.step()

    together(period, members)
    set_rate(members[0], 0.01)
    assert_alike(members)
    return members, flat(members[1].net)


def sit_out(member):
    member.optimizer.step(samples=0)


def high_rate(member):
    set_rate(member, 1.0)
    member.step()


def infinite_rate(member):
    set_rate(member, math.inf)
    member.step()


def scaled_gradient(factor):
    def step(member):
        backward(member.net, batch(0, member.steps), scale=lambda loss: factor * loss)
        member.optimizer.step(samples=8)

    return step


@pytest.mark.parametrize(
    ("mode", "count", "spoil", "reason"),
    [
        ("gradients", 2, high_rate, "learning rate is 100 times"),
        ("gradients", 2, scaled_gradient(100), r"gradient is \d+ times"),
        ("gradients", 3, scaled_gradient(math.nan), "not finite"),
        ("local", 2, high_rate, r"change is \d+ times"),
        ("diloco", 2, high_rate, r"change is \d+ times"),
        ("diloco", 4, high_rate, r"change is \d+ times"),
        ("diloco", 2, infinite_rate, "not finite"),
    ],
)
def test_a_bad_contribution_changes_nothing_and_all_name_its_member(
    cluster, mode, count, spoil, reason
):
    options = {"mode": mode, "sync_every": 1 if mode == "gradients" else 4}
    without, expected = run_with(cluster, count, sit_out, **options)
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        members, reached = run_with(cluster, count, spoil, **options)
    assert named(warned) == ["n0"] * count
    assert torch.equal(reached, expected)
    until(
        lambda: any(
            cluster.run in text and "of n0" in text and re.search(reason, text)
            for text in cluster.events("contribution_left_out")
        )
    )
    until(
        lambda: (
            cluster.run in [f["run"] for f in cluster.findings("contribution_left_out")]
        )
    )
    samples = members[0].optimizer.total_samples
    assert samples == without[0].optimizer.total_samples

    if mode != "gradients":
        assert not members[0].optimizer.state, "its moments were of the dropped steps"
    last = members[0].optimizer.round
    together(lambda member: member.train_to(last + 2), members)
    assert members[0].optimizer.total_samples - samples == (
        2 * count * 8 * options["sync_every"]
    )
    assert_alike(members)


@pytest.mark.quick
def test_a_joiner_that_replays_a_spoiled_round_reaches_the_same_verdict(
    cluster, monkeypatch
):
    def period(member):
        for _ in range(4):
            member.step()
        member.optimizer.sync()

    members = toy_trainers(cluster, 2, inner=adam, mode="diloco", sync_every="1h")
    for _ in range(3):
        together(period, members)
    has_snapshot, may_finish = threading.Event(), threading.Event()
    poll, replayed = StateFetch.poll, []

    def linger(self):
        """As on a slow link, it follows rounds long after its snapshot was made."""
        if may_finish.is_set():
            replayed[:] = [kept.number for kept, _ in self.fetched.rounds]
            return poll(self)
        if self.fetched.state is None:
            self._fetch()
        else:
            has_snapshot.set()
            self._has_download_ended = False
            self._follow_rounds()
            self._has_download_ended = True
        return False

    monkeypatch.setattr(StateFetch, "poll", linger)
    with ThreadPoolExecutor() as pool:
        options = {"mode": "diloco", "sync_every": "1h"}
        joining = pool.submit(ToyTrainer, cluster, 2, adam, **options)
        try:
            until(lambda: members[0].optimizer.step(samples=0) or has_snapshot.is_set())
            set_rate(members[0], 1.0)
            with pytest.warns(RuntimeWarning, match="contribution of n0 to round 4"):
                together(period, members)
        finally:
            may_finish.set()
        joiner = joining.result()
    assert 4 in replayed and joiner.optimizer.round == 5
    assert torch.equal(flat(joiner.net), flat(members[1].net))


@pytest.mark.parametrize("inner", [sgd, adam])
@pytest.mark.parametrize("mode", ["gradients", "local", "diloco"])
def test_honest_members_of_any_speed_and_batch_size_are_not_blamed(
    cluster, mode, inner
):
    """Over a warm-up, one takes 60 steps a round, and the other one of one sample."""

    def warm_up(optimizer):
        return LambdaLR(optimizer, lambda step: min(1, (1 + step) / 100))

    options = {"mode": mode, "sync_every": "1h", "inner": inner, "scheduler": warm_up}
    members = toy_trainers(cluster, 2, **options)

    def train(member):
        for _ in range(6):
            for _ in range([60, 1][member.node]):
                member.step([8, 1][member.node])
            member.optimizer.sync()

    together(train, members)
    assert (members[0].optimizer.round, members[0].optimizer.total_samples) == (6, 2886)


def test_batches_of_one_sample_are_not_blamed(cluster):
    members = toy_trainers(cluster, 2, inner=adam)
    together(lambda member: member.train_to(150, size=1), members)
    assert members[0].optimizer.total_samples == 300


def test_a_rate_that_rises_on_all_members_is_not_blamed(cluster):
    members = toy_trainers(cluster, 2, inner=adam, mode="local", sync_every=4)
    for last_round, rate in [(3, 1e-4), (5, 1e-2)]:
        for member in members:
            set_rate(member, rate)
        together(lambda member, last=last_round: member.train_to(last), members)
    assert members[0].optimizer.total_samples == 5 * 2 * 4 * 8


def test_a_scalers_overflow_is_left_out_without_blame(cluster):
    member, scaler = ToyTrainer(cluster, 0, min_members=1), torch.amp.GradScaler("cpu")
    backward(member.net, batch(0, 0), scale=lambda loss: scaler.scale(loss * math.inf))
    scaler.step(member.optimizer)
    member.step()
    assert member.optimizer.total_samples == 8


@pytest.mark.parametrize("mode", ["gossip", "local", "diloco"])
def test_a_change_of_one_unit_in_the_last_place_of_bf16_is_not_lost(cluster, mode):
    """One member of three makes it at each step, so the mean is a third of that."""
    unit, steps = 2**-7, 30
    rule = {"outer_lr": 1, "outer_momentum": 0} if mode == "diloco" else {}
    if mode == "gossip":
        set_graph(cluster, ring(3))

    def member(node):
        weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        place = {"rank": node} if mode == "gossip" else {"min_members": 3}
        inner = torch.optim.SGD([weight], lr=unit)
        options = {"mode": mode, "sync_every": 1, **rule, **place}
        return node, weight, cluster.optimizer(node, inner, **options)

    def train(member):
        node, weight, optimizer = member
        for _ in range(steps):
            weight.grad = torch.full_like(weight, -(node == 0))
            optimizer.step()
        return (weight[0].item() - 1) / unit

    moved = together(train, [member(node) for node in range(3)])
    assert moved == pytest.approx([steps / 3] * 3, abs=1)
