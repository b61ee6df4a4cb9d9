//! The names of each family's tensors, and so which tensors a checkpoint may hold.

use super::Config;
use super::config::Family;

/// A whole model's tensors have one of these before the names that its base model gives them.
pub const PREFIXES: [&str; 3] = ["", "model.", "transformer."];
pub const OUTPUT: &str = "lm_head.weight";
pub const POSITIONS: &str = "wpe.weight";
pub const EMBEDDING_NORM: &str = "word_embeddings_layernorm";
pub const BLOOM_QKV: &str = "self_attention.query_key_value";

/// Constants that older releases of transformers saved, and now compute.
const BUFFERS: [&str; 3] = ["rotary_emb.inv_freq", "attn.bias", "attn.masked_bias"];
/// TRL's value head stands beside the language model's, and changes no logit.
const VALUE_HEAD: &str = "v_head.";

/// Linear layers that read the same input, and are computed as one.
pub struct Projection {
    /// Each one's name and outputs.
    pub parts: Vec<(&'static str, i64)>,
    pub inputs: i64,
    pub has_bias: bool,
}

pub struct Layout {
    pub embeddings: &'static str,
    pub final_norm: &'static str,
    /// Before each block's number. The names below are within a block.
    pub blocks: &'static str,
    pub attention_norm: &'static str,
    pub qkv: Projection,
    /// Of each query and each key.
    pub qk_norms: Option<[&'static str; 2]>,
    pub attention_output: Projection,
    pub mlp_norm: &'static str,
    pub up: Projection,
    pub down: Projection,
}

impl Layout {
    pub fn of(config: &Config) -> Self {
        let (hidden, intermediate) = (config.hidden, config.wide);
        let queries = config.heads * config.head_size;
        let keys = config.shared_heads * config.head_size;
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
                qkv: projection(&[("attn.c_attn", 3 * queries)], hidden, true),
                qk_norms: None,
                attention_output: projection(&[("attn.c_proj", hidden)], queries, true),
                mlp_norm: "ln_2",
                up: projection(&[("mlp.c_fc", intermediate)], hidden, true),
                down: projection(&[("mlp.c_proj", hidden)], intermediate, true),
            },
            Family::Bloom => Self {
                embeddings: "word_embeddings.weight",
                final_norm: "ln_f",
                blocks: "h",
                attention_norm: "input_layernorm",
                qkv: projection(&[(BLOOM_QKV, 3 * queries)], hidden, true),
                qk_norms: None,
                attention_output: projection(&[("self_attention.dense", hidden)], queries, true),
                mlp_norm: "post_attention_layernorm",
                up: projection(&[("mlp.dense_h_to_4h", intermediate)], hidden, true),
                down: projection(&[("mlp.dense_4h_to_h", hidden)], intermediate, true),
            },
            Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 => {
                let qkv = [
                    ("self_attn.q_proj", queries),
                    ("self_attn.k_proj", keys),
                    ("self_attn.v_proj", keys),
                ];
                let output = [("self_attn.o_proj", hidden)];
                let up = [
                    ("mlp.gate_proj", intermediate),
                    ("mlp.up_proj", intermediate),
                ];
                let down = [("mlp.down_proj", hidden)];
                Self {
                    embeddings: "embed_tokens.weight",
                    final_norm: "norm",
                    blocks: "layers",
                    attention_norm: "input_layernorm",
                    qkv: projection(&qkv, hidden, config.has_input_bias),
                    qk_norms: (config.family == Family::Qwen3)
                        .then_some(["self_attn.q_norm", "self_attn.k_norm"]),
                    attention_output: projection(&output, queries, config.has_output_bias),
                    mlp_norm: "post_attention_layernorm",
                    up: projection(&up, hidden, config.has_mlp_bias),
                    down: projection(&down, intermediate, config.has_mlp_bias),
                }
            }
        }
    }
}

/// The names, without a prefix, of every tensor that the model reads.
pub fn tensor_names(config: &Config) -> Vec<String> {
    let layout = Layout::of(config);
    let norm_has_bias = !config.is_modern();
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

    let mut names = vec![layout.embeddings.to_owned(), OUTPUT.to_owned()];
    let mut modules = vec![(layout.final_norm.to_owned(), norm_has_bias)];
    match config.family {
        Family::Gpt2 => names.push(POSITIONS.to_owned()),
        Family::Bloom => modules.push((EMBEDDING_NORM.to_owned(), norm_has_bias)),
        _ => {}
    }
    for block in 0..config.blocks {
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
    BUFFERS.into_iter().any(ends_with) || name.starts_with(VALUE_HEAD)
}
