//! An error as it is sent to a console or a trainer, and as a program ends with it.
//!
//! [`FailureKind::because`] makes a [`Failure`], and [`Failure::report`] words it for a terminal.

use std::fmt;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{redact, sanitize};

/// The classes of failure. The class decides a program's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The request itself is wrong.
    Usage,
    /// The request would destroy something, and must be confirmed.
    Unconfirmed,
    Denied,
    TimedOut,
    Unreachable,
    /// The request may succeed when the load is lower.
    Busy,
    Failed,
}

impl FailureKind {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Failed | Self::Busy => 1,
            Self::Usage | Self::Unconfirmed => 2,
            Self::Denied => 4,
            Self::TimedOut => 5,
            Self::Unreachable => 6,
        }
    }

    /// A failure of this kind. Secrets in `message` are redacted.
    pub fn because(self, message: impl fmt::Display) -> Failure {
        Failure {
            kind: self,
            message: redact(&message.to_string()).into_owned(),
            hint: None,
        }
    }
}

/// An error for a person to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// What went wrong, and where.
    pub message: String,
    /// What the person can do next.
    #[serde(default)]
    pub hint: Option<String>,
}

impl Failure {
    pub fn usage(cause: impl fmt::Display) -> Self {
        FailureKind::Usage.because(cause)
    }

    /// Adds what the person can do next.
    pub fn hint(self, hint: impl fmt::Display) -> Self {
        Self {
            hint: Some(hint.to_string()),
            ..self
        }
    }

    /// Joins an error and its causes into one message. It takes the kind and hint of the first
    /// `Failure` among them.
    pub fn from_chain(error: &(dyn std::error::Error + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |error| error.source());
        let causes: Vec<_> = chain().map(ToString::to_string).collect();
        let found = chain().find_map(|error| error.downcast_ref::<Self>());
        Self {
            kind: found.map_or(FailureKind::Failed, |failure| failure.kind),
            message: redact(&causes.join(": ")).into_owned(),
            hint: found.and_then(|failure| failure.hint.clone()),
        }
    }

    /// The lines to print, made safe for a terminal.
    pub fn report(&self) -> String {
        let hint = self
            .hint
            .iter()
            .map(|hint| format!("\nhint: {}", sanitize(hint)));
        format!(
            "error: {}{}",
            sanitize(&self.message),
            hint.collect::<String>()
        )
    }
}
