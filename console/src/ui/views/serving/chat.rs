//! The Serving view's prompt: the text that is typed, and the model's answer as it streams in.

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use tui_input::Input;
use zwerm_core::cluster::ModelName;
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Finish, Generation, Prompt};

use crate::client::StreamRequest;
use crate::commands::serve::generation_request;
use crate::operation::Planner;
use crate::theme::{Theme, Tone};
use crate::ui::actions;
use crate::ui::shared::Shared;
use crate::ui::view::{Reply, StreamChange};
use crate::ui::widgets::{Text, lines, plain, text_field, type_into, wrap_toned};

/// One prompt and its answer. `on_typed_key` sends the prompt, and `on_reply` takes the tokens.
#[derive(Default)]
pub struct Chat {
    /// `None` until the user first starts to type.
    input: Option<Input>,
    pub is_typing: bool,
    answer: String,
    /// `None` until a prompt has been sent.
    state: Option<AnswerState>,
    /// Set by a key, and taken by the event loop.
    pub stream_change: Option<StreamChange>,
}

#[derive(PartialEq)]
enum AnswerState {
    /// The answer is being generated. The text says what the request waits for, if it is held up.
    Running(Option<String>),
    Done,
    /// The answer reached its limit of tokens before the model ended it.
    AtTokenLimit,
    Failed(String),
}

impl Chat {
    /// Gives the prompt the focus. In the demo, the first prompt is filled in.
    pub fn start_typing(&mut self, shared: &Shared) {
        let suggested = shared
            .demo
            .as_ref()
            .map_or("", |demo| demo.suggested_prompt);
        self.input.get_or_insert_with(|| suggested.into());
        self.is_typing = true;
    }

    /// Edits the prompt. Enter sends it to `model`, by asking for a stream.
    pub fn on_typed_key(&mut self, key: KeyEvent, model: Option<&ModelName>, shared: &Shared) {
        match key.code {
            KeyCode::Esc => self.is_typing = false,
            KeyCode::Enter => {
                self.is_typing = false;
                self.answer.clear();
                match self.request(model, shared) {
                    Ok(request) => {
                        self.state = Some(AnswerState::Running(None));
                        self.stream_change = Some(StreamChange::Open(request.into()));
                    }
                    Err(failure) => {
                        self.state = Some(AnswerState::Failed(failure.message));
                        self.stream_change = Some(StreamChange::Close);
                    }
                }
            }
            _ => type_into(self.input.get_or_insert_default(), key),
        }
    }

    /// Ends the answer that is being generated.
    pub fn cut_off(&mut self) {
        if matches!(self.state, Some(AnswerState::Running(_))) {
            self.state = Some(AnswerState::Done);
        }
        self.stream_change = Some(StreamChange::Close);
    }

    /// Adds a token to the answer, or records what the request waits for or how it ended.
    pub fn on_reply(&mut self, reply: Reply) {
        self.state = Some(match reply {
            Ok(Some(ReplyPart::Token { token, .. })) => {
                self.answer += &token.text;
                match token.finish {
                    Some(Finish::Length) => AnswerState::AtTokenLimit,
                    _ => AnswerState::Running(None),
                }
            }
            Ok(Some(ReplyPart::Waiting { text })) => AnswerState::Running(Some(text)),
            Ok(Some(_)) => return,
            Ok(None) if self.state == Some(AnswerState::AtTokenLimit) => return,
            Ok(None) => AnswerState::Done,
            Err(failure) => AnswerState::Failed(failure.message),
        });
    }

    /// Draws the prompt, and under it the answer's last lines.
    pub fn draw(&self, frame: &mut Frame, area: Rect, theme: Theme) {
        let paragraphs = self.answer.lines().map(plain).chain(self.remark());
        let answer = wrap_toned(paragraphs, area.width.into(), "");
        let is_in_use = self.is_typing || self.state.is_some();
        // If there is only one line, the answer gets it.
        let shows_prompt = area.height > 1 || self.is_typing || answer.is_empty();
        let mut texts = Vec::new();
        if shows_prompt {
            texts.push(match is_in_use {
                true => (">".to_owned(), Tone::Busy),
                false => ("Press g to type a prompt.".to_owned(), Tone::Faint),
            });
        }
        let scrolled_out = (answer.len() + texts.len()).saturating_sub(area.height.into());
        texts.extend(answer.into_iter().skip(scrolled_out));
        lines(frame, area, theme, &texts);
        if shows_prompt
            && is_in_use
            && let (Some(row), Some(input)) = (area.rows().next(), &self.input)
        {
            let [_, field] =
                Layout::horizontal([Constraint::Length(2), Constraint::Fill(1)]).areas(row);
            text_field(frame, field, theme, input, self.is_typing);
        }
    }

    fn request(
        &self,
        model: Option<&ModelName>,
        shared: &Shared,
    ) -> Result<StreamRequest, Failure> {
        let (Some(model), Some(cluster_state)) = (model, &shared.cluster_state) else {
            return Err(actions::cannot("no model is served"));
        };
        let text = self.input.as_ref().map_or("", Input::value);
        let generation = Generation::plain(model.clone(), Prompt::Plain(text.to_owned()));
        let planner = Planner::for_change(cluster_state, shared.permission)?;
        let request = generation_request(&planner, generation, None)?;
        Ok(StreamRequest::command(cluster_state, request))
    }

    /// A status line for under the answer: a wait, an error, or why the answer is short.
    fn remark(&self) -> Option<Text> {
        Some(match self.state.as_ref()? {
            AnswerState::Running(Some(wait)) => (format!("waiting for {wait}"), Tone::Warning),
            AnswerState::Failed(cause) => (format!("error: {cause}"), Tone::Bad),
            AnswerState::AtTokenLimit => ("(cut off at the token limit)".to_owned(), Tone::Warning),
            AnswerState::Done if self.answer.trim().is_empty() => {
                ("(an empty answer)".to_owned(), Tone::Faint)
            }
            _ => return None,
        })
    }
}
