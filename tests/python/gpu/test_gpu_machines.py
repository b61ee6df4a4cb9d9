"""DDP and FSDP2 on the device: on NCCL with a rank for each GPU, and on Gloo."""

import pytest
import torch

from gpu.device import DEVICE, IS_GPU
from harness import Cluster
from training.machines import Machine, digests
from training.toy import Background, ToyTrainer, adam, backward, batch, flat, model, sgd

# NCCL takes one rank a GPU. Gloo takes more, but cannot gather FSDP's shards from one.
NCCL = {"backend": "nccl", "ranks": min(2, torch.cuda.device_count())}
JOBS = {"ddp-gloo": ("ddp", {"ranks": 2})}
if IS_GPU:
    JOBS |= {"ddp-nccl": ("ddp", NCCL), "fsdp-nccl": ("fsdp", NCCL)}


@pytest.fixture(scope="module", params=JOBS)
def lab(request, tmp_path_factory):
    kind, options = JOBS[request.param]
    with Cluster(tmp_path_factory.mktemp("machines"), nodes=2) as cluster:
        machine = Machine(cluster, 1, kind, device=DEVICE, **options)
        yield cluster, machine, options["ranks"]


@pytest.mark.parametrize(("sync_every", "place"), [(1, "auto"), (3, "device")])
def test_its_ranks_train_as_one_process_would(lab, sync_every, place):
    cluster, machine, ranks = lab
    cluster.run, options = place, {"sync_every": sync_every, "accumulate_on": place}
    plain = ToyTrainer(cluster, 0, net=model(0).to(DEVICE), **options)
    said = digests(plain)
    machine.start("sgd", 6, **options)
    plain.train_to(6)
    assert machine.outcome() == {"began": 0, **said, "steps": 6 * sync_every}

    reference, seeds = model(0), [0, *range(10, 10 + ranks)]
    optimizer = sgd(reference)
    for first in range(0, 6 * sync_every, sync_every):
        steps = range(first, first + sync_every)
        backward(reference, *(batch(k, step) for k in seeds for step in steps))
        optimizer.step()
    assert (flat(plain.net) - flat(reference)).abs().max() < 1e-5


def test_its_ranks_join_a_run_with_local_steps(lab):
    cluster, machine, _ = lab
    cluster.run, options = "joined", {"mode": "diloco", "sync_every": 3}
    plain = ToyTrainer(cluster, 0, adam, model(0).to(DEVICE), min_members=1, **options)
    said = digests(plain)
    with Background([plain]) as training:
        training.round_of([plain])
        machine.start("adam", 5, **options)
        theirs = machine.outcome()
        training.round_of([plain])
    rounds = [number for number in theirs if number.isdigit()]
    assert theirs["began"] > 0 and rounds
    assert all(theirs[number] == said[number] for number in rounds)
