//! The prompt that is typed in the Serving view, and its answer.

use crossterm::event::{KeyCode, KeyEvent};
use tui_input::Input;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Finish, Generation, Prompt};
use zwerm_proto::{Failure, FailureKind};

use super::model::Model;
use super::prompt::type_into;
use super::update::Effect;
use crate::orders::Operation;
use crate::stream::Question;

#[derive(Default)]
pub struct Talk {
    pub input: Input,
    pub is_typing: bool,
    pub answer: String,
    pub state: Option<State>,
}

#[derive(Debug, PartialEq)]
pub enum State {
    /// With what it waits for, if that is long in coming.
    Running(Option<String>),
    Done,
    /// The answer reached its limit of tokens before the model ended it.
    CutOff,
    Failed(String),
}

/// A key while the prompt is being typed.
pub fn edit(model: &mut Model, key: KeyEvent) -> Effect {
    let talk = &mut model.talk;
    match key.code {
        KeyCode::Esc => talk.is_typing = false,
        KeyCode::Enter => {
            (talk.is_typing, talk.answer, talk.state) =
                (false, String::new(), Some(State::Running(None)));
            return ask(model).unwrap_or_else(|failure| {
                hear(&mut model.talk, Err(failure));
                Effect::Hush
            });
        }
        _ => type_into(&mut talk.input, key),
    }
    Effect::None
}

fn ask(model: &Model) -> Result<Effect, Failure> {
    let chosen = model.cluster_state.as_ref().zip(model.served.clone());
    let (cluster_state, name) = chosen.ok_or(FailureKind::Failed.because("no model is served"))?;
    let generation = Generation::plain(name, Prompt::Plain(model.talk.input.value().to_owned()));
    let order = Operation::Generate(generation.into(), None)
        .orders(cluster_state, model.reach)?
        .remove(0);
    Ok(Effect::Ask(Question::order(cluster_state, order)))
}

/// With no part, the answer is whole.
pub fn hear(talk: &mut Talk, part: Result<Option<Said>, Failure>) {
    talk.state = Some(match part {
        Ok(Some(Said::Token { token, .. })) => {
            talk.answer += &token.text;
            match token.finish {
                Some(Finish::Length) => State::CutOff,
                _ => State::Running(None),
            }
        }
        Ok(Some(Said::Waiting { text })) => State::Running(Some(text)),
        Ok(Some(_)) => return,
        Ok(None) if talk.state == Some(State::CutOff) => return,
        Ok(None) => State::Done,
        Err(failure) => State::Failed(failure.message),
    });
}
