//! Choosing the next token. The draw depends on the seed and the token's place alone, so a head that
//! takes over an answer makes the same choices.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use zwerm_core::cluster::StableRng;
use zwerm_proto::Failure;
use zwerm_proto::serving::Sampling;

/// Tokens that are this many times less likely than the best are never drawn.
const NEGLIGIBLE: f32 = 1e-9;

/// `sequence` is the prompt, and the answer so far. The steps are in transformers' order.
pub fn choose(
    logits: &Tensor,
    sampling: &Sampling,
    sequence: (&[u32], &[u32]),
    banned: &[u32],
) -> Result<u32> {
    let is_sound = logits.max().double_value(&[]).is_finite();
    ensure!(is_sound, "the output layer gave NaN or infinity");
    let mut logits = penalise(logits, sampling, sequence);
    if !banned.is_empty() {
        let banned = counts(banned, &logits).gt(0);
        logits = logits.masked_fill(&banned, f64::NEG_INFINITY);
    }
    let best = logits.max().double_value(&[]);
    ensure!(best.is_finite(), Failure::usage("every token is ruled out"));
    let temperature = sampling.temperature.unwrap_or(0.0);
    if temperature < 1e-6 {
        let first = Vec::<f32>::try_from(logits)?
            .iter()
            .position(|&logit| logit == best as f32);
        return Ok(first.unwrap_or_default() as u32);
    }
    let odds = Vec::<f32>::try_from(((logits - best) / temperature).exp())?;
    let mut odds: Vec<_> = (0..).zip(odds).filter(|(_, o)| *o > NEGLIGIBLE).collect();
    let top_p = sampling.top_p.filter(|&p| p < 1.0);
    let top_k = sampling.top_k.filter(|&k| k > 0);
    if top_k.is_some() || top_p.is_some() {
        odds.sort_by(|a, b| b.1.total_cmp(&a.1));
        odds.truncate(top_k.unwrap_or(usize::MAX));
    }
    if let Some(share) = top_p {
        odds.truncate(1 + reach(&odds, share));
    }
    if let Some(least) = sampling.min_p {
        // The likeliest token's odds are 1.
        odds.retain(|(_, own)| f64::from(*own) >= least);
    }
    let draw =
        StableRng::new(sampling.seed, sequence.1.len() as u64).bits() as f64 / u64::MAX as f64;
    Ok(odds[reach(&odds, draw)].0)
}

/// The place of the first by which that share of all the odds is reached.
fn reach(odds: &[(u32, f32)], share: f64) -> usize {
    let mut left = share * odds.iter().map(|(_, o)| f64::from(*o)).sum::<f64>();
    let reached = odds.iter().position(|(_, own)| {
        left -= f64::from(*own);
        left <= 0.0
    });
    reached.unwrap_or(odds.len() - 1)
}

/// How often each token of the vocabulary is among `ids`.
fn counts(ids: &[u32], logits: &Tensor) -> Tensor {
    let vocabulary = logits.size()[0];
    let mut counts = vec![0f32; vocabulary as usize];
    for &id in ids {
        if let Some(count) = counts.get_mut(id as usize) {
            *count += 1.0;
        }
    }
    Tensor::from_slice(&counts)
}

/// The repetition penalty counts the prompt too. OpenAI's two count only the answer.
fn penalise(logits: &Tensor, sampling: &Sampling, (prompt, answer): (&[u32], &[u32])) -> Tensor {
    let mut logits = logits.shallow_clone();
    if let Some(penalty) = sampling.repetition_penalty.filter(|&p| p != 1.0) {
        let seen = counts(&[prompt, answer].concat(), &logits).gt(0);
        let lowered = (&logits * penalty).where_self(&logits.lt(0), &(&logits / penalty));
        logits = lowered.where_self(&seen, &logits);
    }
    if (sampling.presence_penalty, sampling.frequency_penalty) == (0.0, 0.0) {
        return logits;
    }
    let counts = counts(answer, &logits);
    logits - counts.sign() * sampling.presence_penalty - counts * sampling.frequency_penalty
}

/// As the model gave them: of the chosen token, and then of the `top` likeliest.
pub fn logprobs(logits: &Tensor, chosen: u32, top: usize) -> Vec<(u32, f64)> {
    let all = logits.log_softmax(0, Kind::Double);
    let (_, best) = all.topk((top as i64).min(all.size()[0]), 0, true, true);
    let best = (0..best.size()[0]).map(|place| best.int64_value(&[place]) as u32);
    let ids = std::iter::once(chosen).chain(best);
    ids.map(|id| (id, all.double_value(&[id.into()]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(sampling: &Sampling, made: &[u32]) -> [f64; 4] {
        let (logits, mut shares) = (Tensor::from_slice(&[0.1f32, 0.4, 0.2, 0.3]).log(), [0.0; 4]);
        for seed in 0..4_000 {
            let sampling = Sampling {
                seed,
                ..sampling.clone()
            };
            shares[choose(&logits, &sampling, (&[], made), &[]).unwrap() as usize] += 1.0 / 4_000.0;
        }
        shares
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
            let found = shares(&sampling, &[1, 1]);
            let is_near = |(a, b): (&f64, f64)| (a - b).abs() < 0.025 && (*a == 0.0) == (b == 0.0);
            assert!(
                found.iter().zip(expected).all(is_near),
                "{sampling:?}: {found:?}"
            );
        }
    }
}
