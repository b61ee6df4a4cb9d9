//! One transformer block of any family. Projections of the same input are fused into one.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use super::attention::{Attention, Segment};
use super::config::{Activation, Family};
use super::layout::{BLOOM_QKV, Layout, Projection};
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

    fn linear(&mut self, projection: &Projection) -> Result<Linear> {
        let mut biases = Vec::new();
        for &(name, outputs) in projection.parts.iter().filter(|_| projection.has_bias) {
            biases.push(self.reordered(name, "bias", &[outputs])?);
        }
        let bias = projection.has_bias.then(|| Tensor::cat(&biases, 0));
        let inputs = projection.inputs;
        match (self.config.family, projection.parts[0]) {
            (Family::Gpt2, (name, outputs)) => {
                let transposed = self.reordered(name, "weight", &[inputs, outputs])?;
                Linear::new(self.engine, &transposed.tr(), bias)
            }
            (_, (BLOOM_QKV, outputs)) => {
                let matrix = self.reordered(BLOOM_QKV, "weight", &[outputs, inputs])?;
                Linear::new(self.engine, &matrix, bias)
            }
            _ => {
                let outputs = projection.parts.iter().map(|(_, outputs)| outputs).sum();
                Linear::read(
                    self.engine,
                    outputs,
                    |rows| self.rows(projection, rows),
                    bias,
                )
            }
        }
    }

    /// Those rows of a projection's matrices, as if they were one.
    fn rows(&mut self, projection: &Projection, rows: Range<i64>) -> Result<Tensor> {
        let mut pieces = Vec::new();
        let mut first = 0;
        for &(name, outputs) in &projection.parts {
            let own = (rows.start - first).max(0)..(rows.end - first).min(outputs);
            if !own.is_empty() {
                let name = format!("{}.{name}.weight", self.prefix);
                pieces.push((self.tensors).rows(&name, &[outputs, projection.inputs], own)?);
            }
            first += outputs;
        }
        Ok(match pieces.len() {
            1 => pieces.remove(0),
            _ => Tensor::cat(&pieces, 0),
        })
    }

    /// A whole tensor, with all queries' outputs before the keys'. BLOOM stores them head by head.
    fn reordered(&mut self, name: &str, part: &str, shape: &[i64]) -> Result<Tensor> {
        let tensor = (self.tensors).whole(&format!("{}.{name}.{part}", self.prefix), shape)?;
        if name != BLOOM_QKV {
            return Ok(tensor);
        }
        let heads = tensor.unflatten(0, [self.config.heads, 3, -1]);
        Ok(heads.transpose(0, 1).flatten(0, 2))
    }
}

impl Block {
    pub fn load(
        tensors: &mut dyn Tensors,
        config: &Config,
        engine: Engine,
        index: usize,
    ) -> Result<Self> {
        let layout = Layout::of(config);
        let mut reader = Reader {
            tensors,
            config,
            engine,
            prefix: format!("{}.{index}", layout.blocks),
        };
        Ok(Self {
            heads: config.heads,
            head_size: config.head_size,
            before_attention: reader.norm(layout.attention_norm, config.hidden)?,
            input: reader.linear(&layout.qkv)?,
            head_norms: match layout.qk_norms {
                Some([query, key]) => Some((
                    reader.norm(query, config.head_size)?,
                    reader.norm(key, config.head_size)?,
                )),
                None => None,
            },
            attention: Attention {
                engine,
                shared_heads: config.shared_heads,
                scale: config.scales[index],
                window: config.windows[index],
            },
            output: reader.linear(&layout.attention_output)?,
            before_mlp: reader.norm(layout.mlp_norm, config.hidden)?,
            up: reader.linear(&layout.up)?,
            is_gated: config.is_modern(),
            activation: config.activation,
            down: reader.linear(&layout.down)?,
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
