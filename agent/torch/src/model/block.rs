//! One transformer block of any family. Projections of the same input are fused into one.

use anyhow::Result;
use tch::Tensor;

use super::attention::{Attention, Segment};
use super::config::{Activation, Family};
use super::linear::Linear;
use super::norm::Norm;
use super::{Config, Engine, Positions, Tensors};

pub struct Block {
    heads: i64,
    head_size: i64,
    before_attention: Norm,
    /// To the queries' heads, the keys' and the values'.
    input: Linear,
    /// Of each query and each key.
    head_norms: Option<(Norm, Norm)>,
    attention: Attention,
    output: Linear,
    before_mlp: Norm,
    /// If it is gated, to the gates and then to the values.
    up: Linear,
    is_gated: bool,
    activation: Activation,
    down: Linear,
    norms_residual: bool,
}

struct Reader<'a> {
    tensors: &'a mut dyn Tensors,
    config: &'a Config,
    engine: Engine,
    prefix: String,
}

impl Reader<'_> {
    fn norm(&mut self, name: &str, size: i64) -> Result<Norm> {
        let name = format!("{}.{name}", self.prefix);
        Norm::load(self.tensors, &name, size, self.config, self.engine)
    }

    /// `parts` are the names and outputs of those to fuse.
    fn linear(&mut self, parts: &[(&str, i64)], inputs: i64, has_bias: bool) -> Result<Linear> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for &(name, outputs) in parts {
            let mut read = |part: &str, shape: &[i64]| {
                let tensor =
                    (self.tensors).whole(&format!("{}.{name}.{part}", self.prefix), shape)?;
                anyhow::Ok(match (self.config.family, name) {
                    (Family::Gpt2, _) => tensor.tr(),
                    // BLOOM keeps each head's query, key and value together.
                    (_, "self_attention.query_key_value") => {
                        let heads = tensor.unflatten(0, [self.config.heads, 3, -1]);
                        heads.transpose(0, 1).flatten(0, 2)
                    }
                    _ => tensor,
                })
            };
            matrices.push(match self.config.family {
                Family::Gpt2 => read("weight", &[inputs, outputs])?,
                _ => read("weight", &[outputs, inputs])?,
            });
            biases.extend(has_bias.then(|| read("bias", &[outputs])).transpose()?);
        }
        let bias = has_bias.then(|| Tensor::cat(&biases, 0));
        Linear::new(self.engine, &Tensor::cat(&matrices, 0), bias)
    }
}

impl Block {
    pub fn load(
        tensors: &mut dyn Tensors,
        config: &Config,
        engine: Engine,
        index: usize,
    ) -> Result<Self> {
        let (hidden, wide, size) = (config.hidden, config.wide, config.head_size);
        let (own, shared, is_old) = (
            config.heads * size,
            config.shared_heads * size,
            !config.is_modern(),
        );
        let mut reader = Reader {
            tensors,
            config,
            engine,
            prefix: format!("{}.{index}", if is_old { "h" } else { "layers" }),
        };
        let norms = match config.family {
            Family::Gpt2 => ["ln_1", "ln_2"],
            _ => ["input_layernorm", "post_attention_layernorm"],
        };
        let (input, output, up, down): (&[_], _, &[_], _) = match config.family {
            Family::Gpt2 => (
                &[("attn.c_attn", 3 * own)],
                "attn.c_proj",
                &[("mlp.c_fc", wide)],
                "mlp.c_proj",
            ),
            Family::Bloom => (
                &[("self_attention.query_key_value", 3 * own)],
                "self_attention.dense",
                &[("mlp.dense_h_to_4h", wide)],
                "mlp.dense_4h_to_h",
            ),
            _ => (
                &[
                    ("self_attn.q_proj", own),
                    ("self_attn.k_proj", shared),
                    ("self_attn.v_proj", shared),
                ],
                "self_attn.o_proj",
                &[("mlp.gate_proj", wide), ("mlp.up_proj", wide)],
                "mlp.down_proj",
            ),
        };
        Ok(Self {
            heads: config.heads,
            head_size: size,
            before_attention: reader.norm(norms[0], hidden)?,
            input: reader.linear(input, hidden, is_old || config.has_input_bias)?,
            head_norms: match config.family {
                Family::Qwen3 => Some((
                    reader.norm("self_attn.q_norm", size)?,
                    reader.norm("self_attn.k_norm", size)?,
                )),
                _ => None,
            },
            attention: Attention {
                shared_heads: config.shared_heads,
                scale: config.scales[index],
                window: config.windows[index],
            },
            output: reader.linear(&[(output, hidden)], own, is_old || config.has_output_bias)?,
            before_mlp: reader.norm(norms[1], hidden)?,
            up: reader.linear(up, hidden, is_old || config.has_mlp_bias)?,
            is_gated: !is_old,
            activation: config.activation,
            down: reader.linear(&[(down, hidden)], wide, is_old || config.has_mlp_bias)?,
            norms_residual: config.norms_residual,
        })
    }

    /// `x` is the rows of all the batch's segments, × the hidden size.
    pub fn forward(&self, x: &Tensor, batch: &mut [Segment], positions: &Positions) -> Tensor {
        let normed = self.before_attention.forward(x);
        let (queries, pairs) = self.project(&normed, positions);
        let attended = self.attention.forward(&queries, &pairs, batch, positions);
        let x = self.output.forward(&attended) + if self.norms_residual { &normed } else { x };
        let normed = self.before_mlp.forward(&x);
        let wide = self.up.forward(&normed);
        let active = match self.is_gated.then(|| wide.chunk(2, 1)) {
            Some(halves) => self.activate(&halves[0]) * &halves[1],
            None => self.activate(&wide),
        };
        self.down.forward(&active) + if self.norms_residual { &normed } else { &x }
    }

    fn project(&self, x: &Tensor, positions: &Positions) -> (Tensor, Tensor) {
        let (own, shared) = (self.heads, self.attention.shared_heads);
        let all = self.input.forward(x).unflatten(1, [-1, self.head_size]);
        let turned = positions.rotate(match &self.head_norms {
            Some((query, key)) => {
                let queries = query.forward(&all.narrow(1, 0, own));
                Tensor::cat(&[queries, key.forward(&all.narrow(1, own, shared))], 1)
            }
            None => all.narrow(1, 0, own + shared),
        });
        let pairs = [
            turned.narrow(1, own, shared),
            all.narrow(1, own + shared, shared),
        ];
        (turned.narrow(1, 0, own), Tensor::cat(&pairs, 1))
    }

    fn activate(&self, x: &Tensor) -> Tensor {
        match self.activation {
            Activation::Silu => x.silu(),
            Activation::Relu => x.relu(),
            Activation::Gelu => x.gelu("none"),
            Activation::GeluTanh => x.gelu("tanh"),
        }
    }
}
