//! The text that the built-in trainer learns: lines such as `47+85=132`, a token a character.
//!
//! A tenth of the sums are never trained on, and show whether the model has learnt to add.

use anyhow::Result;
use tch::{Device, Kind, Reduction, Tensor};

use super::llama::{Config, Llama};

pub const ALPHABET: &str = "0123456789+=\n";
pub const END: i64 = 12;
/// Terms have two digits, and answers three, with zeros in front.
const QUESTION: i64 = 6;
const ANSWER: i64 = 4;
const BATCH: usize = 64;

pub fn config() -> Config {
    Config {
        vocab_size: ALPHABET.len() as i64,
        hidden_size: 64,
        intermediate_size: 192,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        max_position_embeddings: 16,
        rms_norm_eps: 1e-6,
        rope_theta: 100.0,
    }
}

pub type Sum = (u32, u32);

/// Only a sum that is right, of terms below 100.
pub fn parse(text: &str) -> Option<Sum> {
    let (question, answer) = text.split_once('=')?;
    let (a, b) = question.split_once('+')?;
    let number = |text: &str| text.trim().parse::<u32>().ok();
    let (a, b) = (number(a)?, number(b)?);
    (a < 100 && b < 100 && a + b == number(answer)?).then_some((a, b))
}

/// One that may be trained on.
pub fn random() -> Sum {
    loop {
        let sum = (rand::random_range(0..100), rand::random_range(0..100));
        if !is_held_out(&sum) {
            return sum;
        }
    }
}

pub fn is_held_out(&(a, b): &Sum) -> bool {
    (a * 131 + b * 71 + a * b) % 101 < 10
}

pub struct Batch(Tensor);

impl Batch {
    pub fn draw(next: impl FnMut() -> Result<Sum>, device: Device) -> Result<Self> {
        let sums: Result<Vec<_>> = std::iter::repeat_with(next).take(BATCH).collect();
        Ok(Self::of(sums?.into_iter(), device))
    }

    pub fn held_out(device: Device) -> Self {
        let sums = (0..100).flat_map(|a| (0..100).map(move |b| (a, b)));
        Self::of(sums.filter(is_held_out), device)
    }

    pub fn samples(&self) -> i64 {
        self.0.size()[0]
    }

    /// Of the answers alone, since nobody can predict a question.
    pub fn loss(&self, model: &Llama) -> Tensor {
        let (logits, answers) = self.predict(model);
        let (logits, answers) = (logits.flatten(0, 1), answers.flatten(0, 1));
        logits.cross_entropy_loss(&answers, None::<Tensor>, Reduction::Mean, -1, 0.0)
    }

    /// The fraction that it would answer rightly, in every character.
    pub fn accuracy(&self, model: &Llama) -> f64 {
        let (logits, answers) = tch::no_grad(|| self.predict(model));
        let right = logits
            .argmax(-1, false)
            .eq_tensor(&answers)
            .all_dim(1, false);
        right.mean(Kind::Double).double_value(&[])
    }

    fn predict(&self, model: &Llama) -> (Tensor, Tensor) {
        let logits = model.forward(&self.0.narrow(1, 0, QUESTION + ANSWER - 1));
        (
            logits.narrow(1, QUESTION - 1, ANSWER),
            self.0.narrow(1, QUESTION, ANSWER),
        )
    }

    fn of(sums: impl Iterator<Item = Sum>, device: Device) -> Self {
        let text: String = sums
            .map(|(a, b)| format!("{a:02}+{b:02}={:03}\n", a + b))
            .collect();
        let tokens = text.chars().filter_map(|c| Some(ALPHABET.find(c)? as i64));
        let tokens = Tensor::from_slice(&tokens.collect::<Vec<_>>());
        Self(tokens.view([-1, QUESTION + ANSWER]).to(device))
    }
}
