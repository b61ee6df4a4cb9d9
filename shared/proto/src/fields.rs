//! Reads a JSON object by allow-list: a key is taken, is known to change nothing, or is refused.
//!
//! Wrap the object in [`Fields`], take or ignore each known key, and call [`Fields::finish`].

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Failure;

/// The most characters of the input that an error repeats.
const MAX_QUOTED: usize = 200;

/// A JSON object's keys that have not been accounted for yet. A key whose value is null counts as
/// absent.
#[derive(Clone, Debug)]
pub struct Fields {
    unread: Map<String, Value>,
    /// The text before a key's name in errors, as in `config.json: ` or `messages[2].`.
    prefix: String,
}

impl Fields {
    pub fn new(object: Map<String, Value>, prefix: impl Into<String>) -> Self {
        Self {
            unread: object,
            prefix: prefix.into(),
        }
    }

    /// Takes an optional key.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Failure> {
        let value = self.unread.remove(name).filter(|value| !value.is_null());
        let parsed = value.map(serde_json::from_value).transpose();
        parsed.map_err(|error| self.error(name, &format!("is wrong: {error}")))
    }

    /// Takes a key that must be present.
    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        self.take(name)?
            .ok_or_else(|| self.error(name, "is missing"))
    }

    /// Takes a list. A bare item counts as a list of that item.
    pub fn take_list<T: DeserializeOwned>(&mut self, name: &str) -> Result<Vec<T>, Failure> {
        Ok(match self.unread.get(name) {
            Some(Value::Array(_)) => self.require(name)?,
            _ => self.take(name)?.into_iter().collect(),
        })
    }

    /// Takes a nested object. An absent object counts as empty.
    pub fn take_object(&mut self, name: &str) -> Result<Self, Failure> {
        let object = self.take(name)?.unwrap_or_default();
        Ok(Self::new(object, format!("{}{name}.", self.prefix)))
    }

    /// The value as it was given, null included, without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.unread.get(name)
    }

    /// Accepts keys that change nothing, whatever their values.
    pub fn ignore(&mut self, names: &[&str]) {
        for name in names {
            self.unread.remove(*name);
        }
    }

    /// Accepts keys that have a value, given here as JSON, with which they change nothing.
    pub fn ignore_neutral(&mut self, neutral: &[(&str, &str)]) {
        for (name, json) in neutral {
            let is_neutral = |value: &Value| match value.as_f64() {
                Some(number) => json.parse() == Ok(number),
                None => serde_json::from_str::<Value>(json).is_ok_and(|usual| usual == *value),
            };
            if self.unread.get(*name).is_some_and(is_neutral) {
                self.unread.remove(*name);
            }
        }
    }

    /// Refuses the keys that are left, by name.
    pub fn finish(self) -> Result<(), Failure> {
        let left = self.unread.iter().filter(|(_, value)| !value.is_null());
        let names: Vec<_> = left.map(|(name, _)| name.as_str()).collect();
        match names[..] {
            [] => Ok(()),
            [name] => Err(self.error(name, "is not supported")),
            _ => Err(self.error(&names.join(", "), "are not supported")),
        }
    }

    /// An error about the key `name`.
    pub fn error(&self, name: &str, what: &str) -> Failure {
        Failure::usage(format!(
            "{}{name:.MAX_QUOTED$} {what:.MAX_QUOTED$}",
            self.prefix
        ))
    }
}
