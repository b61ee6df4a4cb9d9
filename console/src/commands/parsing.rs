//! Parsers that several commands share: of argument values, and of whole command lines.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use zwerm_core::cluster::ModelName;

/// A value parser for an enum of another crate, which cannot derive clap's `ValueEnum`.
pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name)).map(move |given| {
        all.into_iter()
            .find(|value| name(*value) == given)
            .unwrap_or(all[0])
    })
}

/// A model's name or folder. A folder that starts with `.` or `..` is made absolute. It need not
/// exist, so that the servers of a deleted folder can still be stopped.
pub fn parse_model(text: &str) -> Result<ModelName, String> {
    let mut name = text.to_owned();
    if matches!(text.split('/').next(), Some("." | "..")) {
        let path = std::fs::canonicalize(text).or_else(|_| std::path::absolute(text));
        name = path
            .map_err(|error| error.to_string())?
            .display()
            .to_string();
    }
    name.trim_end_matches('/')
        .parse()
        .map_err(|error| format!("{error}"))
}

/// Splits a line into words as a shell would, and drops a leading `zwerm`. `None` if a quote is not
/// closed.
pub fn split_words(line: &str) -> Option<Vec<String>> {
    let mut words = shlex::split(line)?;
    if words.first().is_some_and(|word| word == "zwerm") {
        words.remove(0);
    }
    Some(words)
}

/// clap's error in one line, without the usage.
pub fn clap_error_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default();
    let words = cause.trim_start_matches("error: ").split_whitespace();
    words.collect::<Vec<_>>().join(" ")
}
