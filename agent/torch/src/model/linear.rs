//! A matrix and its bias, in the form that its engine multiplies fastest.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Engine;
use super::kernel::{Kernels, PANEL};

/// A matrix is read and converted this many outputs at a time, so a large one is never held twice.
const SLICE: i64 = 16 * PANEL;

pub struct Linear {
    outputs: i64,
    /// Outputs × inputs, or for the kernels, panels × inputs × [`PANEL`].
    weights: Tensor,
    /// With int8, each output's weights are multiples of its step.
    steps: Option<Tensor>,
    bias: Option<Tensor>,
    kernels: Option<Kernels>,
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
        let shape = match engine.kernels {
            Some(_) => vec![(outputs + PANEL - 1) / PANEL, inputs, PANEL],
            None => vec![outputs, inputs],
        };
        let (weights, mut steps) = (Tensor::f_empty(shape, (kind, engine.device))?, Vec::new());
        for start in (0..outputs).step_by(SLICE as usize) {
            let length = SLICE.min(outputs - start);
            let mut slice = rows(start..start + length)?;
            if kind == Kind::Int8 {
                let wide = slice.to_kind(Kind::Float);
                let step = (wide.abs().amax(1, true) / 127.0).clamp_min(1e-30);
                slice = (wide / &step).round();
                steps.push(step.squeeze_dim(1));
            }
            if engine.kernels.is_some() {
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
            steps: (!steps.is_empty()).then(|| engine.adopt(&Tensor::cat(&steps, 0))),
            bias: bias.map(|bias| engine.adopt(&bias)),
            kernels: engine.kernels,
        })
    }

    /// `x` is rows × inputs.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = match self.kernels {
            // Autograd knows nothing of the kernels.
            Some(_) if x.requires_grad() => {
                let by_input = self.weights.transpose(0, 1);
                let mut matrix = Tensor::empty(by_input.size(), (x.kind(), x.device()));
                matrix.copy_(&by_input);
                x.matmul(&matrix.flatten(1, 2).narrow(1, 0, self.outputs))
            }
            Some(kernels) => kernels.multiply(x, &self.weights, self.outputs),
            None => x.linear(&self.weights.to_kind(x.kind()), None::<Tensor>),
        };
        if let Some(steps) = &self.steps {
            y *= steps;
        }
        if let Some(bias) = &self.bias {
            y += bias;
        }
        y
    }
}
