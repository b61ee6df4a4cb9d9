"""Copies between the device and the agent, and what a round costs."""

import json
from pathlib import Path

import pytest
import torch

from gpu.device import DEVICE, IS_GPU
from gpu.measuring import llama, seconds
from harness import Cluster
from zwerm import _host_memory

MEMBER = Path(__file__).with_name("timed_trainer.py")
GB = 10**9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "f32"])
def test_copies(cluster, figure, dtype):
    tensors = [each.detach().to(dtype) for each in llama("1b").parameters()]
    (averager,) = cluster.attach([tensors])
    buffers, size = averager._member.buffers, sum(t.nbytes for t in tensors) / GB
    hosts = [torch.empty_like(t, device="cpu", pin_memory=IS_GPU) for t in tensors]

    def copy(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)

    def compare(direction, ours, theirs):
        what = f"{size:.3g} GB of {str(dtype).removeprefix('torch.')} {direction}"
        figure(
            what, "GB/s", size / seconds(ours), "torch, pinned", size / seconds(theirs)
        )

    compare("to the host", buffers.copy_in, lambda: copy(hosts, tensors))
    for (_, copied), host in zip(buffers._copies, hosts, strict=True):
        assert copied.equal(host)
    compare("from the host", buffers.copy_out, lambda: copy(tensors, hosts))


@pytest.mark.parametrize("mode", ["gradients", "diloco"])
def test_rounds(tmp_path, figure, mode):
    """Two members share the device and the machine, with torchrun's one thread each."""
    if IS_GPU and _host_memory.available() < 48 * GB:
        pytest.skip("two members with 1B parameters need 48 GB of main memory")
    if IS_GPU and torch.cuda.mem_get_info()[0] < 20 * GB:
        pytest.skip("two members with 1B parameters need 20 GB of the GPU")
    with Cluster(tmp_path, 2) as cluster:
        enter = ["env", "OMP_NUM_THREADS=1"]
        members = [cluster.spawn(k, MEMBER, mode, enter=enter) for k in range(2)]
        first, second = (json.loads(member.stdout.readline()) for member in members)
    assert first["digest"] == second["digest"] != first["digest_before"]
    what = f"{mode}, {first['parameters'] / 1e6:,.0f}M parameters on {DEVICE}"
    figure(what, "s a round", first["round"], "torch's copies alone", first["copies"])
