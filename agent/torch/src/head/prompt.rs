//! A model's tokenizer and chat template.

use anyhow::{Context, Result, anyhow, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;
use zwerm_proto::FailureKind;
use zwerm_proto::serving::{ChatMessage, Prompt};

use crate::model::Config;
use crate::source::Source;

/// A noncharacter. Text is cut at it before it is encoded, so that a message which spells a special
/// token cannot end its own turn.
const CUT: &str = "\u{fdd0}";
/// A template that takes more steps than this is in a loop.
const FUEL: u64 = 10_000_000;

pub struct Language {
    tokenizer: Tokenizer,
    template: Option<String>,
    /// The special tokens that a template may name.
    names: Map<String, Value>,
    specials: Vec<String>,
    ends: Vec<u32>,
}

impl Language {
    pub fn load(source: &Source, config: &Config) -> Result<Self> {
        let text = source
            .text("tokenizer.json")?
            .context("it has no tokenizer.json")?;
        let damaged = |error| anyhow!("tokenizer.json cannot be used: {error}");
        let mut tokenizer: Tokenizer = text.parse().map_err(damaged)?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let usage = source.json("tokenizer_config.json")?.unwrap_or_default();
        let spelt = |value: &Value| {
            value
                .as_str()
                .or(value["content"].as_str())
                .map(Value::from)
        };
        let tokens = usage
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.ends_with("_token"));
        let names: Map<_, _> = tokens
            .filter_map(|(key, value)| Some((key.clone(), spelt(value)?)))
            .collect();
        let listed = usage["chat_template"].as_array().into_iter().flatten();
        let usual = listed
            .filter(|entry| entry["name"] == "default")
            .map(|entry| &entry["template"]);
        let inline = usual
            .chain([&usage["chat_template"]])
            .find_map(Value::as_str);
        let generation = source.json("generation_config.json")?.unwrap_or_default();
        let lists = [&generation["eos_token_id"], &config.end_tokens];
        let ends = lists
            .into_iter()
            .flat_map(|ids| ids.as_array().cloned().unwrap_or(vec![ids.clone()]));
        let named = names
            .get("eos_token")
            .and_then(|end| tokenizer.token_to_id(end.as_str()?));
        let added = tokenizer.get_added_tokens_decoder().into_values();
        Ok(Self {
            template: source
                .text("chat_template.jinja")?
                .or(inline.map(str::to_owned)),
            names,
            specials: added
                .filter(|token| token.special)
                .map(|token| token.content)
                .collect(),
            ends: ends
                .filter_map(|id| u32::try_from(id.as_u64()?).ok())
                .chain(named)
                .collect(),
            tokenizer,
        })
    }

    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer
            .decode(ids, true)
            .map_err(|error| anyhow!(error))
    }

    pub fn name(&self, id: u32) -> String {
        self.tokenizer.decode(&[id], false).unwrap_or_default()
    }

    /// With the ids comes whether a template made them.
    pub fn encode(&self, prompt: &Prompt) -> Result<(Vec<u32>, bool)> {
        let encode = |text: &str, adds_first| match self.tokenizer.encode_fast(text, adds_first) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => {
                Err(FailureKind::Usage.because(format!("the prompt cannot be encoded: {error}")))
            }
        };
        let rendered = match (prompt, &self.template) {
            (Prompt::Ids(ids), _) => return Ok((ids.clone(), false)),
            (Prompt::Raw(text), _) | (Prompt::Plain(text), None) => {
                return Ok((encode(text, true)?, false));
            }
            (Prompt::Chat(messages), Some(template)) => self.render(template, messages),
            (Prompt::Plain(text), Some(template)) => {
                let (role, content) = ("user".to_owned(), text.clone());
                self.render(template, &[ChatMessage { role, content }])
            }
            (Prompt::Chat(_), None) => bail!(
                FailureKind::Usage
                    .because("the model has no chat template")
                    .hint("leave out --system, or over HTTP use /v1/completions")
            ),
        };
        let refused =
            |error| FailureKind::Usage.because(format!("the model's chat template fails: {error}"));
        let rendered = rendered.map_err(refused)?;
        let pieces = rendered.split(CUT).map(|piece| encode(piece, false));
        Ok((pieces.collect::<Result<Vec<_>, _>>()?.concat(), true))
    }

    fn render(&self, template: &str, messages: &[ChatMessage]) -> Result<String, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, text))
        });
        jinja.add_function("strftime_now", |format: String| {
            let formatted = jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now());
            formatted.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        let inert = |m: &ChatMessage| json!({ "role": self.disarm(&m.role), "content": self.disarm(&m.content) });
        let mut variables = self.names.clone();
        variables.insert("messages".into(), messages.iter().map(inert).collect());
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        // These two tags only mark the assistant's text for training.
        let mut template = template.to_owned();
        for (open, close) in [
            ("{% ", " %}"),
            ("{%- ", " %}"),
            ("{% ", " -%}"),
            ("{%- ", " -%}"),
        ] {
            for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
                template = template.replace(
                    &format!("{open}{tag}{close}"),
                    &format!("{open}{plain}{close}"),
                );
            }
        }
        jinja.render_str(&template, Serde(&variables))
    }

    fn disarm(&self, text: &str) -> String {
        let spelt = self
            .specials
            .iter()
            .filter(|special| text.contains(*special));
        spelt.fold(text.to_owned(), |text, special| {
            let (first, rest) = special.split_at(special.ceil_char_boundary(1));
            text.replace(special, &format!("{first}{CUT}{rest}"))
        })
    }
}
