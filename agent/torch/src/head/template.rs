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

/// A Unicode noncharacter that is put inside any special token in a user's message. The rendered
/// text is split there before it is tokenized, so a message cannot inject a special token.
pub const SPLIT_MARK: &str = "\u{fdd0}";
/// Rendering fails after this many steps, which stops a template that loops for ever.
const MAX_RENDER_STEPS: u64 = 10_000_000;
/// Variables that a request's `chat_template_kwargs` cannot set.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "documents"];

#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct RaisedByTemplate;

pub struct ChatTemplate {
    source: String,
    /// The special tokens that the template may use as variables, such as `bos_token`.
    named_tokens: Map<String, Value>,
    /// The text of every special token.
    special_tokens: Vec<String>,
}

impl ChatTemplate {
    pub fn new(
        mut source: String,
        named_tokens: Map<String, Value>,
        special_tokens: Vec<String>,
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
            special_tokens,
        }
    }

    /// Renders a chat as a prompt. `kwargs` are the request's `chat_template_kwargs`.
    pub fn render(
        &self,
        messages: &[ChatMessage],
        kwargs: &BTreeMap<String, Value>,
    ) -> Result<String> {
        // `raise_exception` means that the request is at fault. Any other error is the template's.
        let to_failure = |error: Error| {
            let kind = match error
                .source()
                .is_some_and(|cause| cause.is::<RaisedByTemplate>())
            {
                true => FailureKind::Usage,
                false => FailureKind::Failed,
            };
            kind.because(format!("the model's chat template fails: {error}"))
        };
        let jinja = environment().map_err(to_failure)?;
        let template = jinja.template_from_str(&self.source).map_err(to_failure)?;

        let messages = messages.iter().map(|message| ChatMessage {
            role: self.escape(&message.role),
            content: self.escape(&message.content),
            name: message.name.as_deref().map(|name| self.escape(name)),
        });
        let mut variables = self.named_tokens.clone();
        variables.extend(RESERVED_VARIABLES.map(|name| (name.to_owned(), Value::Null)));
        variables.insert("add_generation_prompt".into(), true.into());
        let used = template.undeclared_variables(false);
        for (name, value) in kwargs {
            ensure!(
                used.contains(name) && !RESERVED_VARIABLES.contains(&name.as_str()),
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
        // The messages do not go through `serde_json::Value`, which would sort their keys.
        context.insert("messages".into(), Serde(Vec::from_iter(messages)).into());
        Ok(template.render(context).map_err(to_failure)?)
    }

    /// Puts a [`SPLIT_MARK`] inside each special token that occurs in `text`.
    fn escape(&self, text: &str) -> String {
        let present = self
            .special_tokens
            .iter()
            .filter(|special| text.contains(*special));
        present.fold(text.to_owned(), |text, special| {
            let (first, rest) = special.split_at(special.ceil_char_boundary(1));
            text.replace(special, &format!("{first}{SPLIT_MARK}{rest}"))
        })
    }
}

/// Builds a Jinja environment with the options, filters and functions that transformers provides.
fn environment<'a>() -> Result<Environment<'a>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    jinja.set_fuel(Some(MAX_RENDER_STEPS));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |text: String| {
        Err::<String, _>(
            Error::new(ErrorKind::InvalidOperation, text).with_source(RaisedByTemplate),
        )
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
