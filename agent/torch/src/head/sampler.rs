//! Samples the next token from the logits.
//!
//! The random draw depends only on the seed and the token's index, so a head that takes over a
//! request samples the same tokens.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use zwerm_core::cluster::StableRng;
use zwerm_proto::Failure;
use zwerm_proto::serving::Sampling;

/// A token whose probability is below this fraction of the highest is never sampled.
const MIN_RELATIVE_PROBABILITY: f32 = 1e-9;
/// Below this temperature, the most likely token is always taken.
const GREEDY_TEMPERATURE: f64 = 1e-6;

/// Applies penalties, bans, temperature, top-k, top-p and min-p, in that order as transformers
/// does, and then draws a token.
pub fn sample(
    logits: &Tensor,
    sampling: &Sampling,
    prompt: &[u32],
    generated: &[u32],
    banned: &[u32],
) -> Result<u32> {
    let is_finite = logits.max().double_value(&[]).is_finite();
    ensure!(is_finite, "the output layer gave NaN or infinity");
    let mut logits = apply_penalties(logits, sampling, prompt, generated);
    if !banned.is_empty() {
        let banned = counts(banned, &logits).gt(0);
        logits = logits.masked_fill(&banned, f64::NEG_INFINITY);
    }
    let max_logit = logits.max().double_value(&[]);
    ensure!(
        max_logit.is_finite(),
        Failure::usage("every token is ruled out")
    );
    let temperature = sampling.temperature.unwrap_or(0.0);
    if temperature < GREEDY_TEMPERATURE {
        let argmax = Vec::<f32>::try_from(logits)?
            .iter()
            .position(|&logit| logit == max_logit as f32);
        return Ok(argmax.unwrap_or_default() as u32);
    }
    // Unnormalized probabilities, in which the most likely token has 1.
    let probs = Vec::<f32>::try_from(((logits - max_logit) / temperature).exp())?;
    let mut probs: Vec<_> = (0..)
        .zip(probs)
        .filter(|(_, prob)| *prob > MIN_RELATIVE_PROBABILITY)
        .collect();
    let top_p = sampling.top_p.filter(|&p| p < 1.0);
    let top_k = sampling.top_k.filter(|&k| k > 0);
    if top_k.is_some() || top_p.is_some() {
        probs.sort_by(|a, b| b.1.total_cmp(&a.1));
        probs.truncate(top_k.unwrap_or(usize::MAX));
    }
    if let Some(fraction) = top_p {
        probs.truncate(1 + cumulative_index(&probs, fraction));
    }
    if let Some(min_p) = sampling.min_p {
        probs.retain(|(_, prob)| f64::from(*prob) >= min_p);
    }
    let draw =
        StableRng::new(sampling.seed, generated.len() as u64).bits() as f64 / u64::MAX as f64;
    Ok(probs[cumulative_index(&probs, draw)].0)
}

/// Returns the first index at which the cumulative probability reaches `fraction` of the total.
fn cumulative_index(probs: &[(u32, f32)], fraction: f64) -> usize {
    let mut remaining = fraction * probs.iter().map(|(_, prob)| f64::from(*prob)).sum::<f64>();
    let reached = probs.iter().position(|(_, prob)| {
        remaining -= f64::from(*prob);
        remaining <= 0.0
    });
    reached.unwrap_or(probs.len() - 1)
}

/// How often each token of the vocabulary is among `ids`.
fn counts(ids: &[u32], logits: &Tensor) -> Tensor {
    let vocab_size = logits.size()[0];
    let mut counts = vec![0f32; vocab_size as usize];
    for &id in ids {
        if let Some(count) = counts.get_mut(id as usize) {
            *count += 1.0;
        }
    }
    Tensor::from_slice(&counts)
}

/// The repetition penalty counts the prompt's tokens too. The presence and frequency penalties
/// count only generated tokens, as OpenAI's do.
fn apply_penalties(
    logits: &Tensor,
    sampling: &Sampling,
    prompt: &[u32],
    generated: &[u32],
) -> Tensor {
    let mut logits = logits.shallow_clone();
    if let Some(penalty) = sampling.repetition_penalty.filter(|&p| p != 1.0) {
        let seen = counts(&[prompt, generated].concat(), &logits).gt(0);
        let penalized = (&logits * penalty).where_self(&logits.lt(0), &(&logits / penalty));
        logits = penalized.where_self(&seen, &logits);
    }
    if (sampling.presence_penalty, sampling.frequency_penalty) == (0.0, 0.0) {
        return logits;
    }
    let counts = counts(generated, &logits);
    logits - counts.sign() * sampling.presence_penalty - counts * sampling.frequency_penalty
}

/// Returns the log-probabilities of the `chosen` token and then of the `top` most likely ones,
/// before any penalty or temperature.
pub fn logprobs(logits: &Tensor, chosen: u32, top: usize) -> Vec<(u32, f64)> {
    let all = logits.log_softmax(0, Kind::Double);
    let (_, top_ids) = all.topk((top as i64).min(all.size()[0]), 0, true, true);
    let top_ids = (0..top_ids.size()[0]).map(|rank| top_ids.int64_value(&[rank]) as u32);
    let ids = std::iter::once(chosen).chain(top_ids);
    ids.map(|id| (id, all.double_value(&[id.into()]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frequencies(sampling: &Sampling, generated: &[u32]) -> [f64; 4] {
        let logits = Tensor::from_slice(&[0.1f32, 0.4, 0.2, 0.3]).log();
        let mut frequencies = [0.0; 4];
        for seed in 0..4_000 {
            let sampling = Sampling {
                seed,
                ..sampling.clone()
            };
            frequencies[sample(&logits, &sampling, &[], generated, &[]).unwrap() as usize] +=
                1.0 / 4_000.0;
        }
        frequencies
    }

    #[test]
    fn tokens_are_drawn_as_often_as_each_option_implies() {
        let warm = Sampling {
            temperature: Some(1.0),
            ..Sampling::default()
        };
        let cases = [
            (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
            (warm.clone(), [0.1, 0.4, 0.2, 0.3]),
            (
                Sampling {
                    temperature: Some(0.5),
                    ..warm.clone()
                },
                [0.033, 0.533, 0.133, 0.3],
            ),
            (
                Sampling {
                    top_k: Some(2),
                    ..warm.clone()
                },
                [0.0, 0.571, 0.0, 0.429],
            ),
            (
                Sampling {
                    top_p: Some(0.8),
                    ..warm.clone()
                },
                [0.0, 0.444, 0.222, 0.333],
            ),
            (
                Sampling {
                    min_p: Some(0.6),
                    ..warm.clone()
                },
                [0.0, 0.571, 0.0, 0.429],
            ),
            (
                Sampling {
                    repetition_penalty: Some(2.0),
                    ..warm.clone()
                },
                [0.132, 0.211, 0.263, 0.395],
            ),
            (
                Sampling {
                    frequency_penalty: 2f64.ln(),
                    ..warm.clone()
                },
                [0.143, 0.143, 0.286, 0.429],
            ),
            (
                Sampling {
                    presence_penalty: 2f64.ln(),
                    ..warm
                },
                [0.125, 0.25, 0.25, 0.375],
            ),
        ];
        for (sampling, expected) in cases {
            let found = frequencies(&sampling, &[1, 1]);
            let is_near = |(a, b): (&f64, f64)| (a - b).abs() < 0.025 && (*a == 0.0) == (b == 0.0);
            assert!(
                found.iter().zip(expected).all(is_near),
                "{sampling:?}: {found:?}"
            );
        }
    }
}
