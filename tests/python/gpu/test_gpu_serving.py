"""Served models against transformers, and the worker's check of its fast paths."""

from pathlib import Path

import pytest
import torch

from gpu.device import DEVICE, IS_GPU, SERVER
from harness import Cluster, until
from serving.families import ANSWER, VARIANTS, around_blocks, prompts, through_zwerm
from serving.models import Tiny, build, largest_gap, spell

WEIGHTS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
HAS_AMPERE = IS_GPU and torch.cuda.get_device_capability() >= (8, 0)
CPU_FLAGS = set() if IS_GPU else set(Path("/proc/cpuinfo").read_text().split())
FAST_PATHS = {
    "avx512": "avx512f" in CPU_FLAGS,
    "avx2": "avx2" in CPU_FLAGS,
    "int8_kernel": HAS_AMPERE,
    "cpu_attention": "avx2" in CPU_FLAGS,
    "flash_attention": HAS_AMPERE,
    "fused_attention": True,
    "cpu_elementwise": "avx2" in CPU_FLAGS,
    "fused_norm": True,
}
"""Whether the device has each."""

# On a CPU, the test of each family is serving/test_families.py.
FAMILIES = list(VARIANTS) if IS_GPU else ["qwen2"]


def error(found, exact):
    return float(((found.float().cpu() - exact).norm() / exact.norm()).detach())


def logits_and_gradient(logits, x):
    found = logits(x)
    outer = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    return found, torch.autograd.grad(found, x, outer.to(found))[0]


def assert_right(tiny, narrow, most=None):
    """Its error is below ``most``, or else twice that of transformers in ``narrow``."""
    ids = prompts()
    exact = tiny.model = type(tiny.model).from_pretrained(tiny.folder, dtype="float32")
    x, logits = around_blocks(exact, ids)
    expected = logits_and_gradient(logits, x)
    found = logits_and_gradient(lambda x: through_zwerm(tiny, x), x)

    peer = type(exact).from_pretrained(tiny.folder, dtype=narrow).to(DEVICE)
    x, logits = around_blocks(peer, ids.to(DEVICE))
    rounded = logits_and_gradient(logits, x)
    for ours, theirs, right in zip(found, rounded, expected, strict=True):
        assert error(ours, right) < (most or 2 * error(theirs, right) + 1e-4)

    prompt = ids[0].tolist()
    answer, tops = tiny.decode(prompt, ANSWER)
    peers_gap = float((rounded[0].cpu() - expected[0]).abs().max().detach())
    allowed = 10 * most if most else 2 * peers_gap + 1e-3
    assert largest_gap(exact, prompt, answer, tops) < allowed


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=WEIGHTS.get)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_served_as_it_is_stored(cluster, name, stored):
    family, options, _ = VARIANTS[name]
    model = build(family, blocks=4, **options).to(stored)
    with Tiny(cluster, f"{name}-{WEIGHTS[stored]}", model) as tiny:
        tiny.start("n0,n1", "--blocks", 2, *SERVER)
        server = tiny.servers()["n0"]
        assert (server["dtype"], server["weights"]) == ("auto", WEIGHTS[stored])
        assert server["device"] == ("cuda:0" if IS_GPU else "cpu")
        # A CPU computes in f32, whatever is stored.
        assert_right(tiny, stored if IS_GPU else torch.float32)
        assert not cluster.findings("fast_path_off")


@pytest.mark.parametrize(
    ("stored", "dtype", "narrow", "most"),
    [
        (torch.float16, "auto", torch.float16, None),
        (torch.bfloat16, "f32", torch.float32, None),
        (torch.float32, "bf16", torch.bfloat16, None),
        (torch.bfloat16, "int8", torch.bfloat16, 0.08),
    ],
    ids=["f16", "widened", "narrowed", "int8"],
)
def test_other_types_cost_only_their_rounding(cluster, stored, dtype, narrow, most):
    model = build(blocks=2, intermediate_size=128).to(stored)
    with Tiny(cluster, dtype, model) as tiny:
        tiny.start("n0", "--dtype", dtype, *SERVER)
        assert_right(tiny, narrow, most)
        assert not cluster.findings("fast_path_off")


def test_requests_in_one_batch_get_their_own_answers(cluster):
    with Tiny(cluster, "batched") as tiny:
        tiny.start("n0", *SERVER)
        answers = [tiny.raw(spell(tiny.PROMPT), 100 + 10 * k) for k in range(6)]
        for k, answer in enumerate(answers):
            tiny.check(answer, 100 + 10 * k)


def sets_of_fast_paths():
    """The paths to corrupt in each case. Together they are all the device has."""
    paths = [path for path, is_there in FAST_PATHS.items() if is_there]
    # These take f32, so they never run in int8 once the CPU's matmul kernels are off.
    cpu_layers = [path for path in paths if path.startswith("cpu_")]
    others = [path for path in paths if path not in cpu_layers]
    return [spoilt for spoilt in (paths[:1], others, cpu_layers) if spoilt]


@pytest.mark.parametrize("spoilt", sets_of_fast_paths(), ids="+".join)
def test_a_wrong_fast_path_is_caught_and_the_answers_stay_right(
    tmp_path, monkeypatch, spoilt
):
    monkeypatch.setenv("ZWERM_TORCH_SPOIL", ",".join(spoilt))
    model = build(blocks=2, intermediate_size=128).bfloat16()
    with Cluster(tmp_path, 1) as cluster, Tiny(cluster, model=model) as tiny:
        tiny.start("n0", "--dtype", "int8", *SERVER)
        (finding,) = until(lambda: cluster.findings("fast_path_off"), "the finding")
        named = [path for path in FAST_PATHS if f"{path} is off" in finding["text"]]
        assert named == spoilt
        assert_right(tiny, torch.bfloat16, 0.08)
