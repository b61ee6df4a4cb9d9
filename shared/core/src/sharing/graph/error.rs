//! The error for a graph file that cannot be read.

use std::fmt;

/// What is wrong with a graph file, and on which line.
#[derive(Debug, PartialEq, thiserror::Error)]
pub struct ParseError {
    pub line: Option<usize>,
    pub cause: String,
    pub hint: Option<&'static str>,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl ParseError {
    pub(super) fn new(line: impl Into<Option<usize>>, cause: String) -> Self {
        Self {
            line: line.into(),
            cause,
            hint: None,
        }
    }

    pub(super) fn hint(self, hint: impl Into<Option<&'static str>>) -> Self {
        Self {
            hint: hint.into(),
            ..self
        }
    }
}
