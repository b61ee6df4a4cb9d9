//! Rotary position embeddings (RoPE): computes a model's frequencies from its config, with linear,
//! Llama 3 or YaRN scaling.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use zwerm_proto::fields::Fields;

/// transformers' defaults, for keys that the config leaves out.
const DEFAULT_THETA: f64 = 10_000.0;
const DEFAULT_BETA_FAST: f64 = 32.0;
const DEFAULT_BETA_SLOW: f64 = 1.0;
const ORIGINAL_MAX_POSITIONS_KEY: &str = "original_max_position_embeddings";

#[derive(Clone, Debug)]
pub struct Rope {
    /// For each pair of a head's dimensions, the angle by which it rotates from one position to the
    /// next.
    pub inv_freq: Vec<f32>,
    /// The factor on the cosines and sines. Only YaRN makes it other than 1.
    pub attention_factor: f64,
    /// The context length, which scaling can extend beyond `max_position_embeddings`.
    pub max_model_len: i64,
}

impl Rope {
    /// Takes the RoPE keys out of `config`.
    pub fn take(config: &mut Fields, head_dim: i64, max_positions: i64) -> Result<Self> {
        // `rope_scaling` is the older name of `rope_parameters`. It wins, as in transformers.
        let rope_scaling = config
            .peek("rope_scaling")
            .and_then(|given| given.as_object());
        let name = match rope_scaling {
            Some(given) if !given.is_empty() => "rope_scaling",
            _ => "rope_parameters",
        };
        let mut parameters = config.take_object(name)?;
        config.ignore_neutral(&[("rope_scaling", "{}")]);
        config.ignore(&["rope_parameters"]);
        parameters.ignore_neutral(&[("partial_rotary_factor", "1")]);
        let theta: Option<f64> = parameters
            .take("rope_theta")?
            .or(config.take("rope_theta")?);
        let theta = theta.unwrap_or(DEFAULT_THETA);
        let original_max_positions: Option<f64> = config
            .take(ORIGINAL_MAX_POSITIONS_KEY)?
            .or(parameters.take(ORIGINAL_MAX_POSITIONS_KEY)?);
        let original_max_positions = original_max_positions.unwrap_or(max_positions as f64);
        let rope_type: Option<String> = parameters.take("rope_type")?.or(parameters.take("type")?);
        let half_dim = head_dim / 2;
        let mut attention_factor = 1.0;
        let base_frequency =
            |pair: i64| f64::from((theta as f32).powf(pair as f32 / half_dim as f32).recip());
        // `extrapolation` is 1 for a pair that keeps its frequency, and 0 for one whose frequency
        // is divided by `factor`. Values between them blend the two.
        let (factor, extrapolation): (f64, Box<dyn Fn(i64) -> f64>) = match rope_type.as_deref() {
            None | Some("default") => (1.0, Box::new(|_| 1.0)),
            // Dynamic scaling starts only beyond `max_position_embeddings`. Longer requests are
            // refused, since their frequencies would depend on how the prefill was chunked.
            Some("dynamic") => {
                parameters.ignore(&["factor"]);
                (1.0, Box::new(|_| 1.0))
            }
            Some("linear") => (parameters.require("factor")?, Box::new(|_| 0.0)),
            Some("llama3") => {
                let low: f64 = parameters.require("low_freq_factor")?;
                let high: f64 = parameters.require("high_freq_factor")?;
                let extrapolation = move |pair| {
                    (original_max_positions * base_frequency(pair) / TAU - low) / (high - low)
                };
                (parameters.require("factor")?, Box::new(extrapolation))
            }
            Some("yarn") => {
                let factor = parameters
                    .take("factor")?
                    .unwrap_or(max_positions as f64 / original_max_positions);
                attention_factor = yarn_attention_factor(&mut parameters, factor)?;
                let correction_dim = |rotations: f64| {
                    half_dim as f64 * (original_max_positions / (rotations * TAU)).ln() / theta.ln()
                };
                let mut low = correction_dim(
                    take_nonzero(&mut parameters, "beta_fast")?.unwrap_or(DEFAULT_BETA_FAST),
                );
                let mut high = correction_dim(
                    take_nonzero(&mut parameters, "beta_slow")?.unwrap_or(DEFAULT_BETA_SLOW),
                );
                if parameters.take("truncate")?.unwrap_or(true) {
                    low = low.floor();
                    high = high.ceil();
                }
                let low = low.max(0.0);
                let high = high.min(head_dim as f64 - 1.0);
                let width = if low == high { 0.001 } else { high - low };
                (
                    factor,
                    Box::new(move |pair| 1.0 - (pair as f64 - low) / width),
                )
            }
            Some(other) => bail!("the rope scaling \"{other}\" is not supported"),
        };
        parameters.ignore(&["finetuned"]);
        parameters.finish()?;
        let frequency = |pair| {
            let extrapolation = extrapolation(pair).clamp(0.0, 1.0);
            (base_frequency(pair) * (extrapolation + (1.0 - extrapolation) / factor)) as f32
        };
        let inv_freq: Vec<_> = (0..half_dim).map(frequency).collect();
        ensure!(
            inv_freq.iter().all(|frequency| frequency.is_finite()),
            "its rope scaling is not sound"
        );
        // Llama 3's `max_position_embeddings` is the scaled length already.
        let scaled = match rope_type.as_deref() {
            Some("linear" | "yarn") => (original_max_positions * factor) as i64,
            _ => max_positions,
        };
        Ok(Self {
            inv_freq,
            attention_factor,
            max_model_len: scaled.max(max_positions),
        })
    }

    /// Summarizes the frequencies for the model's fingerprint. The numbers are rounded, since
    /// `powf` may differ in the last bit between machines.
    pub fn identity(&self) -> String {
        let logs = self
            .inv_freq
            .iter()
            .map(|frequency| f64::from(*frequency).ln());
        format!("{:.2} {:.3}", logs.sum::<f64>(), self.attention_factor)
    }
}

/// Takes a number, and treats 0 as unset, as transformers does.
fn take_nonzero(parameters: &mut Fields, name: &str) -> Result<Option<f64>> {
    Ok(parameters.take(name)?.filter(|&value: &f64| value != 0.0))
}

fn yarn_attention_factor(parameters: &mut Fields, factor: f64) -> Result<f64> {
    let get_mscale = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let given =
        take_nonzero(parameters, "mscale")?.zip(take_nonzero(parameters, "mscale_all_dim")?);
    let default = given.map_or(get_mscale(1.0), |(mscale, all_dim)| {
        get_mscale(mscale) / get_mscale(all_dim)
    });
    Ok(parameters.take("attention_factor")?.unwrap_or(default))
}
