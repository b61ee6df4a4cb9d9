"""Each family's arithmetic, forward and backward, against transformers'."""

import copy

import pytest
import torch

import zwerm
from harness import Cluster
from served import VOCABULARY, Tiny, build, largest_gap

# More than one chunk, and more than the first size of a cache.
PROMPT, ANSWER = 270, 12
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SHORT = {"original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}


def rope(kind, **numbers):
    return {"rope_parameters": PLAIN_ROPE | {"rope_type": kind} | numbers}


def without_rope_scaling(model):
    return build("llama", blocks=4, rope_parameters=PLAIN_ROPE)


def without_window(model):
    return build(model.config.model_type, blocks=4, sliding_window=None)


def without_biases(model):
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.zero_()
    return model


def without_head_norms(model):
    for block in model.model.layers:
        block.self_attn.q_norm = block.self_attn.k_norm = torch.nn.Identity()
    return model


def without_alibi(model):
    def flatten(_, given, named):
        return given, named | {"alibi": 0 * named["alibi"]}

    for block in model.transformer.h:
        block.register_forward_pre_hook(flatten, with_kwargs=True)
    return model


VARIANTS = {
    "llama3": ("llama", rope("llama3", **LLAMA3), [without_rope_scaling]),
    "linear": ("llama", rope("linear", factor=4.0), [without_rope_scaling]),
    "yarn": ("llama", rope("yarn", factor=64.0, **SHORT), [without_rope_scaling]),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}, [without_biases]),
    "mistral": ("mistral", {"sliding_window": 9}, [without_window]),
    "qwen2": ("qwen2", WINDOWS, [without_biases, without_window]),
    "qwen3": ("qwen3", {"head_dim": 32}, [without_head_norms]),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [without_biases]),
    "bloom": ("bloom", {}, [without_alibi, without_biases]),
}


@pytest.fixture(scope="module", params=["", "avx2", "libtorch"])
def engines(request, tmp_path_factory):
    """With ``libtorch``, the CPU runs the code that a GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZWERM_TORCH_KERNELS", request.param)
        with Cluster(tmp_path_factory.mktemp("engines"), 2) as cluster:
            cluster.kernels = request.param
            yield cluster


def prompts(count=2):
    dice = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (count, PROMPT), generator=dice)


def around_blocks(model, ids):
    """The first block's input, and a function from that to transformers' logits."""
    first = model(ids, output_hidden_states=True).hidden_states[0]
    base = model.base_model
    blocks = base.h if hasattr(base, "h") else base.layers

    def logits(x):
        swap = blocks[0].register_forward_pre_hook(lambda _, given: (x, *given[1:]))
        with swap:
            return model(ids, use_cache=False).logits

    return first.clone().requires_grad_(), logits


def through_zwerm(tiny, x, **options):
    base = tiny.model.base_model
    norm = base.ln_f if hasattr(base, "ln_f") else base.norm
    remote = zwerm.RemoteBlocks(tiny.name, agent=tiny.cluster.socket(0), **options)
    return tiny.model.lm_head(norm(remote(x)))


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
