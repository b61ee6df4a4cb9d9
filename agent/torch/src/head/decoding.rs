//! One answer in the making: its tokens so far, the next one, and when it ends.

use anyhow::{Result, ensure};
use tch::Tensor;
use zwerm_proto::Failure;
use zwerm_proto::serving::{DEFAULT_MAX_TOKENS, Finish, Generation, Logprob, Sampling, Token};

use super::detokenizer::Detokenizer;
use super::sampler;
use super::tokenizer::Tokenizer;
use crate::model::Config;

pub struct Decoding {
    /// The prompt's, and then the answer's.
    pub ids: Vec<u32>,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    min_tokens: usize,
    sampling: Sampling,
    /// The tokens that end the answer, and those that it never has.
    end_tokens: Vec<u32>,
    suppressed: Vec<u32>,
    no_repeat_ngram_size: usize,
    logprobs: Option<usize>,
    detokenizer: Detokenizer,
}

impl Decoding {
    /// `generated` are the tokens that an earlier head has made for this request.
    pub fn begin(
        mut request: Generation,
        generated: &[u32],
        tokenizer: &Tokenizer,
        config: &Config,
    ) -> Result<Self> {
        let (ids, is_chat) = tokenizer.encode(&request)?;
        let (prompt_tokens, context) = (ids.len(), config.context as usize);
        ensure!(prompt_tokens > 0, Failure::usage("the prompt has no token"));
        ensure!(
            prompt_tokens < context,
            Failure::usage(format!(
                "the prompt has {prompt_tokens} tokens, and the model's context is {context}, the answer included"
            ))
        );
        for (field, ids) in [
            ("prompt", &ids),
            ("stop_token_ids", &request.stop_token_ids),
        ] {
            if let Some(id) = ids.iter().find(|&&id| i64::from(id) >= config.vocabulary) {
                return Err(Failure::usage(format!("{field}: the model has no token {id}")).into());
            }
        }
        let defaults = &config.generation;
        defaults.apply(&mut request, prompt_tokens);
        let mut end_tokens = request.stop_token_ids;
        if !request.ignore_eos {
            end_tokens.extend(defaults.eos_token_ids.iter().chain(&tokenizer.eos));
        }
        let max_tokens = request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let mut decoding = Self {
            detokenizer: Detokenizer::new(if is_chat { &[] } else { &ids }, request.stop),
            ids,
            prompt_tokens,
            max_tokens: max_tokens.min(context - prompt_tokens),
            min_tokens: request.min_tokens.unwrap_or(0),
            sampling: request.sampling,
            end_tokens,
            suppressed: defaults.suppress_tokens.clone(),
            no_repeat_ngram_size: defaults.no_repeat_ngram_size,
            logprobs: request.logprobs,
        };
        for &id in generated {
            decoding.push(tokenizer, id)?;
        }
        Ok(decoding)
    }

    pub fn next(&mut self, tokenizer: &Tokenizer, logits: &Tensor) -> Result<Token> {
        let (prompt, generated) = self.ids.split_at(self.prompt_tokens);
        let id = sampler::choose(logits, &self.sampling, (prompt, generated), &self.banned())?;
        let listed = self.logprobs.map(|top| sampler::logprobs(logits, id, top));
        let logprobs = listed.into_iter().flatten();
        let logprobs = logprobs.map(|(id, logprob)| self.describe(tokenizer, id, logprob));
        let logprobs = logprobs.collect::<Result<_>>()?;

        let mut text = self.push(tokenizer, id)?;
        let finish = if self.end_tokens.contains(&id) || self.detokenizer.has_stopped() {
            Some(Finish::Stop)
        } else {
            (self.generated() == self.max_tokens).then_some(Finish::Length)
        };
        if finish.is_some() {
            text += &self.detokenizer.rest(tokenizer)?;
        }
        Ok(Token {
            id,
            text,
            finish,
            logprobs,
        })
    }

    fn generated(&self) -> usize {
        self.ids.len() - self.prompt_tokens
    }

    /// Returns the text that can be shown now.
    fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.detokenizer.may_stop = self.generated() >= self.min_tokens;
        self.ids.push(id);
        match self.end_tokens.contains(&id) {
            true => Ok(String::new()),
            false => self.detokenizer.push(tokenizer, id),
        }
    }

    /// The tokens that must not come next.
    fn banned(&self) -> Vec<u32> {
        let mut banned = self.suppressed.clone();
        if self.generated() < self.min_tokens {
            banned.extend(&self.end_tokens);
        }
        if let size @ 1.. = self.no_repeat_ngram_size {
            let ngrams = self.ids.windows(size);
            let repeated = ngrams.filter(|ngram| self.ids.ends_with(&ngram[..size - 1]));
            banned.extend(repeated.map(|ngram| ngram[size - 1]));
        }
        banned
    }

    /// A candidate for the next token.
    fn describe(&self, tokenizer: &Tokenizer, id: u32, logprob: f64) -> Result<Logprob> {
        let mut bytes = tokenizer.bytes(id, self.detokenizer.is_at_start(tokenizer))?;
        // OpenAI's notation for what is not text on its own.
        let token = tokenizer
            .special(id)
            .or_else(|| String::from_utf8(bytes.clone()).ok())
            .unwrap_or_else(|| format!("bytes:{}", bytes.escape_ascii()));
        if self.end_tokens.contains(&id) {
            bytes.clear();
        }
        Ok(Logprob {
            token,
            logprob,
            bytes: bytes.into(),
        })
    }
}
