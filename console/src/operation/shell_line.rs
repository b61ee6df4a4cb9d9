//! Writes a command's arguments back as a command line: the inverse of clap's parsing.

use clap::Arg;
use serde::{Serialize, Serializer};
use serde_json::Value;
use zwerm_core::cluster::{Duration, shell_word, show_size};
use zwerm_proto::units::parse_size;

/// Returns the line `zwerm COMMAND ...` that would parse to `values`, the JSON object of the struct
/// that `arguments` describes. Arguments that are absent or have their default value are left out.
pub fn derive(command: &str, arguments: &clap::Command, values: &Value) -> String {
    let mut positionals = Vec::new();
    let mut options = Vec::new();
    for argument in arguments.get_arguments() {
        let value = &values[argument.get_id().as_str()];
        match argument.get_long() {
            Some(long) => options.extend(option_words(argument, long, value)),
            None => positionals.extend(texts(value).iter().map(|text| shell_word(text))),
        }
    }
    // After `--`, a positional argument that looks like an option is taken as it is.
    let looks_like_option = |word: &String| word.trim_start_matches('\'').starts_with('-');
    let words = match positionals.iter().any(looks_like_option) {
        true => [options, vec!["--".to_owned()], positionals].concat(),
        false => [positionals, options].concat(),
    };
    format!("zwerm {command} {}", words.join(" "))
}

/// Such as `--probe`, `--run gpt` or `--nodes n0,n1`.
fn option_words(argument: &Arg, long: &str, value: &Value) -> Vec<String> {
    if let Value::Bool(is_set) = value {
        return Vec::from_iter(is_set.then(|| format!("--{long}")));
    }
    let texts = texts(value);
    let defaults = argument.get_default_values().iter();
    if texts.is_empty() || defaults.eq(texts.iter().map(String::as_str)) {
        return Vec::new();
    }
    let mut quoted: Vec<_> = texts.iter().map(|text| shell_word(text)).collect();
    if let Some(delimiter) = argument.get_value_delimiter() {
        quoted = vec![quoted.join(&delimiter.to_string())];
    }
    let has_dash = texts.iter().any(|text| text.starts_with('-'));
    let separator = if has_dash { '=' } else { ' ' };
    quoted
        .iter()
        .map(|word| format!("--{long}{separator}{word}"))
        .collect()
}

/// The values of an argument, as they are typed.
fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(texts).collect(),
        number => vec![number.to_string()],
    }
}

/// For `#[serde(serialize_with)]` on a size: `16MB` if that is exact, or else the bytes.
pub fn serialize_size<S: Serializer>(
    bytes: &Option<u64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let text = bytes.map(|bytes| {
        let short = show_size(bytes).replace(' ', "");
        let is_exact = parse_size(&short) == Ok(bytes);
        if is_exact { short } else { bytes.to_string() }
    });
    text.serialize(serializer)
}

/// For `#[serde(serialize_with)]` on a duration, optional or not: `10m` if that is exact, or else
/// the seconds.
pub fn serialize_duration<S: Serializer>(
    duration: &(impl Copy + Into<Option<Duration>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let text = (*duration).into().map(|duration| {
        let seconds = duration.as_secs_f64();
        match seconds % 60.0 == 0.0 {
            true => format!("{}m", seconds / 60.0),
            false => format!("{seconds}s"),
        }
    });
    text.serialize(serializer)
}
