//! The probabilities of an answer's tokens, in the two forms that OpenAI's API has for them.

use std::collections::BTreeMap;

use serde::Serialize;
use zwerm_proto::serving::{Logprob, Token};

use super::request::Api;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Chat {
        content: Vec<WithAlternatives<'a>>,
    },
    Text {
        tokens: Vec<&'a str>,
        token_logprobs: Vec<f64>,
        top_logprobs: Vec<BTreeMap<&'a str, f64>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct WithAlternatives<'a> {
    #[serde(flatten)]
    sampled: &'a Logprob,
    top_logprobs: &'a [Logprob],
}

impl<'a> Logprobs<'a> {
    /// `None` if they were not asked for. `offset` is the characters of the answer before `tokens`.
    pub fn new(api: Api, tokens: &'a [Token], mut offset: usize) -> Option<Self> {
        let split = |token: &'a Token| {
            let (sampled, top_logprobs) = token.logprobs.split_first()?;
            Some(WithAlternatives {
                sampled,
                top_logprobs,
            })
        };
        let content: Vec<_> = tokens.iter().map(split).collect::<Option<_>>()?;
        if content.is_empty() {
            return None;
        }
        if api == Api::Chat {
            return Some(Self::Chat { content });
        }
        let mut text_offset = Vec::new();
        for token in tokens {
            // A token that begins within a character has that character's offset.
            let is_within = sampled_bytes(token).first().is_some_and(is_continuation);
            text_offset.push(offset.saturating_sub(is_within.into()));
            offset += characters_begun(token);
        }
        // Of two tokens that are spelt alike, the likelier is kept.
        let by_name = |entry: &WithAlternatives<'a>| {
            let top = entry.top_logprobs.iter().rev();
            top.map(|each| (each.token.as_str(), each.logprob))
                .collect()
        };
        Some(Self::Text {
            tokens: content
                .iter()
                .map(|entry| entry.sampled.token.as_str())
                .collect(),
            token_logprobs: content.iter().map(|entry| entry.sampled.logprob).collect(),
            top_logprobs: content.iter().map(by_name).collect(),
            text_offset,
        })
    }
}

/// How many UTF-8 characters start within the token.
pub fn characters_begun(token: &Token) -> usize {
    let bytes = sampled_bytes(token).iter();
    bytes.filter(|byte| !is_continuation(byte)).count()
}

fn sampled_bytes(token: &Token) -> &[u8] {
    token.logprobs.first().map_or(&[], |sampled| &sampled.bytes)
}

fn is_continuation(byte: &u8) -> bool {
    matches!(byte, 0x80..=0xbf)
}
