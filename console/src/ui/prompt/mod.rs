//! The `:` prompt, at which any `zwerm` command can be typed: its line, with completion and recall.
//!
//! Start at `Prompt::on_key`. A line that is entered runs as a `Subprocess`.

mod command_output;
mod completion;
pub mod history;
mod subprocess;

use crossterm::event::{KeyCode, KeyEvent};
use tui_input::Input;
use zwerm_core::cluster::redact;
use zwerm_core::diagnosis::ClusterState;

pub use self::command_output::{CommandEvent, CommandOutput};
use self::completion::complete;
pub use self::subprocess::Subprocess;
use super::widgets::type_into;

/// Beyond this many lines of history, the oldest are dropped.
const MAX_HISTORY: usize = 200;

pub struct Prompt {
    /// The command line's description, from which Tab completes.
    grammar: clap::Command,
    /// `Some` while the prompt is open.
    pub input: Option<Input>,
    /// The completions that the last Tab could not choose among.
    pub choices: Vec<String>,
    /// Oldest first.
    pub history: Vec<String>,
    /// `Some` while a line from the history is shown.
    recalled: Option<Recalled>,
}

struct Recalled {
    lines_back: usize,
    /// What had been typed before Up was pressed.
    draft: String,
}

impl Prompt {
    pub fn new(grammar: clap::Command) -> Self {
        Self {
            grammar,
            input: None,
            choices: Vec::new(),
            history: Vec::new(),
            recalled: None,
        }
    }

    pub fn open(&mut self, text: &str) {
        self.input = Some(text.into());
        self.recalled = None;
        self.choices.clear();
    }

    /// Edits, completes or recalls the line. Enter closes the prompt, and returns the line.
    pub fn on_key(
        &mut self,
        key: KeyEvent,
        cluster_state: Option<&ClusterState>,
    ) -> Option<String> {
        self.choices.clear();
        let input = self.input.as_mut()?;
        match key.code {
            KeyCode::Enter => return Some(self.input.take()?.value().trim().to_owned()),
            KeyCode::Esc => self.input = None,
            KeyCode::Up => self.recall(1),
            KeyCode::Down => self.recall(-1),
            KeyCode::Tab => {
                self.grammar.build();
                let (line, choices) = complete(&self.grammar, input.value(), cluster_state);
                *input = line.into();
                self.choices = choices;
            }
            _ => type_into(input, key),
        }
        None
    }

    /// Adds a line to the history, unless it may hold a secret.
    pub fn remember(&mut self, line: &str) {
        // `redact` does not recognise a damaged token, so no line with `join` is kept. Nor is
        // one with `--env`. Quotes are ignored, since the line may have one that is not closed.
        let is_secret =
            |word: &str| word == "join" || word == "--env" || word.starts_with("--env=");
        if line
            .replace(['"', '\''], "")
            .split_whitespace()
            .any(is_secret)
            || redact(line) != line
        {
            return;
        }
        self.history.retain(|earlier| earlier != line);
        self.history.push(line.to_owned());
        self.history
            .drain(..self.history.len().saturating_sub(MAX_HISTORY));
    }

    /// Goes back in the history by that many lines, or forward if negative.
    fn recall(&mut self, by: isize) {
        let mut recalled = self.recalled.take().unwrap_or_else(|| Recalled {
            lines_back: 0,
            draft: self.input.as_ref().map_or("", Input::value).to_owned(),
        });
        recalled.lines_back = recalled
            .lines_back
            .saturating_add_signed(by)
            .min(self.history.len());
        let line = self.history.get(self.history.len() - recalled.lines_back);
        self.input = Some(line.unwrap_or(&recalled.draft).as_str().into());
        self.recalled = (recalled.lines_back > 0).then_some(recalled);
    }
}
