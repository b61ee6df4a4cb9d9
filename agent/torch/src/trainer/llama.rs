//! A trainable Llama, with the same parameter names and arithmetic as transformers'.
//!
//! [`crate::model`] cannot be used for training, since it fuses, packs and freezes its weights.

use serde::{Deserialize, Serialize};
use tch::nn::{Init, Path};
use tch::{Device, Kind, Tensor};

const WEIGHT_INIT: Init = Init::Randn {
    mean: 0.0,
    stdev: 0.02,
};

/// The fields are named as in `config.json`.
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
    fn head_dim(&self) -> i64 {
        self.hidden_size / self.num_attention_heads
    }
}

struct Linear(Tensor);

impl Linear {
    fn new(path: Path, inputs: i64, outputs: i64) -> Self {
        Self(path.var("weight", &[outputs, inputs], WEIGHT_INIT))
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.0, None::<Tensor>)
    }
}

struct RmsNorm {
    weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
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

/// The cosines and sines of the rotary position embeddings.
struct Rope {
    cos: Tensor,
    sin: Tensor,
}

impl Rope {
    fn new(config: &Config, length: i64, device: Device) -> Self {
        let size = config.head_dim();
        let floats = (Kind::Float, device);
        let exponents = Tensor::arange_start_step(0, size, 2, floats) / size as f64;
        let inv_freq = (exponents * -config.rope_theta.ln()).exp();
        let angles = Tensor::arange(length, floats)
            .outer(&inv_freq)
            .repeat([1, 2]);
        Self {
            cos: angles.cos(),
            sin: angles.sin(),
        }
    }

    fn apply(&self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        x * &self.cos + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * &self.sin
    }
}

struct Block {
    head_dim: i64,
    input_layernorm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Block {
    fn new(path: &Path, config: &Config) -> Self {
        let attention = path / "self_attn";
        let mlp = path / "mlp";
        let hidden_size = config.hidden_size;
        let intermediate_size = config.intermediate_size;
        let kv_size = config.num_key_value_heads * config.head_dim();
        Self {
            head_dim: config.head_dim(),
            input_layernorm: RmsNorm::new(path / "input_layernorm", config),
            q_proj: Linear::new(&attention / "q_proj", hidden_size, hidden_size),
            k_proj: Linear::new(&attention / "k_proj", hidden_size, kv_size),
            v_proj: Linear::new(&attention / "v_proj", hidden_size, kv_size),
            o_proj: Linear::new(&attention / "o_proj", hidden_size, hidden_size),
            post_attention_layernorm: RmsNorm::new(path / "post_attention_layernorm", config),
            gate_proj: Linear::new(&mlp / "gate_proj", hidden_size, intermediate_size),
            up_proj: Linear::new(&mlp / "up_proj", hidden_size, intermediate_size),
            down_proj: Linear::new(&mlp / "down_proj", intermediate_size, hidden_size),
        }
    }

    /// `x` is `[batch, positions, hidden_size]`.
    fn forward(&self, x: &Tensor, rope: &Rope) -> Tensor {
        let normed = self.input_layernorm.forward(x);
        let heads = |projection: &Linear| {
            let flat = projection.forward(&normed);
            flat.unflatten(-1, [-1, self.head_dim]).transpose(1, 2)
        };
        let query_states = rope.apply(&heads(&self.q_proj));
        let key_states = rope.apply(&heads(&self.k_proj));
        let is_causal = true;
        let enable_gqa = true;
        let attended = Tensor::scaled_dot_product_attention(
            &query_states,
            &key_states,
            &heads(&self.v_proj),
            None::<Tensor>,
            0.0,
            is_causal,
            None,
            enable_gqa,
        );
        let x = x + self.o_proj.forward(&attended.transpose(1, 2).flatten(2, 3));
        let normed = self.post_attention_layernorm.forward(&x);
        let gated = self.gate_proj.forward(&normed).silu() * self.up_proj.forward(&normed);
        x + self.down_proj.forward(&gated)
    }
}

pub struct Llama {
    config: Config,
    embed_tokens: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
    lm_head: Linear,
}

impl Llama {
    pub fn new(root: &Path, config: Config) -> Self {
        let body = root / "model";
        let shape = [config.vocab_size, config.hidden_size];
        let block = |index| Block::new(&(&body / "layers" / index), &config);
        Self {
            embed_tokens: (&body / "embed_tokens").var("weight", &shape, WEIGHT_INIT),
            blocks: (0..config.num_hidden_layers).map(block).collect(),
            norm: RmsNorm::new(&body / "norm", &config),
            lm_head: Linear::new(root / "lm_head", config.hidden_size, config.vocab_size),
            config,
        }
    }

    /// Maps token ids `[batch, positions]` to next-token logits `[batch, positions, vocab_size]`.
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        let rope = Rope::new(&self.config, tokens.size()[1], tokens.device());
        let mut x = Tensor::embedding(&self.embed_tokens, tokens, -1, false, false);

        for block in &self.blocks {
            x = block.forward(&x, &rope);
        }
        self.lm_head.forward(&self.norm.forward(&x))
    }
}
