//! RMS and layer norms.

use anyhow::Result;
use tch::Tensor;

use super::{Config, Engine, Tensors};

pub struct Norm {
    size: i64,
    weight: Tensor,
    /// A layer norm has one.
    bias: Option<Tensor>,
    epsilon: f64,
}

impl Norm {
    pub fn load(
        tensors: &mut dyn Tensors,
        name: &str,
        size: i64,
        config: &Config,
        engine: Engine,
    ) -> Result<Self> {
        let mut part =
            |part| anyhow::Ok(engine.adopt(&tensors.whole(&format!("{name}.{part}"), &[size])?));
        Ok(Self {
            size,
            weight: part("weight")?,
            bias: (!config.is_modern()).then(|| part("bias")).transpose()?,
            epsilon: config.epsilon,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let weight = Some(&self.weight);
        match &self.bias {
            Some(bias) => x.layer_norm([self.size], weight, Some(bias), self.epsilon, false),
            None => x.rms_norm([self.size], weight, self.epsilon),
        }
    }
}
