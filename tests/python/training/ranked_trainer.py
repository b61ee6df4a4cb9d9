"""One rank of a machine that trains with DDP or FSDP2. It prints each round's digest.

ranked_trainer.py KIND STORE SEED BACKEND DEVICE RANKS RANK
"""

import faulthandler
import hashlib
import json
import os
import sys
import traceback
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zwerm
from harness import LIMIT
from training.toy import adam, backward, batch, checksum, model, normed, sgd

KIND, STORE, _, BACKEND, DEVICE = sys.argv[1:6]
SEED, RANKS, RANK = (int(sys.argv[k]) for k in (3, 6, 7))
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
dist.init_process_group(BACKEND, f"file://{STORE}", rank=RANK, world_size=RANKS)
# Like many scripts, this one does not call set_device.
PLACE = f"cuda:{RANK % torch.cuda.device_count()}" if DEVICE == "cuda" else "cpu"


def spread(net):
    """Wraps the model in FSDP2 or DDP."""
    net = net.to(PLACE)
    if KIND == "fsdp":
        mesh = init_device_mesh(DEVICE, (RANKS,))
        for module in (net[0], net[2], net):
            fully_shard(module, mesh=mesh)
    else:
        net = torch.nn.parallel.DistributedDataParallel(net)
    return net


@contextmanager
def leaving(optimizer):
    """Closes the optimizer without waiting, since the other members continue."""
    try:
        yield optimizer
    finally:
        optimizer.close(wait=False)


def train_to_the_end(run, steps, options):
    net = spread(normed(SEED))
    group = dist.group.WORLD
    with zwerm.Optimizer(adam(net), run, process_group=group, **options) as optimizer:
        for step in range(steps):
            backward(net, batch(10 * SEED + RANK, step))
            optimizer.step(samples=8)
    return {"samples": optimizer.total_samples, "model": checksum(net)}


def train_whole(run, rounds, options):
    """With buffers, frozen weights, extra state, a scheduler and one bad period."""
    net, average = spread(normed(SEED)), spread(model(SEED))
    extra = {"average": getattr(average, "module", average)}
    group = dist.group.WORLD
    with leaving(
        zwerm.Optimizer(
            adam(net), run, process_group=group, extra_state=extra, **options
        )
    ) as optimizer:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        optimizer.load_state_dict(optimizer.state_dict())
        began, step = optimizer.round, 0
        said = {"average": checksum(average)}
        optimizer.on_round(lambda number: said.update({number: checksum(net)}))
        while optimizer.round < began + rounds:
            factor = 1e4 if step == 6 else 1
            backward(
                net,
                batch(10 * SEED + RANK, step),
                scale=partial(torch.mul, other=factor),
            )
            optimizer.step(samples=8)
            scheduler.step()
            step += 1
        return {**said, "lag": optimizer.steps - scheduler.last_epoch}


def train(run, inner, rounds, options):
    if inner == "end":
        return train_to_the_end(run, rounds, options)
    if inner == "whole":
        return train_whole(run, rounds, options)
    net = spread(model(SEED))
    inner = {"sgd": sgd, "adam": adam}[inner](net)
    group = dist.group.WORLD
    with leaving(
        zwerm.Optimizer(inner, run, process_group=group, **options)
    ) as optimizer:
        optimizer.load_state_dict(optimizer.state_dict())
        said = {"began": optimizer.round}

        @optimizer.on_round
        def record(number):
            whole = (p.full_tensor() if KIND == "fsdp" else p for p in net.parameters())
            values = torch.cat([p.detach().flatten() for p in whole]).cpu()
            said[number] = hashlib.sha256(values.numpy().tobytes()).hexdigest()

        step = 0
        while optimizer.round < said["began"] + rounds:
            backward(net, batch(10 * SEED + RANK, step))
            optimizer.step(samples=8)
            step += 1
        return {**said, "steps": step}


for line in sys.stdin:
    # A rank that is stuck in a collective would wait for half an hour, in silence.
    faulthandler.dump_traceback_later(3 * LIMIT, exit=True)
    try:
        print(json.dumps(train(*json.loads(line))))
    except zwerm.Error as error:
        traceback.print_exc()
        print(json.dumps({"error": type(error).__name__}))
    faulthandler.cancel_dump_traceback_later()
