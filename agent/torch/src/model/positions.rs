//! The position information for one forward pass: RoPE's cosines and sines, or ALiBi's slopes.

use tch::Tensor;

use super::cpu_layers::elementwise;
use super::family::Family;
use super::rope::Rope;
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
        let cos_sin = (config.rope.as_ref()).map(|rope| cos_sin(rope, engine, positions));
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

    /// Rotates the first `heads` heads of `x` with our CPU kernel.
    pub fn apply_rope_in_place(&self, x: Tensor, heads: i64) -> Tensor {
        match &self.cos_sin {
            Some(cos_sin) => elementwise::rotate(x, heads as usize, cos_sin),
            None => x,
        }
    }
}

/// Computes [`Positions::cos_sin`] without libtorch. A step would call each of its dozen operations
/// just once, from cold caches.
fn cos_sin(rope: &Rope, engine: Engine, positions: impl Iterator<Item = i64>) -> (Tensor, Tensor) {
    let factor = rope.attention_factor as f32;
    let half = rope.inv_freq.len();
    let mut cosines = Vec::new();
    let mut sines = Vec::new();
    for position in positions {
        let row = cosines.len();
        cosines.resize(row + 2 * half, 0.0);
        sines.resize(row + 2 * half, 0.0);
        for (first, frequency) in (row..).zip(&rope.inv_freq) {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            cosines[first] = cos * factor;
            cosines[first + half] = cos * factor;
            sines[first] = -sin * factor;
            sines[first + half] = sin * factor;
        }
    }
    let shape = [-1, 1, 2 * half as i64];
    let to_tensor = |values: &[f32]| engine.convert(&Tensor::from_slice(values).view(shape));
    (to_tensor(&cosines), to_tensor(&sines))
}
