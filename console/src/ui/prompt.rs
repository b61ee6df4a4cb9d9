//! The `:` prompt, and the output of the command that it ran.

use std::collections::VecDeque;

use crossterm::event::{Event, KeyCode, KeyEvent};
use tui_input::Input;
use tui_input::backend::crossterm::EventHandler;
use zwerm_core::cluster::redact;

use super::completion::complete;
use super::model::{Model, Overlay};
use super::theme::Tone;
use super::update::{Effect, tell};

const MAX_LINE: usize = 4_096;
const MAX_HISTORY: usize = 200;
/// The oldest lines of output go beyond this many.
const MAX_OUTPUT: usize = 2_000;
/// Output goes on in a new line after this many bytes.
const FULL_LINE: usize = 1_500;

#[derive(Default)]
pub struct Prompt {
    pub input: Option<Input>,
    /// What Tab could not choose among.
    pub choices: Vec<String>,
    /// Oldest first.
    pub history: Vec<String>,
    /// How far back in it the line is from, and what had been typed before.
    recalled: Option<(usize, String)>,
}

/// By a command that the prompt runs.
pub enum Printed {
    Bytes(Vec<u8>),
    Question(String),
    /// With how it failed, if it did.
    End(Option<String>),
}

#[derive(Default)]
pub struct Output {
    pub line: String,
    /// The last is the one being written.
    pub lines: VecDeque<Vec<u8>>,
    pub question: Option<String>,
    pub end: Option<Option<String>>,
}

impl Prompt {
    pub fn open(&mut self, text: &str) {
        (self.input, self.recalled) = (Some(text.into()), None);
        self.choices.clear();
    }

    fn recall(&mut self, by: isize) {
        let typed = self.input.as_ref().map_or("", Input::value).to_owned();
        let (back, typed) = self.recalled.take().unwrap_or((0, typed));
        let back = back.saturating_add_signed(by).min(self.history.len());
        let line = self
            .history
            .get(self.history.len() - back)
            .unwrap_or(&typed);
        self.input = Some(line.as_str().into());
        self.recalled = (back > 0).then_some((back, typed));
    }
}

/// An ordinary key in a line of text.
pub fn type_into(input: &mut Input, key: KeyEvent) {
    if input.value().len() < MAX_LINE || !matches!(key.code, KeyCode::Char(_)) {
        input.handle_event(&Event::Key(key));
    }
}

pub fn edit(model: &mut Model, key: KeyEvent) -> Effect {
    let prompt = &mut model.prompt;
    prompt.choices.clear();
    match (key.code, &mut prompt.input) {
        (KeyCode::Esc, input) => *input = None,
        (KeyCode::Up, _) => prompt.recall(1),
        (KeyCode::Down, _) => prompt.recall(-1),
        (KeyCode::Tab, Some(input)) => {
            let (line, choices) = complete(input.value(), model.cluster_state.as_ref());
            (*input, prompt.choices) = (line.into(), choices);
        }
        (KeyCode::Enter, input) => {
            let line = input.take().unwrap_or_default();
            return run(model, line.value().trim());
        }
        (_, input) => input.iter_mut().for_each(|input| type_into(input, key)),
    }
    Effect::None
}

fn run(model: &mut Model, line: &str) -> Effect {
    let words = crate::cli::split(line);
    let refusal = match words
        .as_ref()
        .map(|words| words.first().map(String::as_str))
    {
        Some(None) => return Effect::None,
        Some(Some("q" | "quit")) => return Effect::Quit,
        None => "a quote is not closed",
        _ if model.playback.is_some() => "this is a recording, and takes no command",
        _ => "",
    };
    let history = &mut model.prompt.history;
    // A token is a secret, and so may be a damaged one that `cluster join` is given.
    if redact(line) == line && !words.iter().flatten().any(|word| word == "join") {
        history.retain(|earlier| earlier != line);
        history.push(line.to_owned());
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
    }
    if !refusal.is_empty() {
        tell(model, Tone::Bad, refusal);
        return Effect::None;
    }
    let output = Output {
        line: line.trim_start_matches("zwerm ").to_owned(),
        lines: [Vec::new()].into(),
        ..Output::default()
    };
    model.open(Overlay::Output(output));
    Effect::Run(words.unwrap_or_default())
}

impl Output {
    pub fn take(&mut self, printed: Printed) {
        match printed {
            Printed::Question(question) => self.question = Some(question),
            Printed::End(failure) => (self.end, self.question) = (Some(failure), None),
            Printed::Bytes(bytes) => {
                for (index, piece) in bytes.split(|&byte| byte == b'\n').enumerate() {
                    let is_full = self.lines.back().is_none_or(|line| line.len() >= FULL_LINE);
                    if index > 0 || is_full {
                        self.lines.push_back(Vec::new());
                    }
                    (self.lines.back_mut().into_iter()).for_each(|line| line.extend(piece));
                }
                self.lines
                    .drain(..self.lines.len().saturating_sub(MAX_OUTPUT));
            }
        }
    }
}
