//! Collects the output of the command that the `:` prompt runs, for the overlay to show.

use std::collections::VecDeque;

/// Beyond this many lines, the oldest are dropped.
const MAX_LINES: usize = 2_000;
/// Output goes on in a new line once a line has this many bytes.
const MAX_LINE_BYTES: usize = 1_500;

/// What a running command does.
pub enum CommandEvent {
    Printed(Vec<u8>),
    /// The command waits for a yes or a no.
    Asked(String),
    /// The command has ended, with an error if it failed.
    Exited(Result<(), String>),
}

/// A command's last lines, its open question and its result, for the overlay to show.
pub struct CommandOutput {
    /// The command's line, without `zwerm`.
    pub command: String,
    /// The output so far. The last line is still being written.
    pub lines: VecDeque<Vec<u8>>,
    pub question: Option<String>,
    /// `None` while it runs.
    pub result: Option<Result<(), String>>,
}

impl CommandOutput {
    pub fn new(line: &str) -> Self {
        Self {
            command: line.trim_start_matches("zwerm ").to_owned(),
            lines: [Vec::new()].into(),
            question: None,
            result: None,
        }
    }

    /// Records what the command has just done.
    pub fn add(&mut self, event: CommandEvent) {
        match event {
            CommandEvent::Printed(bytes) => self.append(&bytes),
            CommandEvent::Asked(question) => self.question = Some(question),
            CommandEvent::Exited(result) => {
                self.result = Some(result);
                self.question = None;
            }
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        for (index, piece) in bytes.split(|&byte| byte == b'\n').enumerate() {
            match self.lines.back_mut() {
                Some(line) if index == 0 && line.len() < MAX_LINE_BYTES => line.extend(piece),
                _ => self.lines.push_back(piece.to_vec()),
            }
        }
        self.lines
            .drain(..self.lines.len().saturating_sub(MAX_LINES));
    }
}
