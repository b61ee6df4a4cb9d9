//! A Llama-shaped language model, with the weights and the arithmetic of Hugging Face's.
//!
//! The served [`crate::model`] cannot stand in for it: that fuses and packs its weights, which are
//! frozen.

use serde::{Deserialize, Serialize};
use tch::nn::{Init, Path};
use tch::{Device, Kind, Tensor};

const FIRST_WEIGHTS: Init = Init::Randn {
    mean: 0.0,
    stdev: 0.02,
};

/// Its fields are named as in `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    pub num_attention_heads: i64,
    pub num_key_value_heads: i64,
    pub max_position_embeddings: i64,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
}

impl Config {
    fn head_size(&self) -> i64 {
        self.hidden_size / self.num_attention_heads
    }
}

struct Linear(Tensor);

impl Linear {
    fn new(path: Path, inputs: i64, outputs: i64) -> Self {
        Self(path.var("weight", &[outputs, inputs], FIRST_WEIGHTS))
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.0, None::<Tensor>)
    }
}

struct Norm {
    weight: Tensor,
    epsilon: f64,
}

impl Norm {
    fn new(path: Path, config: &Config) -> Self {
        Self {
            weight: path.ones("weight", &[config.hidden_size]),
            epsilon: config.rms_norm_eps,
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(self.weight.size(), Some(&self.weight), self.epsilon)
    }
}

/// The rotation that gives queries and keys their positions.
struct Rotary {
    cos: Tensor,
    sin: Tensor,
}

impl Rotary {
    fn new(config: &Config, length: i64, device: Device) -> Self {
        let (size, floats) = (config.head_size(), (Kind::Float, device));
        let exponents = Tensor::arange_start_step(0, size, 2, floats) / size as f64;
        let rates = (exponents * -config.rope_theta.ln()).exp();
        let angles = Tensor::arange(length, floats).outer(&rates).repeat([1, 2]);
        Self {
            cos: angles.cos(),
            sin: angles.sin(),
        }
    }

    fn turn(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        x * &self.cos + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * &self.sin
    }
}

struct Block {
    head_size: i64,
    before_attention: Norm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    before_mlp: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(path: &Path, config: &Config) -> Self {
        let (attention, mlp) = (path / "self_attn", path / "mlp");
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let shared = config.num_key_value_heads * config.head_size();
        Self {
            head_size: config.head_size(),
            before_attention: Norm::new(path / "input_layernorm", config),
            query: Linear::new(&attention / "q_proj", hidden, hidden),
            key: Linear::new(&attention / "k_proj", hidden, shared),
            value: Linear::new(&attention / "v_proj", hidden, shared),
            output: Linear::new(&attention / "o_proj", hidden, hidden),
            before_mlp: Norm::new(path / "post_attention_layernorm", config),
            gate: Linear::new(&mlp / "gate_proj", hidden, wide),
            up: Linear::new(&mlp / "up_proj", hidden, wide),
            down: Linear::new(&mlp / "down_proj", wide, hidden),
        }
    }

    /// `x` is batch × positions × hidden size.
    fn forward(&self, x: &Tensor, rotary: &Rotary) -> Tensor {
        let normed = self.before_attention.forward(x);
        let heads = |projection: &Linear| {
            let flat = projection.forward(&normed);
            flat.unflatten(-1, [-1, self.head_size]).transpose(1, 2)
        };
        let (query, key) = (
            rotary.turn(&heads(&self.query)),
            rotary.turn(&heads(&self.key)),
        );
        let (causal, grouped) = (true, true);
        let attended = Tensor::scaled_dot_product_attention(
            &query,
            &key,
            &heads(&self.value),
            None::<Tensor>,
            0.0,
            causal,
            None,
            grouped,
        );
        let x = x + self.output.forward(&attended.transpose(1, 2).flatten(2, 3));
        let normed = self.before_mlp.forward(&x);
        let gated = self.gate.forward(&normed).silu() * self.up.forward(&normed);
        x + self.down.forward(&gated)
    }
}

pub struct Llama {
    config: Config,
    embeddings: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

impl Llama {
    pub fn new(root: &Path, config: Config) -> Self {
        let (body, shape) = (root / "model", [config.vocab_size, config.hidden_size]);
        let block = |index| Block::new(&(&body / "layers" / index), &config);
        Self {
            embeddings: (&body / "embed_tokens").var("weight", &shape, FIRST_WEIGHTS),
            blocks: (0..config.num_hidden_layers).map(block).collect(),
            norm: Norm::new(&body / "norm", &config),
            head: Linear::new(root / "lm_head", config.hidden_size, config.vocab_size),
            config,
        }
    }

    /// From tokens, batch × positions, to the logits of the token after each.
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        let rotary = Rotary::new(&self.config, tokens.size()[1], tokens.device());
        let embedded = Tensor::embedding(&self.embeddings, tokens, -1, false, false);
        let hidden = (self.blocks.iter()).fold(embedded, |x, block| block.forward(&x, &rotary));
        self.head.forward(&self.norm.forward(&hidden))
    }
}
