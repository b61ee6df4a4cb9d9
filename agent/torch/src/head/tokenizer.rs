//! A model's tokenizer and chat template: turns a prompt into token ids, and ids back into text.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use tokenizers::Encoding;
use zwerm_proto::Failure;
use zwerm_proto::serving::{ChatMessage, Generation, Prompt};

use super::template::{ChatTemplate, SPLIT_MARK};
use crate::source::Source;

/// Encoding takes about a hundred times a text's size in memory, so a longer text is first counted
/// in slices of this many bytes.
const SLICE_BYTES: usize = 64 << 10;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    /// The EOS token that `tokenizer_config.json` names.
    pub eos: Option<u32>,
    max_model_len: usize,
}

impl Tokenizer {
    pub fn load(source: &Source, max_model_len: usize) -> Result<Self> {
        // `tokenizer.json` is fetched last. So a cache that has it also has the optional files, and
        // can be used offline.
        let config: Value = source.json("tokenizer_config.json")?.unwrap_or_default();
        let legacy: Value = source.json("special_tokens_map.json")?.unwrap_or_default();
        let template = source.text("chat_template.jinja")?;
        let text = source.text("tokenizer.json")?;
        let text = text.ok_or_else(|| source.missing_file_error("tokenizer.json"))?;

        let damaged = |error| anyhow!("tokenizer.json cannot be used: {error}");
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(damaged)?;
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let named: Map<_, _> = named_tokens(&legacy).chain(named_tokens(&config)).collect();
        let eos = named.get("eos_token").and_then(Value::as_str);
        let added = inner.get_added_tokens_decoder().into_values();
        let special_tokens = added
            .filter(|token| token.special)
            .map(|token| token.content);
        Ok(Self {
            eos: eos.and_then(|eos| inner.token_to_id(eos)),
            template: template
                .or_else(|| inline_template(&config))
                .map(|source| ChatTemplate::new(source, named, special_tokens.collect())),
            inner,
            max_model_len,
        })
    }

    /// Returns the text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|error| anyhow!(error))
    }

    /// Returns the token's text if it is a special token.
    pub fn special_token(&self, id: u32) -> Option<String> {
        let token = self.inner.id_to_token(id)?;
        let is_special = self.inner.get_added_vocabulary().is_special_token(&token);
        is_special.then_some(token)
    }

    /// Returns the bytes that a token adds to a text. `is_first` matters because some decoders drop
    /// the space before a text's first word.
    pub fn bytes(&self, id: u32, is_first: bool) -> Result<Vec<u8>> {
        let alone = self.decode(&[id])?;
        if alone.contains(char::REPLACEMENT_CHARACTER) {
            let raw = self
                .inner
                .id_to_token(id)
                .and_then(|token| raw_bytes(&token));
            return Ok(raw.unwrap_or(alone.into_bytes()));
        }
        if is_first {
            return Ok(alone.into_bytes());
        }
        // Decoding the token twice shows how it reads after another token.
        let twice = self.decode(&[id, id])?;
        Ok(twice.strip_prefix(&alone).unwrap_or(&alone).into())
    }

    /// Returns the prompt's token ids, and whether the chat template was applied.
    pub fn encode(&self, request: &Generation) -> Result<(Vec<u32>, bool)> {
        let kwargs = &request.template_kwargs;
        let rendered = match (&*request.prompt, &self.template) {
            (Prompt::Ids(ids), _) => return Ok((ids.clone(), false)),
            (Prompt::Raw(text), _) | (Prompt::Plain(text), None) => {
                return Ok((self.encode_raw(text)?, false));
            }
            (Prompt::Chat(messages), Some(template)) => template.render(messages, kwargs)?,
            (Prompt::Plain(text), Some(template)) => {
                let message = ChatMessage {
                    role: "user".to_owned(),
                    content: text.clone(),
                    name: None,
                };
                template.render(&[message], kwargs)?
            }
            (Prompt::Chat(_), None) => bail!(
                Failure::usage("the model has no chat template")
                    .hint("leave out --system, or over HTTP use /v1/completions")
            ),
        };
        self.refuse_if_far_too_long(&rendered)?;
        let mut ids = Vec::new();
        for piece in rendered.split(SPLIT_MARK) {
            ids.extend(self.encode_text(piece, false)?.get_ids());
        }
        Ok((ids, true))
    }

    /// Encodes text without a template. The BOS token is added unless the text begins with it.
    fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.refuse_if_far_too_long(text)?;
        let encoding = self.encode_text(text, true)?;
        let ids = encoding.get_ids();
        let adds_bos = encoding.get_special_tokens_mask().starts_with(&[1, 0]);
        let has_double_bos = adds_bos && ids[0] == ids[1];
        Ok(ids[usize::from(has_double_bos)..].to_vec())
    }

    fn encode_text(&self, text: &str, add_special_tokens: bool) -> Result<Encoding, Failure> {
        let encoding = self.inner.encode_fast(text, add_special_tokens);
        encoding.map_err(|error| Failure::usage(format!("the prompt cannot be encoded: {error}")))
    }

    /// Refuses a huge prompt before it is encoded whole. Slicing changes the token count a little,
    /// so this refuses only at twice the context length.
    fn refuse_if_far_too_long(&self, mut text: &str) -> Result<()> {
        let mut tokens = 0;
        while text.len() > SLICE_BYTES {
            let (slice, rest) = text.split_at(text.floor_char_boundary(SLICE_BYTES));
            tokens += self
                .encode_text(&slice.replace(SPLIT_MARK, ""), false)?
                .len();
            ensure!(
                tokens <= 2 * self.max_model_len,
                Failure::usage(format!(
                    "the prompt has over {} tokens, and the model's context is {}",
                    2 * self.max_model_len,
                    self.max_model_len
                ))
            );
            text = rest;
        }
        Ok(())
    }
}

/// Returns the entries such as `bos_token`. Each is a string, or an object with a `content` string.
fn named_tokens(config: &Value) -> impl Iterator<Item = (String, Value)> {
    let entries = config.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| {
        let text = value.as_str().or(value["content"].as_str())?;
        key.ends_with("_token").then(|| (key.clone(), text.into()))
    })
}

/// Returns the only chat template in `tokenizer_config.json`, or the default one of several.
fn inline_template(config: &Value) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(all) => &all.iter().find(|entry| entry["name"] == "default")?["template"],
        only => only,
    };
    template.as_str().map(str::to_owned)
}

/// The bytes of a token that is only part of a character: SentencePiece's `<0xF0>`, or a token of
/// byte-level BPE.
fn raw_bytes(token: &str) -> Option<Vec<u8>> {
    if let Some(hex) = token.strip_prefix("<0x").and_then(|t| t.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(hex, 16).ok()?]);
    }
    // A printable byte stands for itself. The others are numbered in order from U+0100.
    let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    let byte = |c: char| match u8::try_from(c) {
        Ok(byte) => Some(byte),
        Err(_) => (0..=u8::MAX)
            .filter(|b| !is_printable(b))
            .nth(c as usize - 0x100),
    };
    token.chars().map(byte).collect()
}
