"""Each family's arithmetic, forward and backward, against transformers'."""

import copy

import pytest
import torch

import zwerm
from harness import Cluster
from serving.families import ANSWER, VARIANTS, around_blocks, prompts, through_zwerm
from serving.models import Tiny, build, largest_gap


@pytest.fixture(scope="module", params=["", "avx2", "libtorch"])
def engines(request, tmp_path_factory):
    """With ``libtorch``, the CPU runs the code that a GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZWERM_TORCH_KERNELS", request.param)
        with Cluster(tmp_path_factory.mktemp("engines"), 2) as cluster:
            cluster.kernels = request.param
            yield cluster


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_gradients_are_those_of_transformers(engines, name):
    family, options, ablations = VARIANTS[name]
    model, ids = build(family, blocks=4, **options), prompts()
    x, expected = around_blocks(model, ids)
    with Tiny(engines, name, model, max_shard_size="100KB") as tiny:
        assert len(list(tiny.folder.glob("*.safetensors"))) > 2
        tiny.start("n0,n1", "--blocks", 2)
        found, logits = through_zwerm(tiny, x), expected(x)
        assert (found - logits).abs().max() < 1e-4

        outer = torch.randn_like(logits)
        ours, theirs = (torch.autograd.grad(y, x, outer)[0] for y in (found, logits))
        assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()

        prompt = ids[0].tolist()
        answer, tops = tiny.decode(prompt, ANSWER)
    assert largest_gap(model, prompt, answer, tops) < 1e-4

    for ablation in ablations:
        lesser = ablation(copy.deepcopy(model))
        assert (found - lesser(ids).logits).abs().max() > 1e-2, ablation
        assert largest_gap(lesser, prompt, answer, tops) > 1e-2, ablation


@pytest.mark.parametrize(
    ("stored", "dtype", "least", "most"),
    [
        (torch.bfloat16, "f32", 0, 1e-5),
        (torch.float16, "f32", 0, 1e-5),
        (torch.float32, "bf16", 1e-4, 0.05),
        (torch.bfloat16, "int8", 1e-4, 0.05),
    ],
)
def test_narrow_weights_cost_only_their_rounding(engines, stored, dtype, least, most):
    model = build(blocks=2).to(stored)
    with Tiny(engines, f"{dtype}-{stored}", model) as tiny:
        tiny.model = model.from_pretrained(tiny.folder, dtype=torch.float32)
        x, expected = around_blocks(tiny.model, prompts(1))
        tiny.start("n0", "--dtype", dtype)
        pair = through_zwerm(tiny, x), expected(x)
        outer = torch.randn_like(pair[0])
        gradients = [torch.autograd.grad(y, x, outer)[0] for y in pair]
        assert len(tiny.raw("w1 w2", 3).ids()) == 3
    for ours, theirs in (pair, gradients):
        assert least <= (ours - theirs).norm() / theirs.norm() < most


@pytest.mark.quick
def test_remote_blocks_take_any_span_and_refuse_what_cannot_pass(cluster):
    with Tiny(cluster) as tiny:
        tiny.start("n1,n2", "--blocks", 3)
        states = tiny.model(prompts(5), output_hidden_states=True).hidden_states
        middle = zwerm.RemoteBlocks("tiny", 2, 5, agent=cluster.socket(3))
        assert len(middle) == 3
        assert torch.allclose(middle(states[2]), states[5], atol=1e-4, rtol=1e-4)
        assert middle(states[2].bfloat16()).dtype == torch.bfloat16

        with pytest.raises(zwerm.InvalidArgument, match=r"\(batch, tokens, 48\)"):
            middle(torch.zeros(1, 3, 47))
        with pytest.raises(zwerm.InvalidArgument, match="the context of tiny is 4096"):
            middle(torch.zeros(1, 4097, 48))
        with pytest.raises(zwerm.InvalidArgument, match="no span of the 6 blocks"):
            zwerm.RemoteBlocks("tiny", 2, 7, agent=cluster.socket(3))
        with pytest.raises(zwerm.InvalidArgument, match="timeout is 'soon'"):
            zwerm.RemoteBlocks("tiny", agent=cluster.socket(3), timeout="soon")
        patient = zwerm.RemoteBlocks("tiny", agent=cluster.socket(3), timeout="5m")
        assert patient.timeout == 300
        with pytest.raises(zwerm.Error, match="the cluster serves tiny"):
            zwerm.RemoteBlocks("other", agent=cluster.socket(3))
