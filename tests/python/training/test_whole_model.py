"""Names, buffers, frozen weights, extra state and lists of optimizers."""

import copy
import gc
import io
import math
import os
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.optim.lr_scheduler import StepLR

import zwerm
from sharing.graphs import set_graph
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    assert_alike,
    assert_near,
    backward,
    batch,
    flat,
    model,
    normed,
    sgd,
    together,
)
from zwerm._training import snapshot

MODES = [{"mode": "gradients"}, {"mode": "diloco", "sync_every": 3}]
each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode["mode"])


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


class Idle:
    """It offers its state, and computes nothing."""

    def __init__(self, member):
        self.optimizer = member.optimizer

    def step(self):
        self.optimizer.step(samples=0)


def join(donors, make):
    with Background(map(Idle, donors)):
        return make()


def alone(cluster, node=0, **options):
    """A member that has a round only when it is asked to."""
    options = {"mode": "diloco", "sync_every": "1h", "min_members": 1, **options}
    return ToyTrainer(cluster, node, **options)


def train(member, steps):
    for _ in range(steps):
        member.step()
    member.optimizer.sync()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


def resnet(seed):
    torch.manual_seed(seed)
    stem = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, Block(), Block(), *head)


def images(seed, count):
    """A class is a brightness, far from what fresh statistics expect."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, [count], generator=generator)
    noise = torch.randn(count, 1, 4, 4, generator=generator)
    return 20 + 3 * labels.view(-1, 1, 1, 1) + noise / 4, labels


def accuracy(net):
    inputs, labels = images(-1, 200)
    return (copy.deepcopy(net).eval()(inputs).argmax(1) == labels).float().mean().item()


class Classifier(ToyTrainer):
    def step(self, size=32):
        inputs, labels = images(1000 * self.steps + self.node, size)
        self.steps += 1
        self.net.zero_grad()
        nn.functional.cross_entropy(self.net(inputs), labels).backward()
        self.optimizer.step(samples=size)


@pytest.mark.parametrize("mode", ["gradients", "local"])
def test_a_resnets_joiner_and_a_restored_one_have_the_others_accuracy(cluster, mode):
    def member(node):
        every = {"gradients": 1, "local": 5}[mode]
        return Classifier(
            cluster, node, adam, resnet(node), mode=mode, sync_every=every
        )

    members = [member(0), member(1)]
    together(lambda m: [m.step() for _ in range(60)], members)
    assert_same(members[0].net.state_dict(), members[1].net.state_dict())
    reached, saved = accuracy(members[0].net), through_a_file(members[0].checkpoint())
    assert reached > 0.9
    fresh_statistics = resnet(0)
    fresh_statistics.load_state_dict(dict(members[0].net.named_parameters()), False)
    assert accuracy(fresh_statistics) < 0.5

    assert accuracy(join(members, lambda: member(2)).net) == reached
    cluster.run += " restored"
    restored = member(3)
    restored.optimizer.load_state_dict(saved)
    assert accuracy(restored.net) == reached


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["gradients", "local", "diloco"])
def test_buffers_become_their_mean_by_samples_and_masks_cost_nothing(cluster, mode):
    members = [
        ToyTrainer(cluster, k, net=normed(0), mode=mode, sync_every="1h")
        for k in range(2)
    ]
    steps, mask = [1, 3], members[0].net.mask.clone()
    for round_number in (1, 2):
        for member in members:
            for _ in range(steps[member.node]):
                member.step()
        first, second = (copy.deepcopy(member.net[1]) for member in members)
        together(lambda member: member.optimizer.sync(), members)
        assert_same(members[0].net.state_dict(), members[1].net.state_dict())
        for key in ("running_mean", "running_var"):
            mean = (getattr(first, key) + 3 * getattr(second, key)) / 4
            torch.testing.assert_close(getattr(members[0].net[1], key), mean)
        # The mean of 1 and 3 more, by samples, is 2.5, which is rounded to even.
        assert members[0].net[1].num_batches_tracked == 2 * round_number
    assert_same(members[1].net.mask, mask)
    assert_same(members[1].net.small_mask, normed(0).small_mask)
    assert max(member["bytes"] for member in cluster.members().values()) < 1000


def test_a_joiner_gets_constant_buffers_and_a_codec_leaves_their_bits(cluster):
    nets = [normed(k) for k in range(2)]
    for net in nets:
        net.mask.normal_()
        net.small_mask[0].normal_()
        net.register_buffer("cache", torch.randn(3), persistent=False)
    start = copy.deepcopy(nets[0])
    members = [ToyTrainer(cluster, k, net=nets[k], codec="int8") for k in range(2)]
    together(lambda member: member.train_to(3), members)
    for net in nets:
        assert_same([net.mask, net.small_mask], [start.mask, start.small_mask])
    assert not torch.equal(nets[0].cache, nets[1].cache)


def test_a_large_buffer_that_changes_is_refused_until_it_is_named(cluster):
    member = alone(cluster, net=normed(0))
    member.step()
    member.net.mask.data[0, 0] = 5
    with pytest.raises(zwerm.InvalidArgument, match=r"changing_buffers=\['mask'\]"):
        member.optimizer.sync()

    cluster.run += " named"
    options = {"mode": "local", "changing_buffers": ["mask"]}
    members = [ToyTrainer(cluster, k, net=normed(0), **options) for k in range(2)]
    members[0].net.mask[0, 0] = 5
    together(lambda member: train(member, 1), members)
    assert members[1].net.mask[0, :2].tolist() == [2.5, -math.inf]


def test_gossip_mixes_buffers(cluster):
    set_graph(cluster, [(0, 1)])
    members = [
        ToyTrainer(cluster, k, net=normed(0), mode="gossip", rank=k) for k in (0, 1)
    ]
    for member in members:
        member.net[1].running_mean.fill_(4 * member.node)
    together(lambda member: member.optimizer.sync(), members)
    assert members[0].net[1].running_mean.tolist() == [2] * 9
    assert_same(members[0].net.small_mask, normed(0).small_mask)


def square(seed):
    """Its layers have one shape, and two of them share a weight."""
    torch.manual_seed(seed)
    net = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 3))
    net[2].weight = net[1].weight
    return net


def grouped(is_reversed):
    def make(net):
        order = -1 if is_reversed else 1
        weights = [p for p in net.parameters() if p.dim() == 2][::order]
        biases = [p for p in net.parameters() if p.dim() == 1][::order]
        groups = [{"params": weights, "lr": 0.01}, {"params": biases, "lr": 0.03}]
        return torch.optim.AdamW(groups[::order])

    return make


def by_name(member):
    """Each parameter with its optimizer state and its learning rate."""
    optimizer = member.optimizer
    rates = {
        p: group["lr"] for group in optimizer.param_groups for p in group["params"]
    }
    return [(p, optimizer.state[p], rates[p]) for p in member.net.parameters()]


@each_mode
def test_the_order_of_parameters_and_groups_does_not_matter(cluster, mode):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 1 / (1 + k))

    def run(orders):
        cluster.run += "."
        members = [
            ToyTrainer(cluster, k, grouped(order), square(k), schedule, **mode)
            for k, order in enumerate(orders)
        ]
        together(lambda member: member.train_to(3), members)
        return members

    alike, unlike = run([False, False]), run([False, True])
    assert_same(by_name(unlike[1]), by_name(alike[1]))

    def make(node):
        options = {**mode, "min_members": 1}
        return ToyTrainer(cluster, node, grouped(True), square(9), schedule, **options)

    saved = through_a_file(unlike[0].checkpoint())
    # In diloco each donor has optimizer state of its own, so there is just one.
    unlike[1].optimizer.close(wait=False)
    assert_same(by_name(join(unlike[:1], lambda: make(2))), by_name(alike[0]))
    cluster.run += " restored"
    restored = make(3)
    restored.optimizer.load_state_dict(saved)
    assert_same(by_name(restored), by_name(alike[0]))
    restored.step()
    steps = restored.optimizer.steps
    assert steps == alike[0].optimizer.steps + 1
    rates = [group["lr"] for group in restored.optimizer.param_groups]
    assert rates == pytest.approx([0.03 / (1 + steps), 0.01 / (1 + steps)])


def test_members_that_group_their_parameters_differently_are_refused(cluster):
    members = [ToyTrainer(cluster, k, grouped(False), square(0)) for k in range(2)]
    other = ToyTrainer(cluster, 2, adam, square(0))
    with pytest.raises(zwerm.Mismatch, match="in group 1"):
        other.step()
    with pytest.raises(zwerm.InvalidArgument, match="grouped with other parameters"):
        other.optimizer.load_state_dict(members[0].checkpoint())


def test_bare_parameters_go_by_param_names(cluster):
    def member(node, names):
        values = {name: nn.Parameter(torch.full([2], float(node))) for name in names}
        inner = torch.optim.SGD(list(values.items()), lr=1)
        return values, cluster.optimizer(node, inner)

    def step(pair):
        for name, parameter in pair[0].items():
            parameter.grad = torch.full([2], {"a": 1.0, "b": 2.0}[name])
        pair[1].step()

    members = [member(0, "ab"), member(1, "ba")]
    together(step, members)
    assert [members[1][0][name][0].item() for name in "ab"] == [-1, -2]


def test_a_plain_optimizers_state_is_matched_by_param_names(cluster):
    net = square(0)
    plain = torch.optim.AdamW(list(net.named_parameters("module"))[::-1])
    backward(net, batch(0, 0))
    plain.step()
    member = alone(cluster, inner=adam, net=square(0))
    member.optimizer.load_state_dict(plain.state_dict())
    assert_same(
        [member.optimizer.state[p] for p in member.net.parameters()],
        [plain.state[p] for p in net.parameters()],
    )


def test_a_snapshot_has_the_model_by_its_bare_names_and_types(cluster):
    bare = normed(0).bfloat16()
    bare.tied = bare[2]
    wrapped = copy.deepcopy(bare)
    wrapped[0] = checkpoint_wrapper(wrapped[0])
    outer = nn.DataParallel(torch.compile(wrapped))
    optimizer = cluster.optimizer(0, adam(outer), model=outer, mode="diloco")
    replica = optimizer._loop.replica
    fd = snapshot.write(replica.save_with_frozen())
    said, size = snapshot.read(fd)["zwerm"], os.fstat(fd).st_size
    os.close(fd)

    tensors = {
        name: tensor.to(getattr(torch, said["dtypes"][name]))
        for name, tensor in said["model"].items()
    }
    tensors |= said["frozen_weights"]
    assert said["tied"] == {"tied.weight": "2.weight", "tied.bias": "2.bias"}
    tensors |= {name: tensors[first] for name, first in said["tied"].items()}
    assert_same(tensors, dict(bare.state_dict()))
    assert size < 1.5 * bare.mask.nbytes, "no tensor is stored twice"


def adapted(base):
    """A frozen base with a trained head, which starts alike whatever the base is."""
    net = model(0)
    net[0] = model(base)[0].requires_grad_(False)
    return net


@pytest.mark.parametrize("mode", ["gradients", "diloco"])
def test_a_member_or_a_checkpoint_with_another_base_is_refused(cluster, mode):
    options = {"mode": mode, "sync_every": 1}
    members = [ToyTrainer(cluster, k, net=adapted(0), **options) for k in range(2)]
    together(ToyTrainer.step, members)
    other = ToyTrainer(cluster, 2, net=adapted(1), **options)
    with pytest.raises(zwerm.Mismatch, match="their frozen weights differ"):
        other.step()
    with pytest.raises(zwerm.InvalidArgument, match="other frozen weights"):
        other.optimizer.load_state_dict(members[0].checkpoint())
    together(ToyTrainer.step, members)
    assert members[0].optimizer.members == ["n0", "n1"]


def test_a_base_that_is_loaded_after_the_optimizer_is_made_is_refused(cluster):
    member = alone(cluster, net=adapted(0))
    member.net.load_state_dict(adapted(1).state_dict())
    with pytest.raises(zwerm.InvalidArgument, match="load frozen weights before"):
        member.step()


@pytest.mark.quick
def test_extra_state_is_saved_and_given_to_joiners_by_key(cluster):
    def member(node, keys):
        extra = {key: model(10 * node + ord(key)) for key in keys}
        return alone(cluster, node, extra_state=extra), extra

    def weights(extra):
        return {key: flat(net) for key, net in extra.items()}

    first, expected = member(0, "ab")
    train(first, 1)
    expected["a"][0].bias.data.fill_(7)
    saved = through_a_file(first.checkpoint())
    assert_same(weights(join([first], lambda: member(1, "ba"))[1]), weights(expected))

    cluster.run += " restored"
    restored, extra = member(2, "ba")
    restored.optimizer.load_state_dict(saved)
    assert_same(weights(extra), weights(expected))
    cluster.run += " elsewhere"
    with pytest.raises(zwerm.InvalidArgument, match="extra_state: it has b"):
        member(3, "a")[0].optimizer.load_state_dict(saved)


def test_a_moving_average_inside_the_model_is_no_frozen_base(cluster):
    def member(node):
        net = model(node)
        # A Sequential would call a child of its own.
        net[0].average = model(10 + node).requires_grad_(False)
        return alone(cluster, node, net=net, extra_state={"ema": net[0].average})

    members = [member(0), member(1)]
    together(lambda each: train(each, 1), members)
    assert_same(flat(members[1].net), flat(members[0].net))


def muon_and_adamw(net):
    matrices = [p for p in net.parameters() if p.dim() == 2]
    others = [p for p in net.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def test_a_list_of_optimizers_steps_as_they_would_and_can_be_joined(cluster):
    def schedules(optimizers):
        return [StepLR(each, 2, 0.5) for each in optimizers]

    def backwards(net):
        return muon_and_adamw(net)[::-1]

    members = [
        ToyTrainer(cluster, k, inner, scheduler=schedules)
        for k, inner in enumerate([muon_and_adamw, backwards])
    ]
    together(lambda member: member.train_to(5), members)
    reference = model(0)
    optimizers = muon_and_adamw(reference)
    everything = [*optimizers, *schedules(optimizers)]
    for step in range(5):
        backward(reference, batch(0, step), batch(1, step))
        for each in everything:
            each.step()
    # Muon computes in bf16.
    assert_near(members, reference, 1e-3)

    joiner = join(members, lambda: ToyTrainer(cluster, 2, backwards, None, schedules))
    assert_same(by_name(joiner), by_name(members[1]))


def test_two_optimizers_of_one_class_keep_their_own_global_state(cluster):
    """MADGRAD, for one, keeps a step count that belongs to no parameter."""

    def wrapped(run, counts):
        net = model(0)
        first, *others = net.parameters()
        inner = [torch.optim.SGD([first]), torch.optim.SGD(others)]
        for optimizer, count in zip(inner, counts, strict=True):
            optimizer.state["k"] = {"count": count}
        cluster.run = run
        return inner, cluster.optimizer(0, inner, min_members=1)

    _, saved = wrapped("saved global state", [3, 7])
    inner, restored = wrapped("restored global state", [0, 0])
    restored.load_state_dict(saved.state_dict())
    assert [optimizer.state["k"]["count"] for optimizer in inner] == [3, 7]


def test_a_second_wrapper_of_one_model_is_refused_until_the_first_is_closed(cluster):
    net = model(0)
    muon, adamw = muon_and_adamw(net)
    first = cluster.optimizer(0, muon)
    with pytest.raises(zwerm.InvalidArgument, match=r"Optimizer\(\[muon, adamw\]"):
        cluster.optimizer(0, adamw)
    first.close()
    cluster.optimizer(0, [muon, adamw], min_members=1).step()


def test_a_model_in_parts_is_found_unless_its_parts_cannot_be_told_apart(cluster):
    def member(node, order):
        torch.manual_seed(node)
        parts = [nn.Linear(6, 6), nn.BatchNorm1d(6)]
        parts[1].running_mean.normal_()
        listed = [p for part in parts[::order] for p in part.parameters()]
        cluster.optimizer(node, torch.optim.SGD(listed))
        return [part.state_dict() for part in parts]

    assert_same(member(0, 1), member(1, -1))
    twins = [nn.Linear(6, 6), nn.Linear(6, 6)]
    inner = torch.optim.SGD([p for twin in twins for p in twin.parameters()])
    with pytest.raises(zwerm.InvalidArgument, match="add model=model"):
        cluster.optimizer(2, inner)


def test_the_model_is_found_after_gc_freeze(cluster):
    net = normed(0)
    gc.freeze()
    try:
        saved = alone(cluster, net=net).checkpoint()
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert saved["zwerm"]["buffers"].keys() == dict(net.named_buffers()).keys()


def test_finding_the_model_keeps_nothing_else_alive(cluster):
    bystander = model(1)
    watch = weakref.ref(bystander)
    alone(cluster)
    del bystander
    assert watch() is None


def test_accelerate_must_prepare_the_wrapper_and_then_counts_whole_steps(
    cluster, tmp_path
):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    with pytest.raises(zwerm.InvalidArgument, match=r"prepare\(zwerm.Optimizer"):
        cluster.optimizer(0, accelerator.prepare(sgd(model(0))))

    def prepared():
        accelerator.free_memory()
        net = model(0)
        ours = cluster.optimizer(0, sgd(net), min_members=1)
        return ours, *accelerator.prepare(net, ours)

    ours, net, optimizer = prepared()
    for step in range(8):
        with accelerator.accumulate(net):
            backward(net, batch(0, step))
            optimizer.step()
    assert (ours.round, ours.steps) == (2, 2)
    accelerator.save_state(tmp_path)
    cluster.run += " restored"
    again, _, _ = prepared()
    accelerator.load_state(tmp_path)
    assert (again.round, again.steps) == (2, 2)


@pytest.mark.parametrize("bias", ["none", "all"])
def test_a_model_that_peft_wraps_afterwards_is_refused(cluster, bias):
    peft = pytest.importorskip("peft")
    member = alone(cluster)
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], bias=bias)
    member.net = peft.get_peft_model(member.net, config)
    with pytest.raises(zwerm.InvalidArgument, match=r"get_peft_model.* before making"):
        member.step()


def test_lora_needs_no_model_argument(cluster):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"])
    nets = [peft.get_peft_model(model(0), config) for _ in range(2)]
    members = [ToyTrainer(cluster, k, adam, net) for k, net in enumerate(nets)]
    together(lambda member: member.train_to(2), members)
    assert_alike(members)
    trained = {name for name, p in nets[0].named_parameters() if p.requires_grad}
    assert set(members[0].checkpoint()["zwerm"]["names"]) == trained


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt"}, "must be a torch module"),
        ({"model": nn.Linear(1, 1)}, "none of the optimizer's parameters is in model"),
        ({"extra_state": {"ema": 3}}, "lacks state_dict"),
        ({"changing_buffers": ["queue"]}, "no such persistent buffer"),
        ({"inner": lambda net: [sgd(net), adam(net)]}, "more than one of the"),
        ({"inner": lambda net: []}, "a torch optimizer or a list of them"),
    ],
)
def test_a_wrong_argument_is_named(cluster, options, words):
    with pytest.raises(zwerm.InvalidArgument, match=words):
        ToyTrainer(cluster, 0, **options)
