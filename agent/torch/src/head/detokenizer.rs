//! Incremental detokenization: turns a stream of tokens into text that is safe to send at once.
//!
//! Text is held back while it ends in an incomplete UTF-8 character, or in what may become a stop
//! string.

use anyhow::Result;

use super::tokenizer::Tokenizer;

/// This many of the prompt's last tokens are decoded along with the first generated token, whose
/// leading space may depend on them.
const PROMPT_CONTEXT_TOKENS: usize = 6;
/// After this many tokens without a complete character, their text is sent as it is.
const MAX_PENDING_TOKENS: usize = 16;

pub struct Detokenizer {
    /// The latest tokens. Those before `read_offset` have been decoded already, and are kept as
    /// context.
    ids: Vec<u32>,
    read_offset: usize,
    stop_strings: Vec<String>,
    /// Decoded text that is not sent yet, because it may be the start of a stop string.
    held_back: String,
    /// Whether stop strings end the text. The caller keeps it false until it has `min_tokens`.
    pub may_stop: bool,
    has_stopped: bool,
}

impl Detokenizer {
    pub fn new(prompt: &[u32], stop_strings: Vec<String>) -> Self {
        let ids = prompt[prompt.len().saturating_sub(PROMPT_CONTEXT_TOKENS)..].to_vec();
        Self {
            read_offset: ids.len(),
            ids,
            stop_strings,
            held_back: String::new(),
            may_stop: true,
            has_stopped: false,
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Whether the next token starts the text: the tokens kept as context are all special tokens.
    pub fn is_at_start(&self, tokenizer: &Tokenizer) -> bool {
        self.ids
            .iter()
            .all(|&id| tokenizer.special_token(id).is_some())
    }

    /// Adds a token, and returns the text that can be sent now.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.ids.push(id);
        let new = self.decode_new_text(tokenizer)?;
        let is_complete = !new.is_empty() && !new.ends_with(char::REPLACEMENT_CHARACTER);
        if !is_complete && self.ids.len() - self.read_offset < MAX_PENDING_TOKENS {
            return Ok(String::new());
        }
        self.ids.drain(..self.read_offset);
        self.read_offset = self.ids.len();
        Ok(self.release(&new))
    }

    /// Returns the text that was held back, without any incomplete character at its end.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Result<String> {
        if self.has_stopped {
            return Ok(String::new());
        }
        let new = self.decode_new_text(tokenizer)?;
        let text = self.release(new.trim_end_matches(char::REPLACEMENT_CHARACTER));
        Ok(text + &std::mem::take(&mut self.held_back))
    }

    /// Returns the text of the tokens from `read_offset` on, with the earlier ones as context.
    fn decode_new_text(&self, tokenizer: &Tokenizer) -> Result<String> {
        let old = tokenizer.decode(&self.ids[..self.read_offset])?;
        let all = tokenizer.decode(&self.ids)?;
        match all.strip_prefix(&old) {
            Some(new) => Ok(new.to_owned()),
            // Some decoders garble a whole run of byte tokens if its last character is incomplete.
            None => tokenizer.decode(&self.ids[self.read_offset..]),
        }
    }

    /// Appends `new` to the held-back text, and returns the part before any complete or partial
    /// stop string.
    fn release(&mut self, new: &str) -> String {
        let mut text = std::mem::take(&mut self.held_back) + new;
        let stop_offset = self
            .stop_strings
            .iter()
            .filter_map(|stop| text.find(stop))
            .min();
        let stop_offset = stop_offset.filter(|_| self.may_stop);
        let may_begin_stop_string = |at: &usize| {
            let tail = &text[*at..];
            let mut stop_strings = self.stop_strings.iter();
            stop_strings.any(|stop| stop.len() > tail.len() && stop.starts_with(tail))
        };
        let partial_stop_offset = text
            .char_indices()
            .map(|(at, _)| at)
            .find(may_begin_stop_string);
        let withheld = text.split_off(stop_offset.or(partial_stop_offset).unwrap_or(text.len()));
        self.has_stopped = stop_offset.is_some();
        if !self.has_stopped {
            self.held_back = withheld;
        }
        text
    }
}
