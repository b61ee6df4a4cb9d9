"""Every training mode on the device, against its rule in one process on the CPU."""

import importlib.util
import io
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import zwerm
from gpu.device import DEVICE, IS_GPU, allocated, needs_gpu
from sharing.graphs import assert_close, d_psgd, set_graph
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
)
from zwerm import _gpu
from zwerm._training.accumulator import Accumulator
from zwerm._training.ranks import Ranks
from zwerm._training.tree import map_tensors

SIZES = [3, 17]
MODES = ["gradients", "local", "diloco"]
BALLAST = 1 << 22


class CopiesToHost(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, given=(), named=None):
        result = operation(*given, **(named or {}))
        is_copy = operation.__name__.startswith(("copy_", "_to_copy"))
        if is_copy and result.is_cpu and _gpu.devices_of(given):
            self.values += result.numel()
        return result


def plain(net):
    """It has no state."""
    return torch.optim.SGD(net.parameters(), lr=0.05)


def pair(cluster, place=DEVICE, dtype=torch.float32, ballast=0, **options):
    nets = (model(k, ballast).to(place, dtype) for k in range(2))
    return [ToyTrainer(cluster, k, net=net, **options) for k, net in enumerate(nets)]


def train(members, steps):
    together(lambda m: [m.step(SIZES[m.node]) for _ in range(steps)], members)


def by_gradients(steps, sync_every=1):
    net = model(0)
    optimizer = sgd(net)
    for first in range(0, steps, sync_every):
        own = range(first, first + sync_every)
        backward(net, *(batch(k, step, SIZES[k]) for k in range(2) for step in own))
        optimizer.step()
    return net


def is_pinned(member):
    staging = member.optimizer._loop.from_leader(lambda leader: leader.session.staging)
    return staging.inputs[0].is_pinned() and staging.means[0].is_pinned()


@pytest.mark.parametrize("place", ["auto", "device", "host"])
@pytest.mark.parametrize("sync_every", [1, 4])
def test_gradients_follow_their_rule(cluster, sync_every, place):
    members = pair(cluster, sync_every=sync_every, accumulate_on=place)
    train(members, 12)
    assert_near(members, by_gradients(12, sync_every))


@pytest.mark.parametrize("mode", ["local", "diloco"])
def test_local_steps_follow_their_rule(cluster, mode):
    members = pair(cluster, mode=mode, sync_every=5, inner=adam)
    train(members, 20)
    assert_near(members, by_local_steps(mode, SIZES, 20, 5), 1e-4)


def test_gossip_follows_its_rule(cluster):
    set_graph(cluster, [(0, 1), (1, 2)])
    members = [
        ToyTrainer(cluster, k, net=model(k).to(DEVICE), mode="gossip", rank=k)
        for k in range(3)
    ]
    together(lambda member: member.train_to(6), members)
    expected = d_psgd([(0, 1), (1, 2)], 6, 1, lambda k, step: [batch(k, step)])
    for member, row in zip(members, expected, strict=True):
        assert_close(flat(member.net), row)


@pytest.mark.parametrize("mode", MODES)
def test_bf16_members_stay_alike_and_near_f32(cluster, mode):
    options = {"mode": mode, "sync_every": 2, "ballast": BALLAST}
    narrow = pair(cluster, dtype=torch.bfloat16, **options)
    train(narrow, 8)
    assert_alike(narrow)
    cluster.run += " in f32"
    wide = pair(cluster, "cpu", **options)
    train(wide, 8)
    start = flat(model(0, BALLAST))[BALLAST:]
    moved, expected = (flat(m[0].net)[BALLAST:] - start for m in (narrow, wide))
    assert (moved - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("mode", MODES)
def test_a_joiner_and_a_checkpoint_bring_the_optimizer_state(cluster, mode):
    def member(node):
        net = model(node, BALLAST).to(DEVICE)
        return ToyTrainer(
            cluster, node, adam, net, mode=mode, sync_every=2, min_members=1
        )

    first = member(0)
    with Background([first]) as training:
        training.round_of([first])
        training.add(joiner := member(1))
        since = training.round_of([first, joiner])
        training.round_of([first, joiner])
        training.leave(joiner)
    assert_alike([first, joiner], since)
    assert joiner.optimizer.state[joiner.net.ballast]["exp_avg"].device.type == DEVICE

    cluster.run += " saved"
    saver, file = member(0), io.BytesIO()
    saver.train_to(2)
    torch.save(saver.optimizer.state_dict(), file)
    cluster.run += " and loaded"
    loader = member(1)
    file.seek(0)
    loader.optimizer.load_state_dict(torch.load(file, weights_only=True))
    loader.node, loader.steps = saver.node, saver.steps
    for each in (saver, loader):
        each.train_to(4)
    assert_alike([saver, loader], 3)


def test_an_overflow_skips_the_batch(cluster):
    members = pair(cluster)

    def train_scaled(member):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
        for step in (0, 99, 1, 2):
            size = SIZES[member.node]
            backward(member.net, batch(member.node, step, size), scale=scaler.scale)
            if step == 99:
                member.net[0].bias.grad[0] = math.inf
            scaler.step(member.optimizer, samples=size)
            scaler.update()
        return scaler.get_scale()

    assert together(train_scaled, members) == [512, 512]
    assert_near(members, by_gradients(3))


@pytest.mark.parametrize("mode", MODES)
def test_accelerate_leaves_the_state_where_it_is(cluster, mode):
    """It moves a state_dict() to the model's device. Here that is ``meta``."""
    accelerate = pytest.importorskip("accelerate.optimizer")
    member = ToyTrainer(cluster, 0, adam, model(0).to(DEVICE), mode=mode, min_members=1)
    member.step()
    member.optimizer.sync()
    devices = set()
    moved = accelerate.move_to_device(member.optimizer.state_dict(), "meta")
    map_tensors(moved, lambda tensor: devices.add(tensor.device.type))
    assert devices and "meta" not in devices
    member.optimizer.load_state_dict(moved)


def test_transformers_trainer_moves_the_model_after_the_optimizer_is_made(
    cluster, tmp_path
):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    from serving.models import build

    net = build(blocks=1).requires_grad_().train()
    member = ToyTrainer(
        cluster, 0, adam, net, mode="diloco", sync_every=4, min_members=1
    )
    settings = TrainingArguments(
        tmp_path, max_steps=24, logging_steps=4, save_strategy="no", report_to=[]
    )
    data = [{"input_ids": list(range(20)), "labels": list(range(20))}] * 64
    optimizers = (member.optimizer, None)
    trainer = Trainer(net, settings, train_dataset=data, optimizers=optimizers)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    assert (member.optimizer.round, net.device.type) == (6, DEVICE)
    assert not IS_GPU or is_pinned(member)


def test_accumulate_on_is_checked(cluster):
    for options, words in [
        ({"accumulate_on": "gpu"}, "must be 'auto', 'device' or 'host'"),
        ({"accumulate_on": "host", "mode": "diloco"}, "is for mode 'gradients'"),
    ]:
        with pytest.raises(zwerm.InvalidArgument, match=words):
            ToyTrainer(cluster, 0, **options)


@needs_gpu
@pytest.mark.parametrize("mode", [*MODES, "gossip"])
def test_nothing_of_ours_stays_on_the_gpu(cluster, mode):
    net = model(0, BALLAST).cuda()
    backward(net, batch(0, 0))
    before, options = allocated(), {"min_members": 1}
    if mode == "gossip":
        cluster.graph("set", "--kind", "ring", "--size", "1")
        options = {"rank": 0}
    member = ToyTrainer(cluster, 0, plain, net, mode=mode, sync_every=2, **options)
    member.train_to(3)
    assert allocated() - before < BALLAST


@needs_gpu
@pytest.mark.parametrize(("place", "crossings"), [("auto", 1), ("host", 8)])
def test_gradients_cross_to_the_host_once_a_round(cluster, place, crossings):
    options = {"sync_every": 8, "accumulate_on": place, "min_members": 1}
    member = ToyTrainer(cluster, 0, net=model(0, BALLAST).cuda(), **options)
    member.optimizer._loop.callbacks.clear()
    with CopiesToHost() as copies:
        member.train_to(1)
    assert copies.values // BALLAST == crossings


@needs_gpu
@pytest.mark.parametrize(("spare", "crossings"), [(1.5, 1), (0.5, 4)])
def test_the_sum_is_on_the_gpu_while_it_has_room(
    cluster, monkeypatch, spare, crossings
):
    """``spare`` is how many times the sum would fit at the script's peak."""
    # The digest's reduction takes scratch memory, 138 MB on an H100.
    monkeypatch.setattr("zwerm._training.replica.digest", lambda tensors: 0)
    size, total = 1 << 26, 1 << 40
    net = model(0, size).cuda()
    options = {"sync_every": 4, "min_members": 1}
    member = ToyTrainer(cluster, 0, plain, net, **options)
    member.optimizer._loop.callbacks.clear()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        backward(net, batch(0, 0))
    usable = torch.cuda.max_memory_allocated() + spare * 4 * size + total / 10

    def mem_get_info(device):
        return usable - torch.cuda.memory_reserved(device), total

    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    with CopiesToHost() as copies:
        member.train_to(3)
    assert copies.values // size == 3 * crossings


def test_the_sum_counts_once_towards_the_peak(monkeypatch):
    """With made-up readings, of a card of 1,000 bytes and a sum of 200."""
    weight, readings = torch.ones(50), {}
    weight.grad = torch.ones(50)
    monkeypatch.setattr(_gpu, "devices_of", lambda tensors: {weight.device})
    monkeypatch.setattr(_gpu, "wait", lambda devices: None)
    for name in [
        "mem_get_info",
        "memory_reserved",
        "memory_allocated",
        "max_memory_allocated",
    ]:
        monkeypatch.setattr(torch.cuda, name, lambda device, name=name: readings[name])
    readings |= {"mem_get_info": (1000, 1000), "memory_reserved": 0}
    mean = Accumulator([weight], Ranks(None, [weight]), "auto")

    def stays(allocated, peak):
        readings.update(memory_allocated=allocated, max_memory_allocated=peak)
        staged = torch.zeros(50)
        mean.add([staged], 1, ends_round=False)
        readings["max_memory_allocated"] = 800
        mean.reset()
        return not staged.any()

    assert not stays(400, 701)
    assert stays(400, 600)
    assert stays(400, 800)
    # The optimizer has made its state.
    assert not stays(501, 800)


@needs_gpu
def test_training_goes_on_if_memory_cannot_be_pinned(cluster, monkeypatch):
    # The runtime refuses flags that it does not know.
    monkeypatch.setattr("zwerm._gpu._PORTABLE", 1 << 20)
    with pytest.warns(RuntimeWarning, match="cannot pin shared memory"):
        members = pair(cluster)
    train(members, 4)
    assert_near(members, by_gradients(4))
    assert not is_pinned(members[0])


@pytest.mark.parametrize("mode", ["gradients", "diloco"])
def test_the_whole_model_is_shared_kept_saved_and_resumed(cluster, mode, tmp_path):
    def member(node, seed):
        net = model(seed).append(torch.nn.BatchNorm1d(3))
        net.frozen = torch.nn.Parameter(torch.arange(3.0), requires_grad=False)
        options = {"mode": mode, "sync_every": 2, "checkpoint_every": 1}
        return ToyTrainer(
            cluster, node, adam, net.to(DEVICE, torch.bfloat16), **options
        )

    def finish(own):
        with own.optimizer:
            for _ in range(3 + 4 * own.node):
                own.step()

    members = [member(node, node) for node in range(2)]
    together(finish, members)
    cluster.zwerm("train", "save", cluster.run, tmp_path)
    saved = load_file(tmp_path / "model.safetensors", device=str(DEVICE))
    assert saved["3.running_mean"].any()
    for own in (*members, member(2, 9)):
        torch.testing.assert_close(dict(own.net.state_dict()), saved, rtol=0, atol=0)


TRAINERS = {
    "transformers": """
        settings = transformers.TrainingArguments(
            folder, max_steps=40, learning_rate=0.01, fp16=True, report_to=[],
            gradient_accumulation_steps=2, disable_tqdm=True, logging_strategy="no",
        )
        trainer = transformers.Trainer(net, settings, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        zwerm.attach(trainer, run=RUN, **options)
        trainer.train()
    """,
    "trl": """
        import datasets, peft, tokenizers, trl
        # LoRA leaves the output layer alone, and a small one cannot single out a token.
        net.lm_head.weight.data *= 10
        words = tokenizers.models.WordLevel({str(token): token for token in range(16)})
        settings = trl.SFTConfig(
            folder, max_steps=120, learning_rate=0.003, fp16=True, bf16=False,
            report_to=[], disable_tqdm=True, logging_strategy="no",
        )
        trainer = trl.SFTTrainer(
            net,
            settings,
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
            ),
            peft_config=peft.LoraConfig(
                task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=32
            ),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if options["mode"] == "diloco":
            options["outer_momentum"] = 0.5
        zwerm.attach(trainer, run=RUN, **options)
        trainer.train()
    """,
    "pytorch_lightning": """
        import pytorch_lightning as lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.net(**batch).loss
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=0.01)
        module = Module()
        module.net = net
        trainer = lightning.Trainer(
            max_steps=40, precision="16-mixed", devices=1, barebones=True
        )
        zwerm.attach(trainer, run=RUN, **options)
        trainer.fit(module, torch.utils.data.DataLoader(data, 8))
    """,
}


@needs_gpu
@pytest.mark.parametrize("mode", ["gradients", "diloco"])
@pytest.mark.parametrize("library", TRAINERS)
def test_attached_trainers_learn_in_fp16_and_end_alike(
    cluster, library, mode, tmp_path
):
    extras = ["peft"] if library == "trl" else []
    for needed in ("transformers", "accelerate", library, *extras):
        if not importlib.util.find_spec(needed):
            pytest.skip(f"attach was not tested: {needed} is not installed")
    source = f"""
        import json, torch, transformers
        folder, options = {str(tmp_path)!r}, dict(mode={mode!r}, sync_every=2)
        torch.manual_seed(0)
        net = transformers.GPT2LMHeadModel(transformers.GPT2Config(
            vocab_size=16, n_positions=128, n_embd=32, n_layer=1, n_head=2
        ))
        rows = (torch.arange(8) + torch.arange(4096)[:, None]) % 16
        data = [dict(input_ids=row, labels=row) for row in rows]
        {TRAINERS[library]}
        loss = net.cpu().eval()(rows[:16], labels=rows[:16]).loss.item()
        print(json.dumps([loss, [p.sum().item() for p in net.parameters()]]))
    """
    scripts = [cluster.script(node, source) for node in range(2)]
    first, second = (json.loads(s.stdout.readlines()[-1]) for s in scripts)
    assert first == second
    assert first[0] < 0.5 * math.log(16)
