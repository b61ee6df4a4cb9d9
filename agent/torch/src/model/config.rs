//! `config.json`, for each family. A key is honoured, is known to change nothing, or is refused.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tch::Kind;
use zwerm_core::serving::{MAX_BLOCKS, Shape};
use zwerm_proto::fields::Fields;
use zwerm_proto::{Failure, FailureKind};

use super::linear::SLICE;
use super::positions::Rope;
use super::{Engine, GenerationConfig, inert_keys};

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
    /// The type of its weights: as a shard shows it, or else as `config.json` says.
    pub stored: Kind,
    pub generation: GenerationConfig,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Config {
    /// `generation` is `generation_config.json`. A model without one has those keys in `fields`.
    pub fn parse(mut fields: Fields, generation: Option<Fields>) -> Result<Self> {
        let mut config = Self::take(&mut fields)?;
        inert_keys::ignore(&mut fields, config.family);
        match generation {
            None => config.generation = GenerationConfig::take(&mut fields)?,
            Some(mut own) => {
                config.generation = GenerationConfig::take(&mut own)?;
                own.finish().map_err(with_remedy)?;
                let more: Vec<u32> = fields.take_list("eos_token_id")?;
                config.generation.eos_token_ids.extend(more);
                GenerationConfig::ignore_keys(&mut fields);
            }
        }
        fields.finish().map_err(with_remedy)?;
        Ok(config)
    }

    /// Takes the keys that decide the arithmetic.
    fn take(fields: &mut Fields) -> Result<Self> {
        use Family::{Bloom, Gpt2, Llama, Mistral, Qwen2, Qwen3};
        let family = family(fields)?;
        let is_old = matches!(family, Gpt2 | Bloom);
        let hidden = size(fields, &["hidden_size", "n_embd", "n_embed"], None)?;
        let blocks = size(fields, &["num_hidden_layers", "n_layer"], None)?;
        ensure!(
            blocks <= MAX_BLOCKS as i64,
            "it has over {MAX_BLOCKS} blocks"
        );
        let heads = size(fields, &["num_attention_heads", "n_head"], None)?;
        let shared_heads = size(fields, &["num_key_value_heads"], Some(heads))?;
        let usual = if family == Qwen3 { 128 } else { hidden / heads };
        let head_size = size(fields, &["head_dim"], Some(usual))?;
        ensure!(
            if is_old {
                heads * head_size == hidden && shared_heads == heads
            } else {
                heads % shared_heads == 0 && head_size % 2 == 0
            },
            "config.json: num_attention_heads, num_key_value_heads and head_dim do not fit together"
        );
        let max_positions = match family {
            Bloom => size(
                fields,
                &["max_position_embeddings", "seq_length"],
                Some(BLOOM_CONTEXT),
            )?,
            _ => size(fields, &["max_position_embeddings", "n_positions"], None)?,
        };
        let rope = (!is_old).then(|| Rope::take(fields, head_size, max_positions));
        let rope = rope.transpose()?;
        let attention_bias =
            matches!(family, Llama | Qwen3) && flag(fields, "attention_bias", false)?;
        let scale = match family != Gpt2 || flag(fields, "scale_attn_weights", true)? {
            true => (head_size as f64).powf(-0.5),
            false => 1.0,
        };
        let fades = family == Gpt2 && flag(fields, "scale_attn_by_inverse_layer_idx", false)?;
        let stored: Option<String> = fields.take("dtype")?.or(fields.take("torch_dtype")?);
        let config = Self {
            family,
            blocks,
            hidden,
            context: rope
                .as_ref()
                .map_or(max_positions, |rope| rope.context.min(MAX_SIZE)),
            vocabulary: size(fields, &["vocab_size"], None)?,
            wide: match is_old {
                true => size(fields, &["n_inner"], Some(4 * hidden))?,
                false => size(fields, &["intermediate_size"], None)?,
            },
            heads,
            shared_heads,
            head_size,
            epsilon: match is_old {
                true => fields.take("layer_norm_epsilon")?.unwrap_or(1e-5),
                false => fields.take("rms_norm_eps")?.unwrap_or(1e-6),
            },
            activation: activation(fields, family)?,
            rope,
            windows: match family {
                Mistral | Qwen2 | Qwen3 => windows(fields, family, blocks as usize)?,
                _ => vec![None; blocks as usize],
            },
            scales: (1..=blocks)
                .map(|n| if fades { scale / n as f64 } else { scale })
                .collect(),
            has_input_bias: attention_bias || family == Qwen2,
            has_output_bias: attention_bias,
            has_mlp_bias: family == Llama && flag(fields, "mlp_bias", false)?,
            norms_residual: family == Bloom
                && flag(fields, "apply_residual_connection_post_layernorm", false)?,
            is_tied: flag(fields, "tie_word_embeddings", is_old)?,
            stored: match stored.as_deref() {
                Some("bfloat16") => Kind::BFloat16,
                Some("float16") => Kind::Half,
                _ => Kind::Float,
            },
            generation: GenerationConfig::default(),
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

    /// Of the output layer.
    pub fn output_bytes(&self, engine: Engine) -> u64 {
        let each = engine.weight_kind(self.stored).elt_size_in_bytes() as u64;
        (self.vocabulary * self.hidden) as u64 * each
    }

    /// What loading a block takes of main memory for a moment, beyond the block itself: some copies
    /// of a slice of a matrix, or of a whole one if it has to be reordered.
    pub fn loading_bytes(&self) -> u64 {
        let rows = match self.is_modern() {
            true => SLICE.min(self.hidden),
            false => self.hidden,
        };
        3 * 4 * (rows * self.wide.max(self.hidden)) as u64
    }

    pub fn token_bytes(&self, engine: Engine) -> u64 {
        (2 * self.shared_heads * self.head_size) as u64 * engine.kind().elt_size_in_bytes() as u64
    }
}

fn with_remedy(refusal: Failure) -> Failure {
    refusal.hint("if it does not affect the answers, serve a copy of the model without that key")
}

/// A size that goes by several names. Those that are given must agree.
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

fn flag(fields: &mut Fields, name: &str, default: bool) -> Result<bool> {
    Ok(fields.take(name)?.unwrap_or(default))
}

fn family(fields: &mut Fields) -> Result<Family> {
    let unsupported = |what: String| {
        let failure = FailureKind::Usage.because(format!("{what} is not supported"));
        failure
            .hint("zwerm serves unquantized Llama, Mistral, Qwen2, Qwen3, GPT-2 and BLOOM models")
    };
    let name: String = fields.require("model_type")?;
    if fields.take::<Value>("quantization_config")?.is_some() {
        bail!(unsupported(
            "a checkpoint that is quantized already".to_owned()
        ));
    }
    // A classifier shares its family's blocks, and has no output layer that predicts tokens.
    for class in fields.take_list::<String>("architectures")? {
        if !class.ends_with("ForCausalLM") && !class.ends_with("Model") {
            bail!(unsupported(format!("config.json: architectures: {class}")));
        }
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

fn activation(fields: &mut Fields, family: Family) -> Result<Activation> {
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

fn windows(fields: &mut Fields, family: Family, blocks: usize) -> Result<Vec<Option<i64>>> {
    let (is_used, first_sliding) = match family {
        Family::Mistral => (true, 0),
        _ => (
            flag(fields, "use_sliding_window", false)?,
            fields.take("max_window_layers")?.unwrap_or(28),
        ),
    };
    // Here null differs from absent: it turns the window off.
    let window = match is_used && fields.peek("sliding_window") != Some(&Value::Null) {
        true => Some(size(fields, &["sliding_window"], Some(4_096))?),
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
    fn the_identity_is_as_it_was() {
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
