//! A matrix and its bias, in the form that its engine multiplies fastest.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Engine;
use super::fast_path::FastPath;
use super::kernel::{Kernels, PANEL};
use crate::cuda::int8_linear;

/// A matrix is read and converted this many outputs at a time, so a large one is never held twice.
pub const SLICE: i64 = 16 * PANEL;
/// An int8 matrix is widened in parts of about this many weights.
const WIDENED_WEIGHTS: i64 = 1 << 26;

pub struct Linear {
    outputs: i64,
    /// Outputs × inputs, or for the kernels, panels × inputs × [`PANEL`].
    weights: Tensor,
    /// With int8, each output's weights are multiples of its scale, which is kept in f32.
    scales: Option<Tensor>,
    bias: Option<Tensor>,
    engine: Engine,
}

impl Linear {
    pub fn new(engine: Engine, matrix: &Tensor, bias: Option<Tensor>) -> Result<Self> {
        let rows = |rows: Range<i64>| Ok(matrix.narrow(0, rows.start, rows.end - rows.start));
        Self::read(engine, matrix.size()[0], rows, bias)
    }

    /// `rows` gives the weights of those outputs.
    pub fn read(
        engine: Engine,
        outputs: i64,
        mut rows: impl FnMut(Range<i64>) -> Result<Tensor>,
        bias: Option<Tensor>,
    ) -> Result<Self> {
        let first = rows(0..1)?;
        let (inputs, kind) = (first.size()[1], engine.weight_kind(first.kind()));
        let shape = match engine.kernels() {
            Some(_) => vec![(outputs + PANEL - 1) / PANEL, inputs, PANEL],
            None => vec![outputs, inputs],
        };
        let weights = Tensor::empty(shape, (kind, engine.device));
        let mut scales = Vec::new();
        for start in (0..outputs).step_by(SLICE as usize) {
            let length = SLICE.min(outputs - start);
            let mut slice = rows(start..start + length)?;
            if kind == Kind::Int8 {
                let wide = slice.to_device(engine.device).to_kind(Kind::Float);
                let scale = (wide.abs().amax(1, true) / 127.0).clamp_min(1e-30);
                slice = (wide / &scale).round();
                scales.push(scale.squeeze_dim(1));
            }
            if engine.kernels().is_some() {
                let padded = slice.constant_pad_nd([0, 0, 0, (-length).rem_euclid(PANEL)]);
                let panels = padded.reshape([-1, PANEL, inputs]).transpose(1, 2);
                (weights.narrow(0, start / PANEL, panels.size()[0])).copy_(&panels);
            } else {
                weights.narrow(0, start, length).copy_(&slice);
            }
        }
        Ok(Self {
            outputs,
            weights,
            scales: (!scales.is_empty()).then(|| Tensor::cat(&scales, 0)),
            bias: bias.map(|bias| engine.adopt(&bias)),
            engine,
        })
    }

    /// `x` is rows × inputs.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = match &self.scales {
            Some(scales) if self.suits_int8_kernel(x) => {
                FastPath::Int8Kernel.deliver(int8_linear::multiply(x, &self.weights, scales))
            }
            Some(scales) => self.unscaled_product(x).g_mul_(scales),
            None => self.unscaled_product(x),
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

    fn unscaled_product(&self, x: &Tensor) -> Tensor {
        match self.engine.kernels() {
            // Autograd knows nothing of the kernels.
            Some(_) if x.requires_grad() => {
                let by_input = self.weights.transpose(0, 1);
                let mut matrix = Tensor::empty(by_input.size(), (x.kind(), x.device()));
                matrix.copy_(&by_input);
                x.matmul(&matrix.flatten(1, 2).narrow(1, 0, self.outputs))
            }
            Some(kernels) => {
                let path = match kernels {
                    Kernels::Avx512 => FastPath::Avx512,
                    Kernels::Avx2 => FastPath::Avx2,
                };
                path.deliver(kernels.multiply(x, &self.weights, self.outputs))
            }
            None if self.scales.is_some() => {
                let parts = self.weights.split(WIDENED_WEIGHTS / x.size()[1], 0);
                let product = |part: Tensor| x.linear(&part.to_kind(x.kind()), None::<Tensor>);
                Tensor::cat(&parts.into_iter().map(product).collect::<Vec<_>>(), 1)
            }
            None => x.linear(&self.weights, None::<Tensor>),
        }
    }
}
