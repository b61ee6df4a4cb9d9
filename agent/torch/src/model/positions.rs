//! The position information for one forward pass: RoPE's cosines and sines, or ALiBi's slopes.

use tch::Tensor;

use super::family::Family;
use super::{Config, Engine};

/// Computed once for a batch, and shared by all its blocks.
pub struct Positions {
    /// Each is `[rows, 1, head_dim]`. The first half of the sines is negated, so that a roll can
    /// replace transformers' `rotate_half`.
    pub cos_sin: Option<(Tensor, Tensor)>,
    /// BLOOM's slope for each head.
    pub alibi_slopes: Option<Vec<f32>>,
}

impl Positions {
    pub fn new(config: &Config, engine: Engine, positions: impl Iterator<Item = i64>) -> Self {
        let cos_sin = config.rope.as_ref().map(|rope| {
            let positions: Vec<_> = positions.map(|position| position as f32).collect();
            let angles = Tensor::from_slice(&positions).outer(&Tensor::from_slice(&rope.inv_freq));
            let cos = angles.cos() * rope.attention_factor;
            let sin = angles.sin() * rope.attention_factor;
            let concat_halves =
                |first, second| engine.convert(&Tensor::cat(&[first, second], 1).unsqueeze(1));
            (concat_halves(&cos, &cos), concat_halves(&-&sin, &sin))
        });
        // ALiBi's slopes are a geometric series over a power of two of heads. Any further heads
        // take every other slope of the series for twice as many.
        let power_of_two = 1 << config.num_attention_heads.ilog2();
        let slope = |head: i64| match head < power_of_two {
            true => (-8.0 * (head + 1) as f32 / power_of_two as f32).exp2(),
            false => (-4.0 * (2 * (head - power_of_two) + 1) as f32 / power_of_two as f32).exp2(),
        };
        let alibi_slopes = (config.family == Family::Bloom)
            .then(|| (0..config.num_attention_heads).map(slope).collect());
        Self {
            cos_sin,
            alibi_slopes,
        }
    }

    /// Rotates `x`, which is `[rows, heads, head_dim]`. No-op for a model without RoPE.
    pub fn apply_rope(&self, x: Tensor) -> Tensor {
        match &self.cos_sin {
            Some((cos, sin)) => (&x * cos).addcmul(&x.roll(cos.size()[2] / 2, 2), sin),
            None => x,
        }
    }
}
