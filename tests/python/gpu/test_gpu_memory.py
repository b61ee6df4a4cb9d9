"""A device's memory: reserved before it is promised, and run out of by one request.

On a GPU these tests fill the card, so nothing else may use it meanwhile.
"""

import resource
from contextlib import contextmanager

import pytest
import torch

import zwerm
from gpu.device import IS_GPU, SERVER, needs_gpu
from harness import Cluster, memory, until
from serving.models import CONTEXT, Tiny, build, spell
from zwerm import _host_memory

MB = 10**6


def free():
    return torch.cuda.mem_get_info()[0] if IS_GPU else _host_memory.available()


@contextmanager
def all_but(spare, pid=None):
    """Leaves that many bytes of the GPU, or of that process's address space."""
    if IS_GPU:
        ballast = torch.empty(free() - spare, dtype=torch.uint8, device="cuda")
        try:
            yield
        finally:
            del ballast
            torch.cuda.empty_cache()
    else:
        unlimited = resource.RLIM_INFINITY
        limit = memory(pid, "VmSize") + spare
        resource.prlimit(pid, resource.RLIMIT_AS, (limit, unlimited))
        yield
        resource.prlimit(pid, resource.RLIMIT_AS, (unlimited, unlimited))


@pytest.fixture
def node(tmp_path):
    with Cluster(tmp_path, 2) as cluster:
        yield cluster


def test_two_models_are_not_promised_the_same_memory(node):
    before = free()
    cache = ["--cache", f"{int(0.6 * before)}B", *SERVER]
    with Tiny(node, "first") as first, Tiny(node, "second") as second:
        first.start("n1", *cache)
        if IS_GPU:
            assert free() < 0.4 * before
        assert "does not fit" in second.refusal(*cache)
        second.start("n1", *SERVER)
        for tiny in (first, second):
            tiny.check(tiny.long(50, via=1), 50)


def test_a_server_may_grow_only_until_another_model_starts(node):
    with Tiny(node, "first") as first, Tiny(node, "second") as second:
        first.start("n1", "--blocks", 2, "--cache", "10MB", *SERVER)
        assert first.servers()["n1"]["room"] > 2
        second.start("n1", *SERVER)
        until(lambda: first.servers()["n1"]["room"] == 2, "its room to shrink")


@needs_gpu
def test_all_of_the_memory_can_be_asked_for(node):
    with Tiny(node) as tiny:
        tiny.start("n0", "--memory", "10TB", *SERVER)
        # A gigabyte is left for activations, and another for the head.
        assert 1500 * MB < free() < 2500 * MB
        tiny.check(tiny.long(20, via=1), 20)


def test_a_request_that_runs_out_of_memory_ends_alone(node):
    model = build(blocks=1, intermediate_size=16_384)
    with Tiny(node, model=model) as tiny:
        tiny.start("n0", *SERVER)
        pid = tiny.servers()["n0"]["pid"]
        blocks = zwerm.RemoteBlocks("tiny", agent=node.socket(0), timeout=20)
        small = torch.randn(1, 4, 48, requires_grad=True)
        blocks(small).sum().backward()
        # Its backward pass keeps 1 GB of activations.
        outputs = blocks(torch.randn(1, CONTEXT, 48, requires_grad=True))
        answer = tiny.long(400)
        with all_but(300 * MB, pid):
            with pytest.raises(zwerm.Error, match="out of memory"):
                outputs.sum().backward()
            answer.end()
            blocks(small).sum().backward()
        tiny.check(answer, 400)
        assert tiny.servers()["n0"]["pid"] == pid
        retried = {text.split()[1] for text in node.events("failover")}
        assert len(retried) == 1, "another request was disturbed"


@needs_gpu
def test_a_head_with_no_room_on_the_gpu_runs_on_the_cpu(node):
    with Tiny(node) as tiny:
        tiny.start("n0", *SERVER)
        tiny.check(tiny.long(20, via=1), 20)
        with all_but(100 * MB):
            tiny.check(tiny.raw(spell(tiny.PROMPT), 20), 20)
        (finding,) = until(lambda: node.findings("fast_path_off"), "the finding")
        assert "n0/head" in finding["text"] and "on the CPU" in finding["text"]


@needs_gpu
def test_a_full_gpu_is_named_and_costs_only_itself(node):
    with all_but(100 * MB), Tiny(node) as tiny:
        tiny.start("n0")
        servers = tiny.status()["servers"]
        assert len(servers) == max(1, torch.cuda.device_count() - 1)
        (finding,) = node.findings("gpu_unusable")
        assert "out of memory" in finding["text"]
        tiny.check(tiny.long(20), 20)
