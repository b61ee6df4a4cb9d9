//! RMS and layer norms.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::fast_path::FastPath;
use super::{Config, Engine, Tensors};

pub struct Norm {
    size: i64,
    weight: Tensor,
    /// A layer norm has one.
    bias: Option<Tensor>,
    epsilon: f64,
    is_fused: bool,
}

impl Norm {
    pub fn new(engine: Engine, weight: Tensor, bias: Option<Tensor>, epsilon: f64) -> Self {
        Self {
            size: weight.size()[0],
            weight,
            bias,
            epsilon,
            is_fused: engine.uses(FastPath::FusedNorm),
        }
    }

    pub fn load(
        tensors: &mut dyn Tensors,
        name: &str,
        size: i64,
        config: &Config,
        engine: Engine,
    ) -> Result<Self> {
        let mut part =
            |part| anyhow::Ok(engine.adopt(&tensors.whole(&format!("{name}.{part}"), &[size])?));
        let weight = part("weight")?;
        let bias = (!config.is_modern()).then(|| part("bias")).transpose()?;
        Ok(Self::new(engine, weight, bias, config.epsilon))
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let weight = Some(&self.weight);
        match &self.bias {
            Some(bias) => x.layer_norm([self.size], weight, Some(bias), self.epsilon, false),
            None if self.is_fused => {
                FastPath::FusedNorm.deliver(x.rms_norm([self.size], weight, self.epsilon))
            }
            None => {
                let wide = x.to_kind(Kind::Float);
                let variance = wide.square().mean_dim(-1, true, Kind::Float);
                (wide * (variance + self.epsilon).rsqrt()).to_kind(x.kind()) * &self.weight
            }
        }
    }
}
