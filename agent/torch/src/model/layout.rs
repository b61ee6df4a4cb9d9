//! The names and sizes of each family's tensors, which also decide what a checkpoint may contain.

use super::Config;
use super::family::Family;

/// The prefixes that a checkpoint may put before the base model's tensor names.
pub const TENSOR_PREFIXES: [&str; 3] = ["", "model.", "transformer."];
pub const LM_HEAD: &str = "lm_head.weight";
pub const POSITION_EMBEDDINGS: &str = "wpe.weight";
pub const EMBEDDING_NORM: &str = "word_embeddings_layernorm";
pub const BLOOM_QKV: &str = "self_attention.query_key_value";

/// Constant buffers that older releases of transformers saved. They are ignored.
const LEGACY_BUFFERS: [&str; 3] = ["rotary_emb.inv_freq", "attn.bias", "attn.masked_bias"];
/// TRL's value head stands beside the language model's, and changes no logit.
const VALUE_HEAD_PREFIX: &str = "v_head.";

/// Linear layers that read the same input, and are computed as one.
pub struct Projection {
    /// Each layer's name and number of outputs.
    pub parts: Vec<(&'static str, i64)>,
    pub inputs: i64,
    pub has_bias: bool,
}

/// Where one family's checkpoints keep each layer.
pub struct Layout {
    pub embeddings: &'static str,
    pub final_norm: &'static str,
    /// The prefix before a block's index. The names below are relative to a block.
    pub blocks: &'static str,
    pub attention_norm: &'static str,
    pub qkv: Projection,
    /// The per-head norms of the queries and of the keys.
    pub qk_norms: Option<[&'static str; 2]>,
    pub attention_output: Projection,
    pub mlp_norm: &'static str,
    pub up: Projection,
    pub down: Projection,
}

impl Layout {
    pub fn of(config: &Config) -> Self {
        let hidden_size = config.hidden_size;
        let intermediate_size = config.intermediate_size;
        let q_size = config.num_attention_heads * config.head_dim;
        let kv_size = config.num_key_value_heads * config.head_dim;
        let projection = |parts: &[(&'static str, i64)], inputs, has_bias| Projection {
            parts: parts.to_vec(),
            inputs,
            has_bias,
        };
        match config.family {
            Family::Gpt2 => Self {
                embeddings: "wte.weight",
                final_norm: "ln_f",
                blocks: "h",
                attention_norm: "ln_1",
                qkv: projection(&[("attn.c_attn", 3 * q_size)], hidden_size, true),
                qk_norms: None,
                attention_output: projection(&[("attn.c_proj", hidden_size)], q_size, true),
                mlp_norm: "ln_2",
                up: projection(&[("mlp.c_fc", intermediate_size)], hidden_size, true),
                down: projection(&[("mlp.c_proj", hidden_size)], intermediate_size, true),
            },
            Family::Bloom => Self {
                embeddings: "word_embeddings.weight",
                final_norm: "ln_f",
                blocks: "h",
                attention_norm: "input_layernorm",
                qkv: projection(&[(BLOOM_QKV, 3 * q_size)], hidden_size, true),
                qk_norms: None,
                attention_output: projection(
                    &[("self_attention.dense", hidden_size)],
                    q_size,
                    true,
                ),
                mlp_norm: "post_attention_layernorm",
                up: projection(
                    &[("mlp.dense_h_to_4h", intermediate_size)],
                    hidden_size,
                    true,
                ),
                down: projection(
                    &[("mlp.dense_4h_to_h", hidden_size)],
                    intermediate_size,
                    true,
                ),
            },
            Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 => {
                let qkv = [
                    ("self_attn.q_proj", q_size),
                    ("self_attn.k_proj", kv_size),
                    ("self_attn.v_proj", kv_size),
                ];
                let output = [("self_attn.o_proj", hidden_size)];
                let up = [
                    ("mlp.gate_proj", intermediate_size),
                    ("mlp.up_proj", intermediate_size),
                ];
                let down = [("mlp.down_proj", hidden_size)];
                Self {
                    embeddings: "embed_tokens.weight",
                    final_norm: "norm",
                    blocks: "layers",
                    attention_norm: "input_layernorm",
                    qkv: projection(&qkv, hidden_size, config.has_qkv_bias),
                    qk_norms: (config.family == Family::Qwen3)
                        .then_some(["self_attn.q_norm", "self_attn.k_norm"]),
                    attention_output: projection(&output, q_size, config.has_output_bias),
                    mlp_norm: "post_attention_layernorm",
                    up: projection(&up, hidden_size, config.has_mlp_bias),
                    down: projection(&down, intermediate_size, config.has_mlp_bias),
                }
            }
        }
    }
}

/// The names, without a prefix, of every tensor that the model reads.
pub fn tensor_names(config: &Config) -> Vec<String> {
    let layout = Layout::of(config);
    let norm_has_bias = !config.is_llama_like();
    let mut in_block = Vec::new();
    for projection in [
        &layout.qkv,
        &layout.attention_output,
        &layout.up,
        &layout.down,
    ] {
        let parts = projection.parts.iter();
        in_block.extend(parts.map(|(name, _)| (*name, projection.has_bias)));
    }
    let norms = [layout.attention_norm, layout.mlp_norm].into_iter();
    let norms = norms.chain(layout.qk_norms.into_iter().flatten());
    in_block.extend(norms.map(|name| (name, norm_has_bias)));

    let mut names = vec![layout.embeddings.to_owned(), LM_HEAD.to_owned()];
    let mut modules = vec![(layout.final_norm.to_owned(), norm_has_bias)];
    match config.family {
        Family::Gpt2 => names.push(POSITION_EMBEDDINGS.to_owned()),
        Family::Bloom => modules.push((EMBEDDING_NORM.to_owned(), norm_has_bias)),
        _ => {}
    }
    for block in 0..config.num_hidden_layers {
        for (name, has_bias) in &in_block {
            modules.push((format!("{}.{block}.{name}", layout.blocks), *has_bias));
        }
    }
    for (module, has_bias) in modules {
        names.push(format!("{module}.weight"));
        names.extend(has_bias.then(|| format!("{module}.bias")));
    }
    names
}

/// Whether a tensor that the model does not read is known to change nothing.
pub fn is_inert_tensor(name: &str) -> bool {
    let ends_with = |buffer| name.strip_suffix(buffer).is_some_and(|m| m.ends_with('.'));
    LEGACY_BUFFERS.into_iter().any(ends_with) || name.starts_with(VALUE_HEAD_PREFIX)
}
