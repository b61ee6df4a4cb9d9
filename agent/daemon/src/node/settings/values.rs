//! Parsers for one setting's value, which is TOML or text. An error is a message for the user.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use toml::Value;
use zwerm_core::cluster::Duration;
use zwerm_proto::units::parse_duration;

pub fn text(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        other => Err(format!(
            "expected one value, and found a {}",
            other.type_str()
        )),
    }
}

pub fn parsed<T: FromStr<Err: Display>>(value: &Value) -> Result<T, String> {
    text(value)?
        .parse()
        .map_err(|error: T::Err| error.to_string())
}

pub fn boolean(value: &Value) -> Result<bool, String> {
    let word = || text(value).ok()?.to_lowercase().parse().ok();
    value
        .as_bool()
        .or_else(word)
        .ok_or("write true or false".to_owned())
}

/// Reads a duration, such as `2s`.
pub fn span(value: &Value) -> Result<Duration, String> {
    let span = parse_duration(&text(value)?)?;
    (span >= Duration::from_millis(10))
        .then_some(span)
        .ok_or("it must be at least 10ms".to_owned())
}

pub fn between(value: &Value, least: usize, most: usize) -> Result<usize, String> {
    let number = parsed(value)
        .ok()
        .filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
}

pub fn path(text: &str) -> Result<PathBuf, String> {
    let expanded = match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => text.into(),
    };
    std::path::absolute(expanded).map_err(|error| error.to_string())
}

/// Reads a TOML list, or a comma-separated string.
pub fn list_of<T>(
    value: &Value,
    read: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    match value {
        Value::Array(items) => items.iter().map(|item| read(&text(item)?)).collect(),
        one => text(one)?
            .split(',')
            .map(|part| read(part.trim()))
            .collect(),
    }
}

/// Reads `net.lanes`. Returns whether lanes are unencrypted.
pub fn lanes(kind: &str) -> Result<bool, String> {
    match kind {
        "tls" | "plain" => Ok(kind == "plain"),
        _ => Err(format!("\"{kind}\" is neither tls nor plain")),
    }
}

pub fn group(name: &str) -> Result<u32, String> {
    let named = || Some(nix::unistd::Group::from_name(name).ok()??.gid.as_raw());
    name.parse()
        .ok()
        .or_else(named)
        .ok_or_else(|| format!("there is no Unix group \"{name}\""))
}
