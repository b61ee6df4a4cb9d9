//! The state of one request's generation: its tokens so far, how the next is sampled, and when it
//! stops.

use anyhow::{Result, ensure};
use tch::Tensor;
use zwerm_proto::Failure;
use zwerm_proto::serving::{DEFAULT_MAX_TOKENS, Finish, Generation, Logprob, Sampling, Token};

use super::detokenizer::Detokenizer;
use super::sampler;
use super::tokenizer::Tokenizer;
use crate::model::Config;

pub struct Sequence {
    /// The prompt's token ids, followed by the generated ones.
    pub ids: Vec<u32>,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    min_tokens: usize,
    sampling: Sampling,
    /// The tokens that end the generation, including EOS unless the request ignores it.
    stop_token_ids: Vec<u32>,
    /// The tokens that are never sampled.
    suppress_tokens: Vec<u32>,
    no_repeat_ngram_size: usize,
    /// How many alternatives to report with each token, if the request asks for logprobs.
    top_logprobs: Option<usize>,
    detokenizer: Detokenizer,
}

impl Sequence {
    /// Tokenizes and validates a request, and fills in the model's defaults. After a failover,
    /// `generated` holds the tokens that the previous head had generated.
    pub fn new(
        mut request: Generation,
        generated: &[u32],
        tokenizer: &Tokenizer,
        config: &Config,
    ) -> Result<Self> {
        let (ids, is_chat) = tokenizer.encode(&request)?;
        let prompt_tokens = ids.len();
        let context = config.max_model_len as usize;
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
            if let Some(id) = ids.iter().find(|&&id| i64::from(id) >= config.vocab_size) {
                return Err(Failure::usage(format!("{field}: the model has no token {id}")).into());
            }
        }
        let defaults = &config.generation;
        defaults.apply(&mut request, prompt_tokens);
        let mut stop_token_ids = request.stop_token_ids;
        if !request.ignore_eos {
            stop_token_ids.extend(defaults.eos_token_ids.iter().chain(&tokenizer.eos));
        }
        let max_tokens = request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let mut sequence = Self {
            detokenizer: Detokenizer::new(if is_chat { &[] } else { &ids }, request.stop),
            ids,
            prompt_tokens,
            max_tokens: max_tokens.min(context - prompt_tokens),
            min_tokens: request.min_tokens.unwrap_or(0),
            sampling: request.sampling,
            stop_token_ids,
            suppress_tokens: defaults.suppress_tokens.clone(),
            no_repeat_ngram_size: defaults.no_repeat_ngram_size,
            top_logprobs: request.logprobs,
        };
        for &id in generated {
            sequence.push(tokenizer, id)?;
        }
        Ok(sequence)
    }

    /// Samples the next token from `logits`, appends it, and returns it with its text.
    pub fn sample_next(&mut self, tokenizer: &Tokenizer, logits: &Tensor) -> Result<Token> {
        let (prompt, generated) = self.ids.split_at(self.prompt_tokens);
        let id = sampler::sample(logits, &self.sampling, prompt, generated, &self.banned())?;
        let mut logprobs = Vec::new();
        if let Some(top) = self.top_logprobs {
            for (id, logprob) in sampler::logprobs(logits, id, top) {
                logprobs.push(self.logprob_entry(tokenizer, id, logprob)?);
            }
        }

        let mut text = self.push(tokenizer, id)?;
        let finish = if self.stop_token_ids.contains(&id) || self.detokenizer.has_stopped() {
            Some(Finish::Stop)
        } else {
            (self.num_generated() == self.max_tokens).then_some(Finish::Length)
        };
        if finish.is_some() {
            text += &self.detokenizer.finish(tokenizer)?;
        }
        Ok(Token {
            id,
            text,
            finish,
            logprobs,
        })
    }

    fn num_generated(&self) -> usize {
        self.ids.len() - self.prompt_tokens
    }

    /// Appends a token, and returns the text that can be streamed now.
    fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.detokenizer.may_stop = self.num_generated() >= self.min_tokens;
        self.ids.push(id);
        match self.stop_token_ids.contains(&id) {
            true => Ok(String::new()),
            false => self.detokenizer.push(tokenizer, id),
        }
    }

    /// The tokens that must not come next.
    fn banned(&self) -> Vec<u32> {
        let mut banned = self.suppress_tokens.clone();
        if self.num_generated() < self.min_tokens {
            banned.extend(&self.stop_token_ids);
        }
        if let size @ 1.. = self.no_repeat_ngram_size {
            let ngrams = self.ids.windows(size);
            let repeated = ngrams.filter(|ngram| self.ids.ends_with(&ngram[..size - 1]));
            banned.extend(repeated.map(|ngram| ngram[size - 1]));
        }
        banned
    }

    /// Describes one candidate for the next token, as OpenAI's API does.
    fn logprob_entry(&self, tokenizer: &Tokenizer, id: u32, logprob: f64) -> Result<Logprob> {
        let mut bytes = tokenizer.bytes(id, self.detokenizer.is_at_start(tokenizer))?;
        // `bytes:` is OpenAI's notation for a token that is not valid UTF-8 on its own.
        let token = tokenizer
            .special_token(id)
            .or_else(|| String::from_utf8(bytes.clone()).ok())
            .unwrap_or_else(|| format!("bytes:{}", bytes.escape_ascii()));
        if self.stop_token_ids.contains(&id) {
            bytes.clear();
        }
        Ok(Logprob {
            token,
            logprob,
            bytes: bytes.into(),
        })
    }
}
