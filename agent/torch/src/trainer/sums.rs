//! The built-in trainer's toy task: lines such as `47+85=132`, with one token for each character.
//!
//! A tenth of the sums are held out, to show whether the model has learnt to add.

use anyhow::Result;
use tch::{Device, Kind, Reduction, Tensor};

use super::llama::{Config, Llama};

pub const ALPHABET: &str = "0123456789+=\n";
pub const EOS_TOKEN_ID: i64 = 12;
/// The length of a question such as `07+85=`. Numbers are padded with zeros.
const QUESTION_TOKENS: i64 = 6;
/// The length of an answer: three digits and a newline.
const ANSWER_TOKENS: i64 = 4;
const BATCH_SIZE: usize = 64;
/// Each term of a sum is below this.
const TERM_LIMIT: u32 = 100;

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

/// Parses a sum. Returns `None` if it is wrong, or if a term is too large.
pub fn parse(text: &str) -> Option<Sum> {
    let (question, answer) = text.split_once('=')?;
    let (a, b) = question.split_once('+')?;
    let number = |text: &str| text.trim().parse::<u32>().ok();
    let a = number(a)?;
    let b = number(b)?;
    (a < TERM_LIMIT && b < TERM_LIMIT && a + b == number(answer)?).then_some((a, b))
}

/// Returns a random sum that is not held out.
pub fn random() -> Sum {
    loop {
        let sum = (
            rand::random_range(0..TERM_LIMIT),
            rand::random_range(0..TERM_LIMIT),
        );
        if !is_held_out(&sum) {
            return sum;
        }
    }
}

/// Picks about a tenth of all sums, by an arbitrary hash.
pub fn is_held_out(&(a, b): &Sum) -> bool {
    (a * 131 + b * 71 + a * b) % 101 < 10
}

/// Token ids, with one sum in each row.
pub struct Batch(Tensor);

impl Batch {
    pub fn draw(next: impl FnMut() -> Result<Sum>, device: Device) -> Result<Self> {
        let sums: Result<Vec<_>> = std::iter::repeat_with(next).take(BATCH_SIZE).collect();
        Ok(Self::from_sums(sums?.into_iter(), device))
    }

    pub fn held_out(device: Device) -> Self {
        let sums = (0..TERM_LIMIT).flat_map(|a| (0..TERM_LIMIT).map(move |b| (a, b)));
        Self::from_sums(sums.filter(is_held_out), device)
    }

    pub fn samples(&self) -> i64 {
        self.0.size()[0]
    }

    /// The cross-entropy over the answers' tokens only, since the questions are random.
    pub fn loss(&self, model: &Llama) -> Tensor {
        let (logits, answers) = self.predict(model);
        let logits = logits.flatten(0, 1);
        let answers = answers.flatten(0, 1);
        logits.cross_entropy_loss(&answers, None::<Tensor>, Reduction::Mean, -1, 0.0)
    }

    /// The fraction of sums whose whole answer the model predicts.
    pub fn accuracy(&self, model: &Llama) -> f64 {
        let (logits, answers) = tch::no_grad(|| self.predict(model));
        let is_correct = logits
            .argmax(-1, false)
            .eq_tensor(&answers)
            .all_dim(1, false);
        is_correct.mean(Kind::Double).double_value(&[])
    }

    /// Returns the logits at the answers' positions, and the answers' tokens.
    fn predict(&self, model: &Llama) -> (Tensor, Tensor) {
        let logits = model.forward(&self.0.narrow(1, 0, QUESTION_TOKENS + ANSWER_TOKENS - 1));
        (
            logits.narrow(1, QUESTION_TOKENS - 1, ANSWER_TOKENS),
            self.0.narrow(1, QUESTION_TOKENS, ANSWER_TOKENS),
        )
    }

    fn from_sums(sums: impl Iterator<Item = Sum>, device: Device) -> Self {
        let text: String = sums
            .map(|(a, b)| format!("{a:02}+{b:02}={:03}\n", a + b))
            .collect();
        let tokens = text.chars().filter_map(|c| Some(ALPHABET.find(c)? as i64));
        let tokens = Tensor::from_slice(&tokens.collect::<Vec<_>>());
        Self(
            tokens
                .view([-1, QUESTION_TOKENS + ANSWER_TOKENS])
                .to(device),
        )
    }
}
