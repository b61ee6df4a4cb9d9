//! How attention learns where a token stands: by rotation, scaled or not, or by ALiBi's slopes.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tch::Tensor;

use super::config::{Family, Fields};
use super::{Config, Engine};

#[derive(Clone, Debug)]
pub struct Rope {
    /// The angle for each position, of each pair of values.
    rates: Vec<f32>,
    /// Of the rotated values.
    gain: f64,
}

impl Rope {
    pub fn parse(config: Fields, head_size: i64, context: i64) -> Result<Self> {
        let given: Option<Value> = config.get("rope_scaling")?;
        let given = given.or(config.get("rope_parameters")?).unwrap_or_default();
        let own = Fields(&given);
        let either = |name| anyhow::Ok(own.get::<f64>(name)?.or(config.get(name)?));
        let is_whole = either("partial_rotary_factor")?.is_none_or(|share| share == 1.0);
        ensure!(is_whole, "a partial_rotary_factor is not supported");
        let theta = either("rope_theta")?.unwrap_or(10_000.0);
        let trained = either("original_max_position_embeddings")?.unwrap_or(context as f64);
        let need = |name| {
            (own.get::<f64>(name)?).with_context(|| format!("its rope scaling has no {name}"))
        };
        let kind: Option<String> = own.get("rope_type")?.or(own.get("type")?);
        let (pairs, mut gain) = (head_size / 2, 1.0);
        let plain = |pair: i64| f64::from((theta as f32).powf(pair as f32 / pairs as f32).recip());
        // For each pair, the share of its rate that is not slowed by the factor.
        let (factor, kept): (f64, Box<dyn Fn(i64) -> f64>) = match kind.as_deref() {
            // Dynamic scaling begins beyond the context, where no request goes.
            None | Some("default" | "dynamic") => (1.0, Box::new(|_| 1.0)),
            Some("linear") => (need("factor")?, Box::new(|_| 0.0)),
            Some("llama3") => {
                let (low, high) = (need("low_freq_factor")?, need("high_freq_factor")?);
                let kept = move |pair| (trained * plain(pair) / TAU - low) / (high - low);
                (need("factor")?, Box::new(kept))
            }
            Some("yarn") => {
                let factor = own.get("factor")?.unwrap_or(context as f64 / trained);
                gain = yarn_gain(own, factor)?;
                let pair_at =
                    |turns: f64| pairs as f64 * (trained / (turns * TAU)).ln() / theta.ln();
                let mut low = pair_at(own.get("beta_fast")?.unwrap_or(32.0));
                let mut high = pair_at(own.get("beta_slow")?.unwrap_or(1.0));
                if own.get("truncate")?.unwrap_or(true) {
                    (low, high) = (low.floor(), high.ceil());
                }
                let (low, high) = (low.max(0.0), high.min(head_size as f64 - 1.0));
                let width = if low == high { 0.001 } else { high - low };
                (
                    factor,
                    Box::new(move |pair| 1.0 - (pair as f64 - low) / width),
                )
            }
            Some(other) => bail!("the rope scaling \"{other}\" is not supported"),
        };
        let rate = |pair| {
            let kept = kept(pair).clamp(0.0, 1.0);
            (plain(pair) * (kept + (1.0 - kept) / factor)) as f32
        };
        let rates: Vec<_> = (0..pairs).map(rate).collect();
        ensure!(
            rates.iter().all(|rate| rate.is_finite()),
            "its rope scaling is not sound"
        );
        Ok(Self { rates, gain })
    }

    /// Rounded, since two machines' powers may differ in the last bit.
    pub fn identity(&self) -> String {
        let logs = self.rates.iter().map(|rate| f64::from(*rate).ln());
        format!("{:.2} {:.3}", logs.sum::<f64>(), self.gain)
    }
}

fn yarn_gain(own: Fields, factor: f64) -> Result<f64> {
    let gain = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let strength = |name| anyhow::Ok(own.get::<f64>(name)?.filter(|&value| value != 0.0));
    let pair = strength("mscale")?.zip(strength("mscale_all_dim")?);
    let usual = pair.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
    Ok(own.get("attention_factor")?.unwrap_or(usual))
}

/// For the rows of one step, and all its blocks.
pub struct Positions {
    /// Rows × 1 × head size. The sines of each head's first half are negated.
    pub turns: Option<(Tensor, Tensor)>,
    /// One for each head.
    pub slopes: Option<Vec<f32>>,
}

impl Positions {
    pub fn new(config: &Config, engine: Engine, positions: impl Iterator<Item = i64>) -> Self {
        let turns = config.rope.as_ref().map(|rope| {
            let positions: Vec<_> = positions.map(|position| position as f32).collect();
            let angles = Tensor::from_slice(&positions).outer(&Tensor::from_slice(&rope.rates));
            let (cos, sin) = (angles.cos() * rope.gain, angles.sin() * rope.gain);
            let both = |first, second| engine.adopt(&Tensor::cat(&[first, second], 1).unsqueeze(1));
            (both(&cos, &cos), both(&-&sin, &sin))
        });
        let whole = 1 << config.heads.ilog2();
        let slope = |head: i64| match head < whole {
            true => (-8.0 * (head + 1) as f32 / whole as f32).exp2(),
            false => (-4.0 * (2 * (head - whole) + 1) as f32 / whole as f32).exp2(),
        };
        let slopes =
            (config.family == Family::Bloom).then(|| (0..config.heads).map(slope).collect());
        Self { turns, slopes }
    }

    /// `x` is rows × heads × head size.
    pub fn rotate(&self, x: Tensor) -> Tensor {
        match &self.turns {
            Some((cos, sin)) => (&x * cos).addcmul(&x.roll(cos.size()[2] / 2, 2), sin),
            None => x,
        }
    }
}
