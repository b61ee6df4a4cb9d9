//! From tokens to text that can be shown at once: whole characters, and no part of a stop string.

use anyhow::Result;

use super::tokenizer::Tokenizer;

/// The prompt's last tokens are decoded with the answer's first, whose spaces may depend on them.
const CONTEXT: usize = 6;
/// Bytes that have made no character within this many tokens never will.
const MAX_UNSHOWN: usize = 16;

pub struct Detokenizer {
    /// Some tokens that have been spelt, and then those that have not.
    ids: Vec<u32>,
    spelt: usize,
    stops: Vec<String>,
    /// What a stop string begins with.
    held: String,
    /// Whether a stop string that is completed now ends the text.
    pub may_stop: bool,
    has_stopped: bool,
}

impl Detokenizer {
    pub fn new(before: &[u32], stops: Vec<String>) -> Self {
        let ids = before[before.len().saturating_sub(CONTEXT)..].to_vec();
        Self {
            spelt: ids.len(),
            ids,
            stops,
            held: String::new(),
            may_stop: true,
            has_stopped: false,
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Whether no text stands before the next token.
    pub fn is_at_start(&self, tokenizer: &Tokenizer) -> bool {
        self.ids.iter().all(|&id| tokenizer.special(id).is_some())
    }

    /// What can be shown now.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.ids.push(id);
        let new = self.unspelt(tokenizer)?;
        let is_whole = !new.is_empty() && !new.ends_with(char::REPLACEMENT_CHARACTER);
        if !is_whole && self.ids.len() - self.spelt < MAX_UNSHOWN {
            return Ok(String::new());
        }
        self.ids.drain(..self.spelt);
        self.spelt = self.ids.len();
        Ok(self.release(&new))
    }

    /// What is left at the end, but for a character that was never finished.
    pub fn rest(&mut self, tokenizer: &Tokenizer) -> Result<String> {
        if self.has_stopped {
            return Ok(String::new());
        }
        let new = self.unspelt(tokenizer)?;
        let shown = self.release(new.trim_end_matches(char::REPLACEMENT_CHARACTER));
        Ok(shown + &std::mem::take(&mut self.held))
    }

    fn unspelt(&self, tokenizer: &Tokenizer) -> Result<String> {
        let (old, all) = (
            tokenizer.decode(&self.ids[..self.spelt])?,
            tokenizer.decode(&self.ids)?,
        );
        match all.strip_prefix(&old) {
            Some(new) => Ok(new.to_owned()),
            // Some decoders spoil a whole run of byte tokens if one character of it is unfinished.
            None => tokenizer.decode(&self.ids[self.spelt..]),
        }
    }

    fn release(&mut self, new: &str) -> String {
        let mut text = std::mem::take(&mut self.held) + new;
        let stop = self.stops.iter().filter_map(|stop| text.find(stop)).min();
        let stop = stop.filter(|_| self.may_stop);
        let begins_one = |at: &usize| {
            let end = &text[*at..];
            let mut stops = self.stops.iter();
            stops.any(|stop| stop.len() > end.len() && stop.starts_with(end))
        };
        let doubt = text.char_indices().map(|(at, _)| at).find(begins_one);
        let kept = text.split_off(stop.or(doubt).unwrap_or(text.len()));
        self.has_stopped = stop.is_some();
        if !self.has_stopped {
            self.held = kept;
        }
        text
    }
}
