//! One transformer block (a decoder layer), for any model family. Projections that read the same
//! input are fused into one matmul.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use super::attention::{Attention, Segment};
use super::config::Activation;
use super::cpu_layers::{self, elementwise};
use super::family::Family;
use super::fast_path::FastPath;
use super::layout::{BLOOM_QKV, Layout, Projection};
use super::linear::{LOAD_SLICE_ROWS, Linear};
use super::norm::Norm;
use super::{Config, Engine, Positions, WeightSource};

pub struct Block {
    num_attention_heads: i64,
    head_dim: i64,
    input_layernorm: Norm,
    /// The fused query, key and value projections, in that order.
    qkv_proj: Linear,
    /// Qwen3's per-head norms of the queries and of the keys.
    qk_norms: Option<(Norm, Norm)>,
    attention: Attention,
    o_proj: Linear,
    post_attention_layernorm: Norm,
    /// In a gated MLP, this is `gate_proj` and `up_proj` fused, in that order.
    up_proj: Linear,
    is_gated: bool,
    activation: Activation,
    down_proj: Linear,
    residual_after_norm: bool,
}

/// Loads the layers of one block, whose tensors' names start with `prefix`.
struct BlockLoader<'a> {
    tensors: &'a mut dyn WeightSource,
    config: &'a Config,
    engine: Engine,
    prefix: String,
}

impl BlockLoader<'_> {
    fn norm(&mut self, name: &str, size: i64) -> Result<Norm> {
        let name = format!("{}.{name}", self.prefix);
        Norm::load(self.tensors, &name, size, self.config, self.engine)
    }

    /// Loads a fused projection. GPT-2 stores its matrices transposed, and BLOOM interleaves Q, K
    /// and V.
    fn linear(&mut self, projection: &Projection) -> Result<Linear> {
        let mut biases = Vec::new();
        if projection.has_bias {
            for &(name, outputs) in &projection.parts {
                biases.push(self.load_whole(name, "bias", &[outputs])?);
            }
        }
        let bias = projection.has_bias.then(|| Tensor::cat(&biases, 0));
        let inputs = projection.inputs;
        match (self.config.family, projection.parts[0]) {
            (Family::Gpt2, (name, outputs)) => {
                let transposed = self.load_whole(name, "weight", &[inputs, outputs])?;
                Linear::new(self.engine, &transposed.tr(), bias)
            }
            (_, (BLOOM_QKV, outputs)) => {
                let matrix = self.load_whole(BLOOM_QKV, "weight", &[outputs, inputs])?;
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

    /// Reads a range of rows from a projection's matrices, as if they were concatenated.
    fn rows(&mut self, projection: &Projection, rows: Range<i64>) -> Result<Tensor> {
        let mut pieces = Vec::new();
        let mut part_start = 0;
        for &(name, outputs) in &projection.parts {
            let part_rows = (rows.start - part_start).max(0)..(rows.end - part_start).min(outputs);
            if !part_rows.is_empty() {
                let name = format!("{}.{name}.weight", self.prefix);
                pieces.push((self.tensors).rows(
                    &name,
                    &[outputs, projection.inputs],
                    part_rows,
                )?);
            }
            part_start += outputs;
        }
        Ok(match pieces.len() {
            1 => pieces.remove(0),
            _ => Tensor::cat(&pieces, 0),
        })
    }

    /// Reads a whole tensor. BLOOM's QKV is stored head by head, and is reordered into all queries,
    /// all keys, and all values.
    fn load_whole(&mut self, name: &str, part: &str, shape: &[i64]) -> Result<Tensor> {
        let tensor = (self.tensors).whole(&format!("{}.{name}.{part}", self.prefix), shape)?;
        if name != BLOOM_QKV {
            return Ok(tensor);
        }
        let by_head = tensor.unflatten(0, [self.config.num_attention_heads, 3, -1]);
        Ok(by_head.transpose(0, 1).flatten(0, 2))
    }
}

impl Block {
    pub fn load(
        tensors: &mut dyn WeightSource,
        config: &Config,
        engine: Engine,
        index: usize,
    ) -> Result<Self> {
        let layout = Layout::of(config);
        let mut loader = BlockLoader {
            tensors,
            config,
            engine,
            prefix: format!("{}.{index}", layout.blocks),
        };
        Ok(Self {
            num_attention_heads: config.num_attention_heads,
            head_dim: config.head_dim,
            input_layernorm: loader.norm(layout.attention_norm, config.hidden_size)?,
            qkv_proj: loader.linear(&layout.qkv)?,
            qk_norms: match layout.qk_norms {
                Some([query, key]) => Some((
                    loader.norm(query, config.head_dim)?,
                    loader.norm(key, config.head_dim)?,
                )),
                None => None,
            },
            attention: Attention {
                engine,
                num_key_value_heads: config.num_key_value_heads,
                scale: config.attention_scales[index],
                window: config.sliding_windows[index],
            },
            o_proj: loader.linear(&layout.attention_output)?,
            post_attention_layernorm: loader.norm(layout.mlp_norm, config.hidden_size)?,
            up_proj: loader.linear(&layout.up)?,
            is_gated: config.is_llama_like(),
            activation: config.activation,
            down_proj: loader.linear(&layout.down)?,
            residual_after_norm: config.residual_after_norm,
        })
    }

    /// Estimates the extra main memory that loading a block needs for a moment: a few f32 copies
    /// of a slice of a matrix, or of a whole matrix if it has to be reordered.
    pub fn loading_bytes(config: &Config) -> u64 {
        const COPIES: u64 = 3;
        let rows = match config.is_llama_like() {
            true => LOAD_SLICE_ROWS.min(config.hidden_size),
            false => config.hidden_size,
        };
        let elements = rows * config.intermediate_size.max(config.hidden_size);
        COPIES * size_of::<f32>() as u64 * elements as u64
    }

    /// `x` is `[rows, hidden_size]`, and holds the rows of the batch's segments in order.
    pub fn forward(&self, x: &Tensor, batch: &mut [Segment], positions: &Positions) -> Tensor {
        let normed = self.input_layernorm.forward(x);
        let (queries, kv) = self.project_qkv(&normed, positions);
        let attended = self.attention.forward(&queries, &kv, batch, positions);
        let residual = if self.residual_after_norm { &normed } else { x };
        let x = self.add_residual(self.o_proj.forward(&attended), residual);

        let normed = self.post_attention_layernorm.forward(&x);
        let activated = self.activate_and_gate(&self.up_proj.forward(&normed));
        let residual = if self.residual_after_norm {
            &normed
        } else {
            &x
        };
        self.add_residual(self.down_proj.forward(&activated), residual)
    }

    fn suits_cpu_kernels(&self, x: &Tensor) -> bool {
        cpu_layers::accepts(self.attention.engine, FastPath::CpuElementwise, x)
    }

    fn add_residual(&self, y: Tensor, residual: &Tensor) -> Tensor {
        match self.suits_cpu_kernels(&y) {
            true => elementwise::add(y, residual),
            false => y + residual,
        }
    }

    /// Applies the activation to the output of `up_proj`, and in a gated MLP the gate too.
    fn activate_and_gate(&self, x: &Tensor) -> Tensor {
        if !self.is_gated {
            self.activate(x)
        } else if matches!(self.activation, Activation::Silu) && self.suits_cpu_kernels(x) {
            elementwise::gated_silu(x)
        } else {
            let gate_and_up = x.chunk(2, 1);
            self.activate(&gate_and_up[0]) * &gate_and_up[1]
        }
    }

    /// Returns the queries, and the keys concatenated with the values, after QK norm and RoPE.
    fn project_qkv(&self, x: &Tensor, positions: &Positions) -> (Tensor, Tensor) {
        let query_heads = self.num_attention_heads;
        let kv_heads = self.attention.num_key_value_heads;
        let qkv = self.qkv_proj.forward(x).unflatten(1, [-1, self.head_dim]);
        if self.qk_norms.is_none() && self.suits_cpu_kernels(&qkv) {
            let qkv = positions.apply_rope_in_place(qkv, query_heads + kv_heads);
            let queries = qkv.narrow(1, 0, query_heads);
            return (queries, qkv.narrow(1, query_heads, 2 * kv_heads));
        }
        let rotated = positions.apply_rope(match &self.qk_norms {
            Some((query, key)) => {
                let queries = query.forward(&qkv.narrow(1, 0, query_heads));
                let keys = key.forward(&qkv.narrow(1, query_heads, kv_heads));
                Tensor::cat(&[queries, keys], 1)
            }
            None => qkv.narrow(1, 0, query_heads + kv_heads),
        });
        let kv = [
            rotated.narrow(1, query_heads, kv_heads),
            qkv.narrow(1, query_heads + kv_heads, kv_heads),
        ];
        (rotated.narrow(1, 0, query_heads), Tensor::cat(&kv, 1))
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
