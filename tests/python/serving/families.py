"""A small model of each family, and its logits by transformers and through zwerm."""

import torch

import zwerm
from serving.models import VOCABULARY, build

# More than one chunk.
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


def prompts(count=2):
    rng = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (count, PROMPT), generator=rng)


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
