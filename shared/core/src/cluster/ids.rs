//! Names and ids. Each is validated when it is parsed, so any value of these types is safe to show.
//! The names of nodes, members, stores and jobs are safe to use in a path too.
//!
//! A *name*, such as [`NodeName`], is chosen by people and outlasts restarts. An *id*, such as
//! [`MemberId`], is handed out by one incarnation of an agent.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::text::{is_unprintable, sanitize};

/// Why a text is not a valid name or id.
#[derive(Debug, thiserror::Error)]
#[error("\"{given}\" is not a {what}: {rule}")]
pub struct NameError {
    given: String,
    what: &'static str,
    rule: &'static str,
}

/// Makes a type with `FromStr` and `Display` readable and writable as a string.
macro_rules! as_string {
    ($name:ident) => {
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $rule:literal, $valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                if $valid(text) {
                    return Ok(Self(text.into()));
                }
                Err(NameError { given: sanitize(text), what: $what, rule: $rule })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        as_string!($name);
    };
}

/// Whether `text` has the form of a node's name, a store's name or a job's id.
fn is_word(text: &str) -> bool {
    text.len() <= 64
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn is_member_name(text: &str) -> bool {
    match text.split_once('#') {
        Some((node, number)) => is_word(node) && number.len() < 8 && number.parse::<u16>().is_ok(),
        None => is_word(text),
    }
}

fn is_run_name(text: &str) -> bool {
    (1..=128).contains(&text.len()) && !text.chars().any(is_unprintable)
}

fn is_model_name(text: &str) -> bool {
    (1..=512).contains(&text.len()) && !text.chars().any(is_unprintable)
}

name!(
    /// A Hugging Face name or a folder, as the operator gave it.
    ModelName,
    "model name",
    "use 1 to 512 bytes of printable text",
    is_model_name
);
name!(
    NodeName,
    "node name",
    "use 1 to 64 ASCII letters, digits, '.', '_' or '-', starting with a letter or digit",
    is_word
);
name!(
    /// A name under which trainers meet.
    RunName,
    "run name",
    "use 1 to 128 bytes of printable text",
    is_run_name
);
name!(
    /// A member's name within its run: its node's name, then `n0#2`, `n0#3` for further members
    /// on that node.
    MemberName,
    "member name",
    "expected a node name, with #NUMBER after it or not",
    is_member_name
);
name!(
    StoreName,
    "store name",
    "use 1 to 64 ASCII letters, digits, '.', '_' or '-', starting with a letter or digit",
    is_word
);
name!(
    /// The name of a task, and by default of its run. It may hold `/` and `..`, so it is no path.
    TaskName,
    "task name",
    "use 1 to 128 bytes of printable text that does not start with '-'",
    |text: &str| is_run_name(text) && !text.starts_with('-')
);
name!(
    JobId,
    "job id",
    "expected an id such as probe-3fa85f64",
    is_word
);

impl MemberName {
    /// The name of a node's member of that number, counting from 1.
    pub fn nth(node: &NodeName, number: u16) -> Self {
        match number {
            1 => Self(node.0.clone()),
            _ => Self(format!("{node}#{number}").into()),
        }
    }

    pub fn node(&self) -> NodeName {
        NodeName(
            self.0
                .split_once('#')
                .map_or_else(|| self.0.clone(), |(node, _)| node.into()),
        )
    }
}

/// How many times an agent has started from its state folder.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Incarnation(pub u64);

/// One incarnation of one agent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    pub name: NodeName,
    pub incarnation: Incarnation,
}

/// An id that an agent hands out, written `node:incarnation:serial`. It is never used twice, so
/// a late message or command cannot hit something newer.
macro_rules! serial_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            pub node: NodeId,
            pub serial: u64,
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                let (node, serial) = parse_serial(text).ok_or_else(|| NameError {
                    given: sanitize(text),
                    what: $what,
                    rule: "expected NODE:NUMBER:NUMBER, such as n0:1:17",
                })?;
                Ok(Self { node, serial })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}:{}:{}", self.node.name, self.node.incarnation.0, self.serial)
            }
        }

        as_string!($name);
    };
}

fn parse_serial(text: &str) -> Option<(NodeId, u64)> {
    let (name, rest) = text.split_once(':')?;
    let (incarnation, serial) = rest.split_once(':')?;
    let incarnation = Incarnation(incarnation.parse().ok()?);
    Some((
        NodeId {
            name: name.parse().ok()?,
            incarnation,
        },
        serial.parse().ok()?,
    ))
}

serial_id!(
    /// One attached trainer.
    MemberId,
    "member id"
);
serial_id!(StepId, "step id");
serial_id!(ServerId, "server id");
serial_id!(RequestId, "request id");
serial_id!(
    /// One try of one group at a round.
    AttemptId,
    "attempt id"
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_cannot_leave_a_folder_or_move_a_cursor() {
        for bad in [
            "",
            "..",
            "a/b",
            "a b",
            "a\x1b",
            "-x",
            "n0#2",
            &"x".repeat(65),
        ] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
        assert!("gpu-7.lab_a".parse::<NodeName>().is_ok());
    }

    #[test]
    fn ids_survive_their_text() {
        assert_eq!("n0:3:17".parse::<StepId>().unwrap().to_string(), "n0:3:17");
        assert!("n0:3".parse::<StepId>().is_err());
    }

    #[test]
    fn a_member_name_tells_its_node() {
        let node = "n0".parse().unwrap();
        assert_eq!(MemberName::nth(&node, 1).as_str(), "n0");
        assert_eq!(MemberName::nth(&node, 2).as_str(), "n0#2");
        assert_eq!(MemberName::nth(&node, 2).node(), node);
    }
}
