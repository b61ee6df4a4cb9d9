//! `config.json`, for each family. What would change the arithmetic and is not built is refused.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tch::Kind;
use zwerm_core::serving::{MAX_BLOCKS, Shape};
use zwerm_proto::FailureKind;

use super::Engine;
use super::positions::Rope;

const MAX_SIZE: i64 = 1 << 24;
/// BLOOM names no limit, and was trained on this.
const BLOOM_CONTEXT: i64 = 2_048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
    Bloom,
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub blocks: i64,
    pub hidden: i64,
    pub context: i64,
    pub vocabulary: i64,
    pub wide: i64,
    pub heads: i64,
    pub shared_heads: i64,
    pub head_size: i64,
    pub epsilon: f64,
    pub activation: Activation,
    pub rope: Option<Rope>,
    /// For each block, how many tokens one sees, itself included.
    pub windows: Vec<Option<i64>>,
    /// For each block, of the attention's scores.
    pub scales: Vec<f64>,
    pub has_input_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// BLOOM may add its residual after the norm.
    pub norms_residual: bool,
    pub is_tied: bool,
    pub stored: Kind,
    pub end_tokens: Value,
}

/// A JSON object in which null counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Value);

impl Fields<'_> {
    pub fn get<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).filter(|value| !value.is_null());
        let parsed = value.map(|value| serde_json::from_value(value.clone()));
        parsed
            .transpose()
            .with_context(|| format!("config.json: {name}"))
    }

    /// By the first of its names that is there.
    fn size(self, names: &[&str], default: Option<i64>) -> Result<i64> {
        let found = names.iter().find_map(|name| self.get(name).transpose());
        let size = found.transpose()?.or(default);
        let size = size.with_context(|| format!("config.json has no {}", names[0]))?;
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            "config.json: {} is {size}",
            names[0]
        );
        Ok(size)
    }

    fn flag(self, name: &str, default: bool) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(default))
    }
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        use Family::{Bloom, Gpt2, Llama, Mistral, Qwen2, Qwen3};
        let (fields, family) = (Fields(json), family(Fields(json))?);
        let is_old = matches!(family, Gpt2 | Bloom);
        let hidden = fields.size(&["hidden_size", "n_embd", "n_embed"], None)?;
        let blocks = fields.size(&["num_hidden_layers", "n_layer"], None)?;
        ensure!(
            blocks <= MAX_BLOCKS as i64,
            "it has over {MAX_BLOCKS} blocks"
        );
        let heads = fields.size(&["num_attention_heads", "n_head"], None)?;
        let shared_heads = fields.size(&["num_key_value_heads"], Some(heads))?;
        let usual = if family == Qwen3 { 128 } else { hidden / heads };
        let head_size = fields.size(&["head_dim"], Some(usual))?;
        ensure!(
            heads % shared_heads == 0
                && if is_old {
                    heads * head_size == hidden
                } else {
                    head_size % 2 == 0
                },
            "config.json: its heads do not fit its sizes"
        );
        let limits = ["max_position_embeddings", "n_positions", "seq_length"];
        let context = fields.size(&limits, (family == Bloom).then_some(BLOOM_CONTEXT))?;
        let rope = (!is_old).then(|| Rope::parse(fields, head_size, context));
        let attention_bias =
            matches!(family, Llama | Qwen3) && fields.flag("attention_bias", false)?;
        let epsilon = fields
            .get("rms_norm_eps")?
            .or(fields.get("layer_norm_epsilon")?);
        let scale = match fields.flag("scale_attn_weights", true)? {
            true => (head_size as f64).powf(-0.5),
            false => 1.0,
        };
        let fades = family == Gpt2 && fields.flag("scale_attn_by_inverse_layer_idx", false)?;
        let stored: Option<String> = fields.get("dtype")?.or(fields.get("torch_dtype")?);
        let config = Self {
            family,
            blocks,
            hidden,
            context,
            vocabulary: fields.size(&["vocab_size"], None)?,
            wide: fields.size(
                &["intermediate_size", "n_inner"][usize::from(is_old)..],
                is_old.then_some(4 * hidden),
            )?,
            heads,
            shared_heads,
            head_size,
            epsilon: epsilon.unwrap_or(if is_old { 1e-5 } else { 1e-6 }),
            activation: activation(fields, family)?,
            rope: rope.transpose()?,
            windows: match family {
                Mistral | Qwen2 | Qwen3 => windows(fields, family, blocks)?,
                _ => vec![None; blocks as usize],
            },
            scales: (1..=blocks)
                .map(|n| if fades { scale / n as f64 } else { scale })
                .collect(),
            has_input_bias: attention_bias || family == Qwen2,
            has_output_bias: attention_bias,
            has_mlp_bias: family == Llama && fields.flag("mlp_bias", false)?,
            norms_residual: family == Bloom
                && fields.flag("apply_residual_connection_post_layernorm", false)?,
            is_tied: fields.flag("tie_word_embeddings", is_old)?,
            stored: match stored.as_deref() {
                Some("bfloat16") => Kind::BFloat16,
                Some("float16") => Kind::Half,
                _ => Kind::Float,
            },
            end_tokens: json["eos_token_id"].clone(),
        };
        ensure!(
            config.shape().is_sound(),
            "its hidden size of {hidden} is too large"
        );
        Ok(config)
    }

    pub fn shape(&self) -> Shape {
        Shape {
            family: format!("{:?}", self.family).to_lowercase(),
            blocks: self.blocks as usize,
            hidden: self.hidden as usize,
            context: self.context as usize,
        }
    }

    /// Goes into proofs, which agents of different releases compare: its form must not change.
    pub fn identity(&self) -> String {
        let sizes = [
            self.blocks,
            self.hidden,
            self.context,
            self.heads,
            self.shared_heads,
        ];
        let rope = self.rope.as_ref().map(Rope::identity);
        let (family, epsilon, activation) = (self.family, self.epsilon, self.activation);
        let options = (
            &self.windows,
            &self.scales,
            self.norms_residual,
            self.is_tied,
        );
        format!("{family:?} {sizes:?} {epsilon:e} {activation:?} {rope:?} {options:?}")
    }

    /// Llama's kin: RMS norms, rotary positions and a gated MLP.
    pub fn is_modern(&self) -> bool {
        self.rope.is_some()
    }

    pub fn block_bytes(&self, engine: Engine) -> u64 {
        let attention = 2 * (self.heads + self.shared_heads) * self.head_size;
        let mlp = (2 + i64::from(self.is_modern())) * self.wide;
        let each = engine.weight_kind(self.stored).elt_size_in_bytes() as u64;
        (self.hidden as u64 * each).saturating_mul((attention + mlp) as u64)
    }

    pub fn token_bytes(&self, engine: Engine) -> u64 {
        (2 * self.shared_heads * self.head_size) as u64 * engine.kind().elt_size_in_bytes() as u64
    }
}

fn family(fields: Fields) -> Result<Family> {
    let unsupported = |what: String| {
        let failure = FailureKind::Usage.because(format!("{what} is not supported"));
        failure
            .hint("zwerm serves unquantized Llama, Mistral, Qwen2, Qwen3, GPT-2 and BLOOM models")
    };
    let name: String = (fields.get("model_type")?).context("config.json has no model_type")?;
    if fields.get::<Value>("quantization_config")?.is_some() {
        bail!(unsupported(
            "a checkpoint that is quantized already".to_owned()
        ));
    }
    Ok(match name.as_str() {
        "llama" => Family::Llama,
        "mistral" => Family::Mistral,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        "gpt2" => Family::Gpt2,
        "bloom" => Family::Bloom,
        _ => bail!(unsupported(format!("the architecture \"{name}\""))),
    })
}

fn activation(fields: Fields, family: Family) -> Result<Activation> {
    let name: String = match family {
        Family::Bloom => return Ok(Activation::GeluTanh),
        Family::Gpt2 => (fields.get("activation_function")?).unwrap_or("gelu_new".into()),
        _ => fields.get("hidden_act")?.unwrap_or("silu".into()),
    };
    Ok(match name.as_str() {
        "silu" | "swish" => Activation::Silu,
        "relu" => Activation::Relu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        _ => bail!("the activation \"{name}\" is not supported"),
    })
}

fn windows(fields: Fields, family: Family, blocks: i64) -> Result<Vec<Option<i64>>> {
    let is_mistral = family == Family::Mistral;
    let is_used = is_mistral || fields.flag("use_sliding_window", false)?;
    let window = match fields.0.get("sliding_window") {
        Some(Value::Null) => None,
        _ if !is_used => None,
        _ => Some(fields.size(&["sliding_window"], Some(4_096))?),
    };
    let kinds: Vec<String> = fields.get("layer_types")?.unwrap_or_default();
    let first = fields.get("max_window_layers")?.unwrap_or(28);
    let slides = |block: i64| match kinds.get(block as usize) {
        _ if is_mistral => true,
        Some(kind) => kind == "sliding_attention",
        None => block >= first,
    };
    Ok((0..blocks).map(|b| window.filter(|_| slides(b))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_is_as_it_was() {
        let json = serde_json::json!({
            "model_type": "mistral", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 9,
            "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 100,
            "max_position_embeddings": 512, "sliding_window": 8,
        });
        assert_eq!(
            Config::parse(&json).unwrap().identity(),
            "Mistral [2, 64, 512, 4, 2] 1e-6 Silu Some(\"-32.24 1.000\") \
             ([Some(8), Some(8)], [0.25, 0.25], false, false)"
        );
    }
}
