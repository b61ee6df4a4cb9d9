//! A linear layer, with its weights in the dtype and layout that its engine multiplies fastest.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Engine;
use super::cpu_matmul::{CpuKernel, PANEL_WIDTH};
use super::fast_path::FastPath;
use crate::cuda::int8_linear;

/// A matrix is read and converted this many rows at a time, so a large one is never held twice.
pub const LOAD_SLICE_ROWS: i64 = 16 * PANEL_WIDTH;
/// Without a kernel for int8, about this many weights are upcast at a time.
const DEQUANTIZE_CHUNK: i64 = 1 << 26;
const INT8_MAX: f64 = 127.0;
/// Keeps a row of zeros from being divided by zero.
const MIN_SCALE: f64 = 1e-30;

pub struct Linear {
    outputs: i64,
    /// `[outputs, inputs]`, or `[panels, inputs, PANEL_WIDTH]` for our CPU kernels.
    weights: Tensor,
    /// For int8 weights: the absmax scale of each output, in f32.
    scales: Option<Tensor>,
    bias: Option<Tensor>,
    engine: Engine,
}

impl Linear {
    pub fn new(engine: Engine, matrix: &Tensor, bias: Option<Tensor>) -> Result<Self> {
        let rows = |rows: Range<i64>| Ok(matrix.narrow(0, rows.start, rows.end - rows.start));
        Self::read(engine, matrix.size()[0], rows, bias)
    }

    /// Builds the layer slice by slice, quantizing and packing as needed. `rows` reads a range of
    /// rows of the `[outputs, inputs]` matrix.
    pub fn read(
        engine: Engine,
        outputs: i64,
        mut rows: impl FnMut(Range<i64>) -> Result<Tensor>,
        bias: Option<Tensor>,
    ) -> Result<Self> {
        let first = rows(0..1)?;
        let inputs = first.size()[1];
        let kind = engine.weight_dtype(first.kind());
        let shape = match engine.kernels() {
            Some(_) => vec![
                (outputs + PANEL_WIDTH - 1) / PANEL_WIDTH,
                inputs,
                PANEL_WIDTH,
            ],
            None => vec![outputs, inputs],
        };
        let weights = Tensor::empty(shape, (kind, engine.device));
        let mut scales = Vec::new();
        for start in (0..outputs).step_by(LOAD_SLICE_ROWS as usize) {
            let length = LOAD_SLICE_ROWS.min(outputs - start);
            let mut slice = rows(start..start + length)?;
            if kind == Kind::Int8 {
                let as_f32 = slice.to_device(engine.device).to_kind(Kind::Float);
                let scale = (as_f32.abs().amax(1, true) / INT8_MAX).clamp_min(MIN_SCALE);
                slice = (as_f32 / &scale).round();
                scales.push(scale.squeeze_dim(1));
            }
            if engine.kernels().is_some() {
                let padded = slice.constant_pad_nd([0, 0, 0, (-length).rem_euclid(PANEL_WIDTH)]);
                let panels = padded.reshape([-1, PANEL_WIDTH, inputs]).transpose(1, 2);
                (weights.narrow(0, start / PANEL_WIDTH, panels.size()[0])).copy_(&panels);
            } else {
                weights.narrow(0, start, length).copy_(&slice);
            }
        }
        Ok(Self {
            outputs,
            weights,
            scales: (!scales.is_empty()).then(|| Tensor::cat(&scales, 0)),
            bias: bias.map(|bias| engine.convert(&bias)),
            engine,
        })
    }

    /// Maps `[rows, inputs]` to `[rows, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = match &self.scales {
            Some(scales) if self.suits_int8_kernel(x) => {
                FastPath::Int8Kernel.output(int8_linear::multiply(x, &self.weights, scales))
            }
            Some(scales) => self.unscaled_matmul(x).g_mul_(scales),
            None => self.unscaled_matmul(x),
        };
        if let Some(bias) = &self.bias {
            y += bias;
        }
        y
    }

    fn suits_int8_kernel(&self, x: &Tensor) -> bool {
        self.engine.uses(FastPath::Int8Kernel)
            && !x.requires_grad()
            && int8_linear::fits(x.size()[0], x.size()[1], self.outputs)
    }

    /// Multiplies by the weights, without the int8 scales or the bias.
    fn unscaled_matmul(&self, x: &Tensor) -> Tensor {
        match self.engine.kernels() {
            // Our kernels have no backward pass, so unpack the weights and use libtorch's matmul.
            Some(_) if x.requires_grad() => {
                let by_input = self.weights.transpose(0, 1);
                let mut matrix = Tensor::empty(by_input.size(), (x.kind(), x.device()));
                matrix.copy_(&by_input);
                x.matmul(&matrix.flatten(1, 2).narrow(1, 0, self.outputs))
            }
            Some(kernels) => {
                let path = match kernels {
                    CpuKernel::Avx512 => FastPath::Avx512,
                    CpuKernel::Avx2 => FastPath::Avx2,
                };
                path.output(kernels.multiply(x, &self.weights, self.outputs))
            }
            None if self.scales.is_some() => {
                let parts = self.weights.split(DEQUANTIZE_CHUNK / x.size()[1], 0);
                let product = |part: Tensor| x.linear(&part.to_kind(x.kind()), None::<Tensor>);
                Tensor::cat(&parts.into_iter().map(product).collect::<Vec<_>>(), 1)
            }
            None => x.linear(&self.weights, None::<Tensor>),
        }
    }
}
