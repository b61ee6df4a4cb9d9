"""One rank of a machine that trains with DDP or FSDP2. It prints each round's digest.

ranked_trainer.py KIND RANK STORE SEED
"""

import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zwerm
from trainees import adam, backward, batch, model, sgd

KIND, RANK, STORE, SEED = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{STORE}", rank=RANK, world_size=2)


def train(run, inner, rounds, options):
    net = model(SEED)
    if KIND == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (net[0], net[2], net):
            fully_shard(module, mesh=mesh)
    else:
        net = torch.nn.parallel.DistributedDataParallel(net)
    inner = {"sgd": sgd, "adam": adam}[inner](net)
    group = dist.group.WORLD
    with zwerm.Optimizer(inner, run, process_group=group, **options) as optimizer:
        optimizer.load_state_dict(optimizer.state_dict())
        said = {"began": optimizer.round}

        @optimizer.on_round
        def record(number):
            whole = (p.full_tensor() if KIND == "fsdp" else p for p in net.parameters())
            values = torch.cat([p.detach().flatten() for p in whole])
            said[number] = hashlib.sha256(values.numpy().tobytes()).hexdigest()

        step = 0
        while optimizer.round < said["began"] + rounds:
            backward(net, batch(10 * SEED + RANK, step))
            optimizer.step(samples=8)
            step += 1
        return {**said, "steps": step}


for line in sys.stdin:
    try:
        print(json.dumps(train(*json.loads(line))))
    except zwerm.Error as error:
        print(json.dumps({"error": type(error).__name__}))
