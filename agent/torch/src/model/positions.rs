//! How attention learns where a token stands: by rotation, scaled or not, or by ALiBi's slopes.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use tch::Tensor;
use zwerm_proto::fields::Fields;

use super::config::Family;
use super::{Config, Engine};

const TRAINED: &str = "original_max_position_embeddings";

#[derive(Clone, Debug)]
pub struct Rope {
    /// The angle for each position, of each pair of values.
    rates: Vec<f32>,
    /// Of the rotated values.
    gain: f64,
    /// The positions that it serves, which scaling can make more than `max_position_embeddings`.
    pub context: i64,
}

impl Rope {
    /// Takes its keys from `config`.
    pub fn take(config: &mut Fields, head_size: i64, max_positions: i64) -> Result<Self> {
        // The former name wins, as in transformers.
        let former = config
            .peek("rope_scaling")
            .and_then(|given| given.as_object());
        let name = match former {
            Some(given) if !given.is_empty() => "rope_scaling",
            _ => "rope_parameters",
        };
        let mut own = config.take_object(name)?;
        config.ignore_neutral(&[("rope_scaling", "{}")]);
        config.ignore(&["rope_parameters"]);
        own.ignore_neutral(&[("partial_rotary_factor", "1")]);
        let theta: Option<f64> = own.take("rope_theta")?.or(config.take("rope_theta")?);
        let theta = theta.unwrap_or(10_000.0);
        let trained: Option<f64> = config.take(TRAINED)?.or(own.take(TRAINED)?);
        let trained = trained.unwrap_or(max_positions as f64);
        let kind: Option<String> = own.take("rope_type")?.or(own.take("type")?);
        let (pairs, mut gain) = (head_size / 2, 1.0);
        let plain = |pair: i64| f64::from((theta as f32).powf(pair as f32 / pairs as f32).recip());
        // For each pair, the share of its rate that is not slowed by the factor.
        let (factor, kept): (f64, Box<dyn Fn(i64) -> f64>) = match kind.as_deref() {
            None | Some("default") => (1.0, Box::new(|_| 1.0)),
            // Dynamic scaling begins beyond `max_position_embeddings`, where no request is taken:
            // there a position's rates depend on how the prompt was split into steps.
            Some("dynamic") => {
                own.ignore(&["factor"]);
                (1.0, Box::new(|_| 1.0))
            }
            Some("linear") => (own.require("factor")?, Box::new(|_| 0.0)),
            Some("llama3") => {
                let low: f64 = own.require("low_freq_factor")?;
                let high: f64 = own.require("high_freq_factor")?;
                let kept = move |pair| (trained * plain(pair) / TAU - low) / (high - low);
                (own.require("factor")?, Box::new(kept))
            }
            Some("yarn") => {
                let factor = own
                    .take("factor")?
                    .unwrap_or(max_positions as f64 / trained);
                gain = yarn_gain(&mut own, factor)?;
                let pair_at =
                    |turns: f64| pairs as f64 * (trained / (turns * TAU)).ln() / theta.ln();
                let mut low = pair_at(take_nonzero(&mut own, "beta_fast")?.unwrap_or(32.0));
                let mut high = pair_at(take_nonzero(&mut own, "beta_slow")?.unwrap_or(1.0));
                if own.take("truncate")?.unwrap_or(true) {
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
        own.ignore(&["finetuned"]);
        own.finish()?;
        let rate = |pair| {
            let kept = kept(pair).clamp(0.0, 1.0);
            (plain(pair) * (kept + (1.0 - kept) / factor)) as f32
        };
        let rates: Vec<_> = (0..pairs).map(rate).collect();
        ensure!(
            rates.iter().all(|rate| rate.is_finite()),
            "its rope scaling is not sound"
        );
        // Llama 3's `max_position_embeddings` is the scaled length already.
        let scaled = match kind.as_deref() {
            Some("linear" | "yarn") => (trained * factor) as i64,
            _ => max_positions,
        };
        Ok(Self {
            rates,
            gain,
            context: scaled.max(max_positions),
        })
    }

    /// Rounded, since two machines' powers may differ in the last bit.
    pub fn identity(&self) -> String {
        let logs = self.rates.iter().map(|rate| f64::from(*rate).ln());
        format!("{:.2} {:.3}", logs.sum::<f64>(), self.gain)
    }
}

/// To transformers, 0 here means the default.
fn take_nonzero(own: &mut Fields, name: &str) -> Result<Option<f64>> {
    Ok(own.take(name)?.filter(|&value: &f64| value != 0.0))
}

fn yarn_gain(own: &mut Fields, factor: f64) -> Result<f64> {
    let gain = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let pair = take_nonzero(own, "mscale")?.zip(take_nonzero(own, "mscale_all_dim")?);
    let usual = pair.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
    Ok(own.take("attention_factor")?.unwrap_or(usual))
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
