"""Every key of a model's two configurations, and every tensor, against transformers."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)

from serving.models import (
    VOCABULARY,
    Answer,
    Tiny,
    amend,
    build,
    largest_gap,
    randomise,
    spell,
    unspell,
)

PROMPT = [*range(3, 33)]
FULL, SLIDING = "full_attention", "sliding_attention"

# For each key that is honoured, a value that is not transformers' default.
ROTARY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "hidden_act": "relu",
    "max_position_embeddings": 40,
    "rms_norm_eps": 0.1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "tie_word_embeddings": True,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
ABSOLUTE = {
    "vocab_size": VOCABULARY,
    "n_layer": 3,
    "n_head": 6,
    "layer_norm_epsilon": 0.1,
    "tie_word_embeddings": False,
}
HONOURED = {
    "llama": ROTARY | {"attention_bias": True, "mlp_bias": True},
    "mistral": ROTARY | {"sliding_window": 5},
    "qwen2": ROTARY | WINDOWS | {"max_window_layers": 1},
    "qwen3": ROTARY
    | WINDOWS
    | {"attention_bias": True, "layer_types": [SLIDING, FULL, SLIDING]},
    "gpt2": ABSOLUTE
    | {
        "n_embd": 48,
        "n_inner": 100,
        "n_positions": 40,
        "activation_function": "relu",
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "bloom": ABSOLUTE
    | {"hidden_size": 48, "apply_residual_connection_post_layernorm": True},
}
# One of these overrides the other, so the Qwens, which share the code, try one each.
HONOURED_BY_KIN = {"qwen2": {"layer_types"}, "qwen3": {"max_window_layers"}}
# These show in something other than the logits.
NOT_IN_LOGITS = {"max_position_embeddings", "tie_word_embeddings"}

HARMLESS = {
    "_name_or_path": "elsewhere",
    "attention_dropout": 0.5,
    "attn_pdrop": 0.5,
    "bos_token_id": 5,
    "chunk_size_feed_forward": 2,
    "dtype": "float16",
    "embd_pdrop": 0.5,
    "hidden_dropout": 0.5,
    "id2label": {"0": "a", "1": "b", "2": "c"},
    "initializer_range": 0.5,
    "label2id": {"a": 0, "b": 1, "c": 2},
    "output_attentions": True,
    "output_hidden_states": True,
    "pad_token_id": 6,
    "pretraining_tp": 2,
    "problem_type": "regression",
    "reorder_and_upcast_attn": True,
    "resid_pdrop": 0.5,
    "return_dict": False,
    "summary_activation": "tanh",
    "summary_first_dropout": 0.5,
    "summary_proj_to_labels": False,
    "summary_type": "mean",
    "summary_use_proj": False,
    "transformers_version": "4.0.0",
    "use_cache": False,
}
REFUSED = {
    "add_cross_attention": True,
    "is_encoder_decoder": True,
    "slow_but_exact": True,
}
# Each has a test of its own below.
ELSEWHERE = {"architectures", "eos_token_id", "model_type"}


def reload(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=torch.float32)


def dry_run(tiny, status=0):
    return str(tiny.start("n1", "--dry-run", status=status))


def differs_without(key, family, model, served):
    """Whether transformers' default for the key gives other logits, or other shapes."""
    others = {k: v for k, v in HONOURED[family].items() if k != key}
    try:
        config = AutoConfig.for_model(family, **others)
        with torch.device("meta"):
            shapes = AutoModelForCausalLM.from_config(config).state_dict()
    except Exception:  # noqa: BLE001 (the default does not fit the other sizes)
        return True
    if SLIDING in others.get("layer_types", ()) and config.sliding_window is None:
        return True
    weights = model.state_dict()
    if {k: w.shape for k, w in shapes.items()} != {
        k: w.shape for k, w in weights.items()
    }:
        return True
    lesser = randomise(config)
    lesser.load_state_dict(weights)
    return largest_gap(lesser, PROMPT, *served) > 1e-2


@pytest.mark.quick
@pytest.mark.parametrize("family", HONOURED)
def test_each_key_of_a_familys_config_is_honoured_harmless_or_refused(cluster, family):
    defaults = AutoConfig.for_model(family).to_dict()
    honoured = HONOURED[family]
    known = {
        *honoured,
        *HONOURED_BY_KIN.get(family, ()),
        *HARMLESS,
        *REFUSED,
        *ELSEWHERE,
    }
    assert set(defaults) <= known

    model = randomise(AutoConfig.for_model(family, **honoured))
    with Tiny(cluster, f"keys-{family}", model) as tiny:
        file = tiny.folder / "config.json"
        harmless = {key: HARMLESS[key] for key in defaults if key in HARMLESS}
        amend(file, harmless)
        (tiny.folder / "generation_config.json").write_text("{}")
        amend(file, {"eos_token_id": None})
        tiny.start("n0")
        served = tiny.decode(PROMPT, 20)
    # The context ends the answer, except in BLOOM, which has no key for it.
    assert len(served[0]) == (20 if family == "bloom" else 10)
    assert largest_gap(model, PROMPT, *served) < 1e-4
    for key in honoured.keys() - NOT_IN_LOGITS:
        assert differs_without(key, family, model, served), key

    # transformers agrees that the harmless ones are.
    amend(file, {"return_dict": True})
    assert largest_gap(reload(tiny), PROMPT, *served) < 1e-4

    refused = {key: REFUSED[key] for key in defaults if key in REFUSED}
    amend(file, refused | {"a_new_key": 1})
    message = dry_run(tiny, status=None)
    assert all(key in message for key in [*refused, "a_new_key", "not supported"])


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ("llama", {"sliding_window": 4}, "sliding_window is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "layer_types is wrong"),
        ("qwen3", {"layer_types": [FULL]}, "layer_types has 1 entries for 2 blocks"),
        ("gpt2", {"hidden_size": 96}, "hidden_size and n_embd differ"),
        (
            "qwen3",
            {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e6}}},
            "rope_parameters.full_attention is not supported",
        ),
    ],
)
def test_a_value_that_is_not_built_is_refused_by_name(cluster, family, change, words):
    tiny = Tiny(cluster, "odd", build(family, blocks=2))
    amend(tiny.folder / "config.json", change)
    assert words in dry_run(tiny, status=None)


def test_the_extra_keys_of_published_models_are_accepted(cluster):
    extras = {
        "llama": {"torch_dtype": "bfloat16", "max_sequence_length": 2048},
        "qwen2": {"use_mrope": False, "rope_scaling": None, "sliding_window": 131072},
        "bloom": {
            "n_embed": 48,
            "n_inner": None,
            "num_attention_heads": 6,
            "offset_alibi": 100,
            "seq_length": 2048,
            "unk_token_id": 0,
            "skip_bias_add_qkv": False,
            "attention_softmax_in_fp32": True,
            "bias_dropout_fusion": True,
            "masked_softmax_fusion": True,
            "skip_bias_add": True,
        },
    }
    for family, keys in extras.items():
        tiny = Tiny(cluster, f"extras-{family}", build(family, blocks=1))
        amend(tiny.folder / "config.json", keys)
        assert tiny.start("n1", "--dry-run")["fits"]


def test_mistrals_layer_types_choose_the_blocks_that_slide(cluster):
    model = build("mistral", blocks=2, sliding_window=5, head_dim=8)
    with Tiny(cluster, "alternating", model) as tiny:
        amend(tiny.folder / "config.json", {"layer_types": [FULL, SLIDING]})
        tiny.start("n0")
        served = tiny.decode(PROMPT, 5)
    assert largest_gap(reload(tiny), PROMPT, *served) < 1e-4
    assert largest_gap(model, PROMPT, *served) > 1e-2


@pytest.mark.parametrize(
    ("kind", "context"), [("linear", 64), ("yarn", 64), ("dynamic", 32)]
)
def test_rope_scaling_lengthens_the_context(cluster, kind, context):
    model = build(blocks=1, max_position_embeddings=32)
    with Tiny(cluster, f"scaled-{kind}", model) as tiny:
        scaling = {"rope_scaling": {"type": kind, "factor": 2.0}}
        amend(tiny.folder / "config.json", scaling)
        tiny.start("n0")
        served = tiny.decode(PROMPT, 100)
    assert len(PROMPT) + len(served[0]) == context
    assert largest_gap(reload(tiny), PROMPT, *served) < 1e-4


def change_tensors(tiny, add=(), remove=()):
    file = tiny.folder / "model.safetensors"
    kept = {k: w.clone() for k, w in load_file(file).items() if k not in remove}
    save_file(kept | dict(add), file, {"format": "pt"})


@pytest.mark.parametrize("remove", [(), ("model.embed_tokens.weight",)])
def test_a_tied_model_uses_the_output_layer_that_its_file_has(cluster, remove):
    with Tiny(cluster, f"tied-{len(remove)}", build(blocks=1)) as tiny:
        amend(tiny.folder / "config.json", {"tie_word_embeddings": True})
        buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
        change_tensors(tiny, buffer, remove)
        tiny.start("n0")
        served = tiny.decode(PROMPT, 5)
    assert largest_gap(reload(tiny), PROMPT, *served) < 1e-4
    assert (largest_gap(tiny.model, PROMPT, *served) < 1e-4) == (not remove)


def test_a_single_file_wins_over_stale_shards(cluster):
    model = build(blocks=1)
    with Tiny(cluster, "stale", build(blocks=1, seed=1), max_shard_size="20KB") as tiny:
        save_file(model.state_dict(), tiny.folder / "model.safetensors")
        tiny.start("n0")
        served = tiny.decode(PROMPT, 5)
    assert largest_gap(reload(tiny), PROMPT, *served) < 1e-4
    assert largest_gap(model, PROMPT, *served) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.input_layernorm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused_by_name(cluster, name):
    tiny = Tiny(cluster, "surplus", build(blocks=1))
    change_tensors(tiny, {name: torch.ones(48)})
    assert f"has the tensor {name}" in dry_run(tiny, status=None)


def test_an_index_with_a_tensor_that_would_be_left_out_is_refused(cluster):
    tiny = Tiny(cluster, "surplus-index", build(blocks=2), max_shard_size="50KB")
    amend(tiny.folder / "config.json", {"num_hidden_layers": 1})
    assert "index.json has the tensor model.layers.1." in dry_run(tiny, status=None)


def test_an_adapter_in_the_folder_is_refused(cluster):
    tiny = Tiny(cluster, "adapted", build(blocks=1))
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(tiny.model, lora).save_pretrained(tiny.folder)
    assert "it has an adapter_config.json" in tiny.refusal()


# The keys of generation_config.json that are honoured, in sets that can act together.
EVEN = [*range(0, VOCABULARY, 2)]
GREEDY = {
    "shaped": {
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 2,
        "suppress_tokens": EVEN[8:],
        "max_new_tokens": 60,
    },
    "new": {"eos_token_id": EVEN, "min_new_tokens": 7, "max_new_tokens": 9},
    "total": {"eos_token_id": EVEN, "min_length": 9, "max_length": 11},
}
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 12, "top_p": 0.8}
SAMPLING |= {"min_p": 0.4, "stop_strings": ["w1", "w2"]}
GENERATION_HARMLESS = {
    "_from_model_config": True,
    "assistant_confidence_threshold": 0.9,
    "assistant_early_exit": 1,
    "assistant_lookbehind": 3,
    "bos_token_id": 5,
    "cache_config": {},
    "cache_implementation": "static",
    "compile_config": {},
    "continuous_batching_config": {},
    "decoder_start_token_id": 5,
    "disable_compile": True,
    "early_stopping": True,
    "is_assistant": True,
    "length_penalty": 2.0,
    "low_memory": True,
    "max_cache_len": 100,
    "max_matching_ngram_size": 3,
    "num_assistant_tokens": 3,
    "num_assistant_tokens_schedule": "heuristic",
    "output_attentions": True,
    "output_hidden_states": True,
    "output_logits": True,
    "output_scores": True,
    "pad_token_id": 6,
    "prefill_chunk_size": 2,
    "prompt_lookup_num_tokens": 3,
    "renormalize_logits": True,
    "return_dict_in_generate": True,
    "speculation_type": "dflash",
    "target_lookbehind": 3,
    "transformers_version": "4.0.0",
    "use_cache": False,
    "use_mtp": True,
}
GENERATION_REFUSED = {
    "assistant_ensemble_weight": 0.5,
    "bad_words_ids": [[1, 2]],
    "begin_suppress_tokens": [1],
    "constraints": [1],
    "diversity_penalty": 0.5,
    "dola_layers": "high",
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.5,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "exponential_decay_length_penalty": [2, 1.5],
    "force_words_ids": [[1]],
    "forced_bos_token_id": 1,
    "forced_eos_token_id": 1,
    "guidance_scale": 2.0,
    "max_time": 1.0,
    "num_beam_groups": 2,
    "num_beams": 2,
    "num_return_sequences": 2,
    "penalty_alpha": 0.5,
    "remove_invalid_values": True,
    "sequence_bias": [[[1], 2.0]],
    "token_healing": True,
    "top_h": 0.5,
    "typical_p": 0.5,
    "watermarking_config": {},
}


def test_each_key_of_the_generation_config_is_accounted_for(cluster):
    honoured = {*SAMPLING, *(key for keys in GREEDY.values() for key in keys)}
    known = {*honoured, *GENERATION_HARMLESS, *GENERATION_REFUSED}
    assert set(GenerationConfig().to_dict()) == known

    tiny, refused = Tiny(cluster, "beams", build(blocks=1)), [*GENERATION_REFUSED]
    for start in range(0, len(refused), 7):
        some = {key: GENERATION_REFUSED[key] for key in refused[start : start + 7]}
        (tiny.folder / "generation_config.json").write_text(json.dumps(some))
        names = ", ".join(some)
        assert f"generation_config.json: {names} are not" in dry_run(tiny, status=None)


@pytest.mark.parametrize("name", GREEDY)
def test_generation_defaults_give_the_tokens_of_transformers(cluster, name):
    keys, prompts = GREEDY[name], [[k, k + 1] for k in range(1, 25, 3)]
    with Tiny(cluster, f"defaults-{name}", build(blocks=1)) as tiny:
        file = tiny.folder / "generation_config.json"
        if name == "total":
            # Older models have these keys in config.json.
            file.unlink()
            amend(tiny.folder / "config.json", keys)
        else:
            amend(file, GENERATION_HARMLESS | keys)
        tiny.start("n0")
        command = ["generate", tiny.name, "--raw", "--prompt"]
        answers = [Answer(cluster, 0, *command, spell(prompt)) for prompt in prompts]
        found = [answer.ids() for answer in answers]

    def expected(keys):
        made = (tiny.model.generate(torch.tensor([p]), **keys) for p in prompts)
        return [ids[0, 2:].tolist() for ids in made]

    assert found == expected(keys)
    for key in keys:
        assert found != expected({k: v for k, v in keys.items() if k != key}), key


def test_sampling_defaults_fill_in_what_a_request_leaves_open(cluster):
    tiny = Tiny(cluster, "sampled", build(blocks=1))
    amend(tiny.folder / "generation_config.json", SAMPLING)
    tiny.start("n0")
    with tiny, tiny.client() as client:

        def ask(**fields):
            asked = {"prompt": "w3 w4", "max_tokens": 20, "n": 16, "seed": 1}
            made = client.completions.create(
                model=tiny.name, **asked, extra_body=fields
            )
            return [choice.text for choice in made.choices]

        silent = ask()
        spelt_out = {
            key: SAMPLING[key] for key in ("temperature", "top_k", "top_p", "min_p")
        }
        assert silent == ask(**spelt_out, stop=SAMPLING["stop_strings"])
        turned_off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "stop": "x"}
        for key, value in turned_off.items():
            assert silent != ask(**{key: value}), key
        assert tiny.raw("w3 w4", 20, "--seed", 1).text() == silent[0]
        greedy = tiny.raw("w3 w4", 20, "--temperature", 0).text()
        assert [greedy] * 16 == ask(temperature=0) != silent

        # The tokens that can be drawn are those that transformers would draw from.
        options = {k: v for k, v in SAMPLING.items() if k != "stop_strings"}
        scores = tiny.model.generate(
            torch.tensor([[3, 4]]),
            max_new_tokens=1,
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        ).scores[0][0]
        drawn = (ask(max_tokens=1, seed=16 * k, stop="x") for k in range(12))
        drawn = {unspell(text)[0] for texts in drawn for text in texts}
        assert drawn == set(scores.isfinite().nonzero()[:, 0].tolist())


def test_a_model_that_asks_for_no_sampling_is_greedy_over_http(cluster):
    tiny = Tiny(cluster, "greedy", build(blocks=1))
    amend(tiny.folder / "generation_config.json", {"do_sample": False})
    tiny.start("n0")
    with tiny, tiny.client() as client:
        made = client.completions.create(model=tiny.name, prompt=list(tiny.PROMPT))
    tiny.check_ids(unspell(made.choices[0].text))
