//! Parses a model's `config.json`, for every family, into one [`Config`].
//!
//! Keys are read by allow-list: each is either honoured, known to change nothing, or refused.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tch::Kind;
use zwerm_core::serving::{MAX_BLOCKS, Shape};
use zwerm_proto::Failure;
use zwerm_proto::fields::Fields;

use super::family::{Family, take_family};
use super::rope::Rope;
use super::{GenerationConfig, inert_keys};

/// A larger size than this in `config.json` is refused.
const MAX_SIZE: i64 = 1 << 24;
/// BLOOM's config names no context length. This is the one that it was trained with.
const BLOOM_MAX_POSITIONS: i64 = 2_048;
/// transformers' defaults, for keys that `config.json` leaves out.
const QWEN3_HEAD_DIM: i64 = 128;
const DEFAULT_SLIDING_WINDOW: i64 = 4_096;
const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
}

/// A model's architecture. The names are transformers' for Llama, wherever it has one.
#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub num_hidden_layers: i64,
    pub hidden_size: i64,
    /// The context length: `max_position_embeddings`, or more with RoPE scaling.
    pub max_model_len: i64,
    pub vocab_size: i64,
    pub intermediate_size: i64,
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub norm_eps: f64,
    pub activation: Activation,
    pub rope: Option<Rope>,
    /// Each block's sliding window, if it has one.
    pub sliding_windows: Vec<Option<i64>>,
    /// Each block's factor on the attention scores.
    pub attention_scales: Vec<f64>,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// BLOOM's `apply_residual_connection_post_layernorm`.
    pub residual_after_norm: bool,
    pub tie_word_embeddings: bool,
    /// The dtype of the checkpoint's weights. A shard's header overrides what `config.json` says.
    pub weights_dtype: Kind,
    pub generation: GenerationConfig,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Config {
    /// `fields` is `config.json`, and `generation` is `generation_config.json`. A model without the
    /// latter has its generation keys in `fields`.
    pub fn parse(mut fields: Fields, generation: Option<Fields>) -> Result<Self> {
        let mut config = Self::take(&mut fields)?;
        inert_keys::ignore(&mut fields, config.family);
        match generation {
            None => config.generation = GenerationConfig::take(&mut fields)?,
            Some(mut generation_fields) => {
                config.generation = GenerationConfig::take(&mut generation_fields)?;
                generation_fields.finish().map_err(with_hint)?;
                let more: Vec<u32> = fields.take_list("eos_token_id")?;
                config.generation.eos_token_ids.extend(more);
                GenerationConfig::ignore_keys(&mut fields);
            }
        }
        fields.finish().map_err(with_hint)?;
        Ok(config)
    }

    /// Takes the keys that affect the logits out of `fields`.
    fn take(fields: &mut Fields) -> Result<Self> {
        use Family::{Bloom, Gpt2, Llama, Mistral, Qwen2, Qwen3};
        let family = take_family(fields)?;
        let is_gpt_like = matches!(family, Gpt2 | Bloom);
        let hidden_size = size(fields, &["hidden_size", "n_embd", "n_embed"], None)?;
        let blocks = size(fields, &["num_hidden_layers", "n_layer"], None)?;
        ensure!(
            blocks <= MAX_BLOCKS as i64,
            "it has over {MAX_BLOCKS} blocks"
        );
        let num_attention_heads = size(fields, &["num_attention_heads", "n_head"], None)?;
        let num_key_value_heads =
            size(fields, &["num_key_value_heads"], Some(num_attention_heads))?;
        let default_head_dim = if family == Qwen3 {
            QWEN3_HEAD_DIM
        } else {
            hidden_size / num_attention_heads
        };
        let head_dim = size(fields, &["head_dim"], Some(default_head_dim))?;
        ensure!(
            if is_gpt_like {
                num_attention_heads * head_dim == hidden_size
                    && num_key_value_heads == num_attention_heads
            } else {
                num_attention_heads % num_key_value_heads == 0 && head_dim % 2 == 0
            },
            "config.json: num_attention_heads, num_key_value_heads and head_dim do not fit together"
        );
        let max_positions = match family {
            Bloom => size(
                fields,
                &["max_position_embeddings", "seq_length"],
                Some(BLOOM_MAX_POSITIONS),
            )?,
            _ => size(fields, &["max_position_embeddings", "n_positions"], None)?,
        };
        let rope = (!is_gpt_like).then(|| Rope::take(fields, head_dim, max_positions));
        let rope = rope.transpose()?;
        let attention_bias =
            matches!(family, Llama | Qwen3) && take_flag(fields, "attention_bias", false)?;
        let scale = match family != Gpt2 || take_flag(fields, "scale_attn_weights", true)? {
            true => (head_dim as f64).powf(-0.5),
            false => 1.0,
        };
        let scales_by_layer =
            family == Gpt2 && take_flag(fields, "scale_attn_by_inverse_layer_idx", false)?;
        let weights_dtype: Option<String> = fields.take("dtype")?.or(fields.take("torch_dtype")?);
        let config = Self {
            family,
            num_hidden_layers: blocks,
            hidden_size,
            max_model_len: rope
                .as_ref()
                .map_or(max_positions, |rope| rope.max_model_len.min(MAX_SIZE)),
            vocab_size: size(fields, &["vocab_size"], None)?,
            intermediate_size: match is_gpt_like {
                true => size(fields, &["n_inner"], Some(4 * hidden_size))?,
                false => size(fields, &["intermediate_size"], None)?,
            },
            num_attention_heads,
            num_key_value_heads,
            head_dim,
            norm_eps: match is_gpt_like {
                true => fields.take("layer_norm_epsilon")?.unwrap_or(1e-5),
                false => fields.take("rms_norm_eps")?.unwrap_or(1e-6),
            },
            activation: take_activation(fields, family)?,
            rope,
            sliding_windows: match family {
                Mistral | Qwen2 | Qwen3 => take_windows(fields, family, blocks as usize)?,
                _ => vec![None; blocks as usize],
            },
            attention_scales: (1..=blocks)
                .map(|n| {
                    if scales_by_layer {
                        scale / n as f64
                    } else {
                        scale
                    }
                })
                .collect(),
            has_qkv_bias: attention_bias || family == Qwen2,
            has_output_bias: attention_bias,
            has_mlp_bias: family == Llama && take_flag(fields, "mlp_bias", false)?,
            residual_after_norm: family == Bloom
                && take_flag(fields, "apply_residual_connection_post_layernorm", false)?,
            tie_word_embeddings: take_flag(fields, "tie_word_embeddings", is_gpt_like)?,
            weights_dtype: match weights_dtype.as_deref() {
                Some("bfloat16") => Kind::BFloat16,
                Some("float16") => Kind::Half,
                _ => Kind::Float,
            },
            generation: GenerationConfig::default(),
        };
        ensure!(
            config.shape().is_sound(),
            "its hidden size of {hidden_size} is too large"
        );
        Ok(config)
    }

    pub fn shape(&self) -> Shape {
        Shape {
            family: format!("{:?}", self.family).to_lowercase(),
            blocks: self.num_hidden_layers as usize,
            hidden: self.hidden_size as usize,
            context: self.max_model_len as usize,
        }
    }

    /// Summarizes the architecture for the model's fingerprint. Nodes compare fingerprints, so the
    /// format must not change.
    pub fn identity(&self) -> String {
        let sizes = [
            self.num_hidden_layers,
            self.hidden_size,
            self.max_model_len,
            self.num_attention_heads,
            self.num_key_value_heads,
        ];
        let rope = self.rope.as_ref().map(Rope::identity);
        let Self {
            family,
            norm_eps,
            activation,
            ..
        } = self;
        let options = (
            &self.sliding_windows,
            &self.attention_scales,
            self.residual_after_norm,
            self.tie_word_embeddings,
        );
        format!("{family:?} {sizes:?} {norm_eps:e} {activation:?} {rope:?} {options:?}")
    }

    /// Whether the model has RMSNorm, RoPE and a gated MLP. GPT-2 and BLOOM have none of them.
    pub fn is_llama_like(&self) -> bool {
        self.rope.is_some()
    }
}

fn with_hint(refusal: Failure) -> Failure {
    refusal.hint("if it does not affect the answers, serve a copy of the model without that key")
}

/// Takes a size that has several possible key names. All that are present must agree.
fn size(fields: &mut Fields, names: &[&str], default: Option<i64>) -> Result<i64> {
    let mut found: Option<(&str, i64)> = None;
    for &name in names {
        let Some(size) = fields.take(name)? else {
            continue;
        };
        let (first, expected) = *found.get_or_insert((name, size));
        ensure!(size == expected, "config.json: {first} and {name} differ");
    }
    let Some(size) = found.map(|(_, size)| size).or(default) else {
        bail!("config.json has no {}", names[0]);
    };
    ensure!(
        (1..=MAX_SIZE).contains(&size),
        "config.json: {} is {size}",
        names[0]
    );
    Ok(size)
}

fn take_flag(fields: &mut Fields, name: &str, default: bool) -> Result<bool> {
    Ok(fields.take(name)?.unwrap_or(default))
}

fn take_activation(fields: &mut Fields, family: Family) -> Result<Activation> {
    let name: String = match family {
        Family::Bloom => return Ok(Activation::GeluTanh),
        Family::Gpt2 => fields
            .take("activation_function")?
            .unwrap_or("gelu_new".into()),
        _ => fields.take("hidden_act")?.unwrap_or("silu".into()),
    };
    Ok(match name.as_str() {
        "silu" | "swish" => Activation::Silu,
        "relu" => Activation::Relu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        _ => bail!("the activation \"{name}\" is not supported"),
    })
}

/// Returns each block's sliding window, from `layer_types` or else from `max_window_layers`.
fn take_windows(fields: &mut Fields, family: Family, blocks: usize) -> Result<Vec<Option<i64>>> {
    let (is_used, first_sliding) = match family {
        Family::Mistral => (true, 0),
        _ => (
            take_flag(fields, "use_sliding_window", false)?,
            fields
                .take("max_window_layers")?
                .unwrap_or(DEFAULT_MAX_WINDOW_LAYERS),
        ),
    };
    // Here null differs from absent: it turns the window off.
    let window = match is_used && fields.peek("sliding_window") != Some(&Value::Null) {
        true => Some(size(
            fields,
            &["sliding_window"],
            Some(DEFAULT_SLIDING_WINDOW),
        )?),
        false => None,
    };
    fields.ignore(&["sliding_window"]);
    let Some(types) = fields.take::<Vec<LayerType>>("layer_types")? else {
        let of_block = |block| window.filter(|_| block >= first_sliding);
        return Ok((0..blocks).map(of_block).collect());
    };
    ensure!(
        types.len() == blocks,
        "config.json: layer_types has {} entries for {blocks} blocks",
        types.len()
    );
    ensure!(
        window.is_some() || !types.contains(&LayerType::SlidingAttention),
        "config.json: layer_types has sliding_attention, and no sliding window is in use"
    );
    let of_type = |kind| window.filter(|_| kind == LayerType::SlidingAttention);
    Ok(types.into_iter().map(of_type).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_keeps_its_format() {
        let json = serde_json::json!({
            "model_type": "mistral", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 9,
            "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 100,
            "max_position_embeddings": 512, "sliding_window": 8,
        });
        let fields = Fields::new(serde_json::from_value(json).unwrap(), "");
        assert_eq!(
            Config::parse(fields, None).unwrap().identity(),
            "Mistral [2, 64, 512, 4, 2] 1e-6 Silu Some(\"-32.24 1.000\") \
             ([Some(8), Some(8)], [0.25, 0.25], false, false)"
        );
    }
}
