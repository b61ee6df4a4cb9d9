"""The count of steps and every scheduler's position belong to the run."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

from training.toy import Background, ToyTrainer, adam, model, together

OWNERS = ["given", "inner, before", "inner, after", "wrapper"]
each_owner = pytest.mark.parametrize("owner", OWNERS)


def warm_then_decay(optimizer):
    """Both parts multiply the last rate, so a wrong start is never forgotten."""
    warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.95)
    return lr_scheduler.SequentialLR(optimizer, [warm, decay], [4])


def chained(optimizer):
    warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    return lr_scheduler.ChainedScheduler([warm, lr_scheduler.StepLR(optimizer, 2, 0.9)])


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)


def rate_at(position, make=warm_then_decay):
    optimizer = adam(model(0))
    scheduler = make(optimizer)
    optimizer.step()
    for _ in range(position):
        scheduler.step()
    return optimizer.param_groups[0]["lr"]


class Scheduled(ToyTrainer):
    """``owner`` says whose scheduler it has, and when that is made."""

    def __init__(self, cluster, node, owner, make=warm_then_decay, **options):
        self.scheduler = None

        def inner(net):
            made = adam(net)
            if owner == "inner, before":
                self.scheduler = make(made)
            return made

        given = make if owner == "given" else None
        super().__init__(cluster, node, inner, scheduler=given, **options)
        if owner == "inner, after":
            self.scheduler = make(self.optimizer.optimizer)
        elif owner == "wrapper":
            self.scheduler = make(self.optimizer)
        self.used = []
        """The run's count and the rate, at each step of the wrapped optimizer."""
        self.optimizer.register_step_pre_hook(
            lambda *_: self.used.append((self.optimizer.steps, self.rate))
        )

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]

    def step(self, size=8):
        super().step(size)
        if self.scheduler:
            self.scheduler.step()

    def assert_on_schedule(self, make=warm_then_decay):
        assert self.used
        for position, rate in [*self.used, (self.optimizer.steps, self.rate)]:
            assert rate == rate_at(position, make), position


@each_owner
def test_a_timed_round_brings_a_slow_members_schedule_to_the_runs(cluster, owner):
    options = {"mode": "diloco", "sync_every": "0.2s"}
    members = [Scheduled(cluster, k, owner, **options) for k in range(2)]
    together(lambda m: m.train_to(3, pause=[0.005, 0.06][m.node]), members)
    fast, slow = members
    assert fast.steps > slow.steps
    assert fast.optimizer.steps == slow.optimizer.steps >= fast.steps
    for member in members:
        member.assert_on_schedule()


@pytest.mark.parametrize("make", [chained, one_cycle])
def test_the_count_goes_on_locally_and_a_sync_takes_the_furthest(cluster, make):
    options = {"mode": "local", "sync_every": "1h"}
    members = [Scheduled(cluster, k, "wrapper", make, **options) for k in range(2)]
    for steps, before, after in [([7, 2], [7, 2], 7), ([1, 4], [8, 11], 11)]:
        for member in members:
            for _ in range(steps[member.node]):
                member.step()
        assert [member.optimizer.steps for member in members] == before
        together(lambda member: member.optimizer.sync(), members)
        assert [member.optimizer.steps for member in members] == [after] * 2
    for member in members:
        member.assert_on_schedule(make)


@each_owner
@pytest.mark.parametrize("mode", ["gradients", "diloco"])
def test_a_joiner_has_the_runs_schedule_from_its_first_step(cluster, owner, mode):
    options = {"mode": mode, "sync_every": {"gradients": 1, "diloco": 3}[mode]}
    first = Scheduled(cluster, 0, owner, min_members=1, **options)
    first.train_to(6)
    with Background([first]) as training:
        joiner = Scheduled(cluster, 1, owner, min_members=1, **options)
        assert joiner.optimizer.steps == joiner.optimizer.round * options["sync_every"]
        training.add(joiner)
        for _ in range(2):
            training.round_of([first, joiner])
    assert joiner.used[0][0] >= 6
    for position, rate in first.used + joiner.used:
        assert rate == rate_at(position)


@pytest.mark.quick
@each_owner
def test_a_checkpoint_from_on_round_resumes_the_schedule(cluster, owner):
    options = {"mode": "diloco", "sync_every": 3, "min_members": 1}
    first, saved = Scheduled(cluster, 0, owner, **options), []
    first.optimizer.on_round(lambda: saved.append(first.checkpoint()))
    first.train_to(2)
    cluster.run += " again"
    again = Scheduled(cluster, 0, owner, **options)
    again.optimizer.load_state_dict(saved[1])
    again.train_to(3)
    assert [position for position, _ in again.used] == [6, 7, 8]
    again.assert_on_schedule()


def test_gradients_mode_counts_common_steps(cluster):
    members = [Scheduled(cluster, k, "given", sync_every=4) for k in range(2)]
    together(lambda member: [member.step() for _ in range(10)], members)
    assert [member.optimizer.steps for member in members] == [2, 2]
    members[1].assert_on_schedule()


def test_a_schedule_by_epochs_follows_the_furthest_member_and_no_other(cluster):
    """The slow member ends its epochs later, and that must not count again."""
    options = {"mode": "local", "sync_every": "1h"}
    members = [ToyTrainer(cluster, k, adam, **options) for k in range(2)]
    schedulers = [lr_scheduler.ExponentialLR(m.optimizer, 0.5) for m in members]

    def period(member):
        for _ in range([4, 3][member.node]):
            member.step()
            if member.steps % 8 == 0:
                schedulers[member.node].step()
        member.optimizer.sync()

    for number in range(1, 7):
        together(period, members)
        rates = [member.optimizer.param_groups[0]["lr"] for member in members]
        assert rates == [0.01 * 0.5 ** (number // 2)] * 2


def test_a_scheduler_that_goes_by_a_metric_takes_the_furthest_members_state(cluster):
    options = {"mode": "local", "sync_every": 2}
    members = [ToyTrainer(cluster, k, adam, **options) for k in range(2)]
    plateaus = [
        lr_scheduler.ReduceLROnPlateau(m.optimizer, patience=0) for m in members
    ]
    together(lambda member: member.train_to(1), members)
    for plateau, losses in zip(plateaus, [(1, 2), (2, 1)], strict=True):
        for loss in losses:
            plateau.step(loss)
    expected = copy.deepcopy(plateaus[0].state_dict())
    together(lambda member: member.train_to(2), members)
    assert plateaus[1].state_dict() == expected
    assert members[1].optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_scheduler_that_replaces_the_first_is_found_too(cluster):
    options = {"mode": "local", "sync_every": "1h"}
    members = [Scheduled(cluster, k, "wrapper", one_cycle, **options) for k in range(2)]

    def train(member):
        member.step()
        member.scheduler = lr_scheduler.LambdaLR(member.optimizer, lambda k: 1 + k)
        for _ in range([5, 1][member.node]):
            member.step()
        member.optimizer.sync()

    together(train, members)
    assert [member.scheduler.last_epoch for member in members] == [5, 5]


def test_a_rate_that_is_a_tensor_is_restored(cluster):
    def member():
        return ToyTrainer(
            cluster,
            0,
            lambda net: torch.optim.AdamW(net.parameters(), lr=torch.tensor(0.5)),
            scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
            min_members=1,
        )

    first = member()
    first.train_to(2)
    cluster.run += " again"
    again = member()
    again.optimizer.load_state_dict(first.checkpoint())
    again.step()
    assert again.optimizer.param_groups[0]["lr"] == 0.5**4
