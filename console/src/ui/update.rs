//! How the model changes with each piece of news.

use crossterm::event::{KeyCode, KeyEvent};
use zwerm_core::cluster::{Duration, NodeName, clean};
use zwerm_core::diagnosis::diagnose;
use zwerm_proto::console::Said;
use zwerm_proto::{Failure, FailureKind};

use super::model::{Model, Notice, Overlay};
use super::prompt::Printed;
use super::selection::{hold_log, select};
use super::theme::Tone;
use super::{desk, keys, tail, talk};
use crate::link::News;
use crate::orders::Order;
use crate::stream::Question;

const NOTICE_LIFE: Duration = Duration::from_secs(6);

/// Of a streamed answer. With none, that has ended.
pub type Part = Result<Option<Said>, Failure>;

pub enum Message {
    Time {
        now: Duration,
        clock: String,
    },
    Key(KeyEvent),
    Paste(String),
    Redraw,
    News(News),
    Unsent(Failure),
    /// To the prompt for a model.
    Said(Part),
    /// To the question about data.
    Replied(Part),
    Logged(Part),
    Printed(Printed),
    HangUp,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    None,
    Send(Vec<Order>),
    /// Starts a model's answer, in place of any that is under way.
    Ask(Question),
    Hush,
    /// Starts a command, answers its question, or ends it.
    Run(Vec<String>),
    Answer(bool),
    Abandon,
    /// One of the demo's agents.
    Kill(NodeName),
    /// The recording must be read again, up to where the playback now stands.
    Seek,
    Quit,
    Fail(Failure),
}

pub fn update(model: &mut Model, message: Message) -> Effect {
    match message {
        Message::Time { now, clock } => {
            (model.now, model.clock) = (now, clock);
            model.notice.take_if(|notice| now - notice.at > NOTICE_LIFE);
        }
        Message::Key(key) => return keys::press(model, key),
        // Pasted text is never taken for keys: it could hold `c` and `y`.
        Message::Paste(text) if model.is_typing() => {
            for letter in clean(text.trim_end()).chars() {
                keys::press(model, KeyCode::Char(letter).into());
            }
        }
        Message::Paste(_) | Message::Redraw => {}
        Message::Said(part) => talk::hear(&mut model.talk, part),
        Message::Replied(part) => desk::hear(model, part),
        Message::Logged(part) => tail::hear(model, part),
        Message::Printed(printed) => {
            if let Some(Overlay::Output(output)) = &mut model.overlay {
                output.take(printed);
            }
        }
        Message::HangUp => return Effect::Quit,
        Message::Unsent(failure) => tell(model, Tone::Bad, &failure.message),
        Message::News(news) => return hear(model, news),
    }
    Effect::None
}

fn hear(model: &mut Model, news: News) -> Effect {
    match news {
        News::ClusterState(cluster_state) => {
            model.cluster_state = Some(cluster_state);
            review(model);
        }
        News::Patch(patch) => {
            if let Some(cluster_state) = &mut model.cluster_state {
                cluster_state.apply(patch);
            }
            review(model);
        }
        News::Events(events) => {
            hold_log(model, |model| model.timeline.add(events));
            model.timeline.trim();
        }
        // One failure is not hidden by the successes that arrive with it.
        News::Result(_, Ok(text)) => {
            if (model.notice.as_ref()).is_none_or(|notice| notice.tone != Tone::Bad) {
                tell(model, Tone::Good, &text);
            }
        }
        News::Result(_, Err(failure)) => tell(model, Tone::Bad, &failure.message),
        News::Lost(failure)
            if failure.kind == FailureKind::Denied && model.cluster_state.is_none() =>
        {
            return Effect::Fail(failure);
        }
        News::Lost(failure) => model.lost = Some(clean(&failure.message)),
    }
    Effect::None
}

fn review(model: &mut Model) {
    model.findings = model.cluster_state.iter().flat_map(diagnose).collect();
    (model.cluster_state_at, model.lost) = (model.now, None);
    select(model, 0);
}

pub fn tell(model: &mut Model, tone: Tone, text: &str) {
    model.notice = Some(Notice {
        text: clean(text),
        tone,
        at: model.now,
    });
}
