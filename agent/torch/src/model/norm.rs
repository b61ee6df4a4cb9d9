//! RMSNorm and LayerNorm.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::fast_path::FastPath;
use super::{Config, Engine, WeightSource, cpu_layers};

pub struct Norm {
    size: i64,
    weight: Tensor,
    /// A norm with a bias is a LayerNorm, and one without is an RMSNorm.
    bias: Option<Tensor>,
    eps: f64,
    engine: Engine,
}

impl Norm {
    pub fn new(engine: Engine, weight: Tensor, bias: Option<Tensor>, eps: f64) -> Self {
        Self {
            size: weight.size()[0],
            weight,
            bias,
            eps,
            engine,
        }
    }

    pub fn load(
        tensors: &mut dyn WeightSource,
        name: &str,
        size: i64,
        config: &Config,
        engine: Engine,
    ) -> Result<Self> {
        let mut part =
            |part| anyhow::Ok(engine.convert(&tensors.whole(&format!("{name}.{part}"), &[size])?));
        let weight = part("weight")?;
        let bias = (!config.is_llama_like())
            .then(|| part("bias"))
            .transpose()?;
        Ok(Self::new(engine, weight, bias, config.norm_eps))
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let weight = Some(&self.weight);
        match &self.bias {
            Some(bias) => x.layer_norm([self.size], weight, Some(bias), self.eps, false),
            None if cpu_layers::accepts(self.engine, FastPath::CpuElementwise, x) => {
                cpu_layers::elementwise::rms_norm(x, &self.weight, self.eps as f32)
            }
            None if self.engine.uses(FastPath::FusedNorm) => {
                FastPath::FusedNorm.output(x.rms_norm([self.size], weight, self.eps))
            }
            None => {
                let as_f32 = x.to_kind(Kind::Float);
                let variance = as_f32.square().mean_dim(-1, true, Kind::Float);
                (as_f32 * (variance + self.eps).rsqrt()).to_kind(x.kind()) * &self.weight
            }
        }
    }
}
