//! A model's chat template, rendered as transformers does.

use std::collections::BTreeMap;
use std::error::Error as _;

use anyhow::{Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};
use zwerm_proto::serving::ChatMessage;
use zwerm_proto::{Failure, FailureKind};

/// A noncharacter. Text is cut at it before it is encoded, so that a message which spells a special
/// token cannot end its own turn.
pub const CUT: &str = "\u{fdd0}";
/// A template that takes more steps than this is in a loop.
const FUEL: u64 = 10_000_000;
/// Variables that a request's `chat_template_kwargs` cannot set.
const RESERVED: [&str; 3] = ["messages", "tools", "documents"];

#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

pub struct ChatTemplate {
    source: String,
    /// The special tokens that it may name, such as `bos_token`.
    named_tokens: Map<String, Value>,
    /// How every special token is spelt.
    specials: Vec<String>,
}

impl ChatTemplate {
    pub fn new(
        mut source: String,
        named_tokens: Map<String, Value>,
        specials: Vec<String>,
    ) -> Self {
        // These two tags only mark the assistant's text for training.
        for open in ["{% ", "{%- ", "{%", "{%-"] {
            for close in [" %}", " -%}", "%}", "-%}"] {
                for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
                    source = source.replace(
                        &format!("{open}{tag}{close}"),
                        &format!("{open} {plain} {close}"),
                    );
                }
            }
        }
        Self {
            source,
            named_tokens,
            specials,
        }
    }

    pub fn render(
        &self,
        messages: &[ChatMessage],
        kwargs: &BTreeMap<String, Value>,
    ) -> Result<String> {
        // A template that raises has refused this chat. Any other error is the model's.
        let fails = |error: Error| {
            let kind = match error.source().is_some_and(|cause| cause.is::<Raised>()) {
                true => FailureKind::Usage,
                false => FailureKind::Failed,
            };
            kind.because(format!("the model's chat template fails: {error}"))
        };
        let jinja = environment().map_err(fails)?;
        let template = jinja.template_from_str(&self.source).map_err(fails)?;

        let messages = messages.iter().map(|message| ChatMessage {
            role: self.escape(&message.role),
            content: self.escape(&message.content),
            name: message.name.as_deref().map(|name| self.escape(name)),
        });
        let mut variables = self.named_tokens.clone();
        variables.extend(RESERVED.map(|name| (name.to_owned(), Value::Null)));
        variables.insert("add_generation_prompt".into(), true.into());
        let used = template.undeclared_variables(false);
        for (name, value) in kwargs {
            ensure!(
                used.contains(name) && !RESERVED.contains(&name.as_str()),
                Failure::usage(format!(
                    "chat_template_kwargs.{name} is no option of the model's chat template"
                ))
            );
            let escaped = value.as_str().map(|text| self.escape(text).into());
            variables.insert(name.clone(), escaped.unwrap_or_else(|| value.clone()));
        }
        let variables = variables.into_iter();
        let mut context: BTreeMap<_, _> = variables
            .map(|(name, value)| (name, minijinja::Value::from(Serde(value))))
            .collect();
        // Not by way of JSON, which would sort each message's keys.
        context.insert("messages".into(), Serde(Vec::from_iter(messages)).into());
        Ok(template.render(context).map_err(fails)?)
    }

    /// Puts a [`CUT`] into each special token that `text` spells.
    fn escape(&self, text: &str) -> String {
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

fn environment<'a>() -> Result<Environment<'a>, Error> {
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
        Err::<String, _>(Error::new(ErrorKind::InvalidOperation, text).with_source(Raised))
    });
    jinja.add_filter("tojson", super::python_json::tojson);
    jinja.add_function("strftime_now", |format: String| {
        let formatted = jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now());
        formatted.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    Ok(jinja)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String, FailureKind> {
        let message = ChatMessage {
            role: "user".into(),
            content: "It's <b> & é".into(),
            name: None,
        };
        let template = ChatTemplate::new(source.into(), Map::new(), Vec::new());
        let rendered = template.render(&[message], &BTreeMap::new());
        rendered.map_err(|error| error.downcast::<Failure>().unwrap().kind)
    }

    #[test]
    fn json_is_written_as_by_python() {
        let expected = r#"[{"role": "user", "content": "It's <b> & é"}]"#;
        assert_eq!(render("{{ messages | tojson }}").unwrap(), expected);
        let indented = render("{%generation%}{{ [1, 2] | tojson(indent=1) }}{%endgeneration%}");
        assert_eq!(indented.unwrap(), "[\n 1,\n 2\n]");
    }

    #[test]
    fn only_a_template_that_raises_blames_the_request() {
        assert_eq!(
            render("{{ raise_exception('no') }}"),
            Err(FailureKind::Usage)
        );
        assert_eq!(render("{{ messages | unknown }}"), Err(FailureKind::Failed));
    }
}
