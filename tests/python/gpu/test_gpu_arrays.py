"""Tensors and CuPy's arrays on the device, and jobs that meet at a store."""

import os
import subprocess
import sys

import pytest
import torch

import zwerm
from averaging.steps import average, within_one_ulp
from gpu.device import DEVICE, IS_GPU, needs_gpu
from harness import LIMIT
from sharing.graphs import attach_sharers, mix, set_graph
from stores.clients import Store
from zwerm.data import CudaPrefetcher

TORCH_JOB = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
total = torch.tensor([1.0 + rank], device=device)
dist.all_reduce(total)
print(int(total))
dist.destroy_process_group()
"""
CUPY_JOB = """
import os, cupy, cupyx.distributed
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
cupy.cuda.Device(rank).use()
group = cupyx.distributed.init_process_group(size, rank)
total = cupy.zeros(1, "f")
group.all_reduce(cupy.full(1, 1 + rank, "f"), total)
group.barrier()
print(int(total[0]))
"""
RANKS = min(2, torch.cuda.device_count()) or 2


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_of_any_layout_take_the_mean(cluster, dtype):
    def tensors():
        # The first is copied in several slices.
        large = torch.randn(4100, 4200, device=DEVICE).to(dtype)
        return [large, torch.randn(900, 700, device=DEVICE).to(dtype).T, torch.randn(3)]

    members = [tensors(), tensors()]
    exact = [(a.double() + b.double()) / 2 for a, b in zip(*members, strict=True)]
    averagers = cluster.attach(members)
    average(averagers)
    for member in members:
        assert all(map(within_one_ulp, member, exact))
    assert not IS_GPU or averagers[0]._member.buffers._means[0].is_pinned()


def test_neighbours_mix_their_tensors(cluster):
    set_graph(cluster, [(0, 1)])
    half = {"device": DEVICE, "dtype": torch.bfloat16}
    rows = [torch.full((900, 700), k, **half).T for k in (1.0, 3.0)]
    mix(attach_sharers(cluster, rows))
    assert all((row == 2).all() for row in rows)


def test_the_prefetcher_moves_nested_tensors():
    given = [{"x": [torch.full((1 << 20,), k)], "name": "a"} for k in range(20)]
    sums = [
        (batch["x"][0].device.type, int(batch["x"][0].sum()))
        for batch in CudaPrefetcher(given, DEVICE)
    ]
    assert sums == [(DEVICE, k << 20) for k in range(20)]


@needs_gpu
def test_cupy_arrays_are_averaged_and_mixed_in_place(cluster, cupy):
    arrays = [cupy.zeros((2000, 3000), "f").T for _ in range(2)]
    averagers = cluster.attach([[array] for array in arrays])
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):
            arrays[1] += 1
    average(averagers)
    assert all((array == 100).all() for array in arrays)
    with pytest.raises(zwerm.InvalidArgument, match="reversed view"):
        cluster.attach([[arrays[0][::-1]]])

    cluster.run += " mixed"
    set_graph(cluster, [(0, 1)])
    rows = [cupy.full(1000, k, "f") for k in (1, 3)]
    mix(attach_sharers(cluster, rows))
    assert all((row == 2).all() for row in rows)


@pytest.mark.parametrize("job", ["torch", pytest.param("cupy", marks=needs_gpu)])
def test_a_job_meets_at_a_store(cluster, request, job):
    if job == "cupy":
        request.getfixturevalue("cupy")

    def start(rank):
        variables = store.opened["launch"][f"n{rank}"]["variables"] | {
            "RANK": str(rank),
            "WORLD_SIZE": str(RANKS),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "CUPYX_DISTRIBUTED_HOST": "127.0.0.1",
            "CUPYX_DISTRIBUTED_PORT": str(store.ports[rank]),
        }
        source = CUPY_JOB if job == "cupy" else TORCH_JOB
        command = ["timeout", str(2 * LIMIT), sys.executable, "-c", source]
        return subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )

    with Store(cluster, "--world-size", str(RANKS)) as store:
        ranks = [start(rank) for rank in range(RANKS)]
        totals = [rank.communicate()[0].split()[-1:] for rank in ranks]
        assert totals == [[str(sum(range(RANKS + 1)))]] * RANKS
        assert [rank.returncode for rank in ranks] == [0] * RANKS
        if job == "cupy":
            assert "nccl_id" in str(store("show"))
