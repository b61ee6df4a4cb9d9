//! The whole screen's state, and how each [`Message`] changes it. What needs I/O is returned as an
//! [`Effect`], for the event loop to carry out.
//!
//! Start at `App::update`.

mod draw;
mod keys;
#[cfg(test)]
mod tests;

use crossterm::event::{KeyCode, KeyEvent};
use zwerm_core::cluster::{Duration, NodeName, sanitize};
use zwerm_core::diagnosis::diagnose;
use zwerm_proto::{Failure, FailureKind};

use super::overlay::{Content, Overlay};
use super::prompt::{CommandEvent, Prompt};
use super::shared::Shared;
use super::tabs::Tabs;
use super::view::{Reply, StreamChange, View, ViewContext};
use crate::client::Incoming;
use crate::operation::AgentRequest;
use crate::theme::Tone;

/// How long a notice stays on the bottom line.
const NOTICE_LIFETIME: Duration = Duration::from_secs(6);

/// Anything that can change the screen.
pub enum Message {
    /// `now` is the time since the console started, and `clock` the time of day.
    Time {
        now: Duration,
        clock: String,
    },
    Key(KeyEvent),
    Paste(String),
    Redraw,
    Incoming(Box<Incoming>),
    /// A request could not be queued.
    SendFailed(Failure),
    /// A part of the reply on a view's stream, with that view's index.
    Reply(usize, Box<Reply>),
    /// From the command that the prompt runs.
    Command(CommandEvent),
    /// The terminal has closed.
    HangUp,
}

/// What the event loop is to do after a message.
#[derive(Debug, PartialEq)]
pub enum Effect {
    None,
    Send(Vec<AgentRequest>),
    /// Run `zwerm` with these arguments.
    RunCommand(Vec<String>),
    /// Answer that command's question with yes or no.
    AnswerCommand(bool),
    StopCommand,
    /// Kill one of the demo's agents.
    KillNode(NodeName),
    /// Read the recording again, up to where the playback now stands.
    Seek,
    Quit,
    /// Quit with an error.
    Fail(Failure),
}

/// A message on the bottom line.
struct Notice {
    text: String,
    tone: Tone,
    since: Duration,
}

/// The views, the state that they share, and the parts of the screen that surround them.
pub struct App {
    pub shared: Shared,
    pub tabs: Tabs,
    pub prompt: Prompt,
    overlay: Option<Overlay>,
    notice: Option<Notice>,
    /// The words of a `/` filter are being typed.
    is_typing_filter: bool,
}

impl App {
    /// The UI at its start. `grammar` describes the command line, for completion at the prompt.
    pub fn new(shared: Shared, grammar: clap::Command) -> Self {
        Self {
            shared,
            tabs: Tabs::new(),
            prompt: Prompt::new(grammar),
            overlay: None,
            notice: None,
            is_typing_filter: false,
        }
    }

    /// Applies one message to the state, and returns what the event loop is to do.
    pub fn update(&mut self, message: Message) -> Effect {
        match message {
            Message::Time { now, clock } => {
                self.shared.now = now;
                self.shared.clock = clock;
                self.notice
                    .take_if(|notice| now - notice.since > NOTICE_LIFETIME);
            }
            Message::Key(key) => return self.on_key(key),
            // Pasted text goes only into a text field. Taken as keys, a `c` and a `y` would cancel
            // a run.
            Message::Paste(text) if self.is_typing() => {
                for letter in sanitize(text.trim_end()).chars() {
                    self.on_key(KeyCode::Char(letter).into());
                }
            }
            Message::Paste(_) | Message::Redraw => {}
            Message::Incoming(incoming) => return self.receive(*incoming),
            Message::SendFailed(failure) => self.notify(Tone::Bad, &failure.message),
            Message::Reply(index, reply) => {
                let (view, context) = self.tabs.all[index].split(&self.shared);
                view.on_reply(*reply, &context);
            }
            Message::Command(event) => {
                if let Some(Overlay {
                    content: Content::Output(output),
                    ..
                }) = &mut self.overlay
                {
                    output.add(event);
                }
            }
            Message::HangUp => return Effect::Quit,
        }
        Effect::None
    }

    /// Takes in what has come from the agent, or from a recording.
    pub fn receive(&mut self, incoming: Incoming) -> Effect {
        match incoming {
            Incoming::ClusterState(cluster_state) => {
                self.shared.cluster_state = Some(cluster_state);
                self.on_new_cluster_state();
            }
            Incoming::Patch(patch) => {
                if let Some(cluster_state) = &mut self.shared.cluster_state {
                    cluster_state.apply(patch);
                }
                self.on_new_cluster_state();
            }
            Incoming::Events(events) => {
                self.for_each_view(|view, context| view.before_events(context));
                self.shared.timeline.add(events);
                self.for_each_view(|view, context| view.after_events(context));
                self.shared.timeline.trim();
            }
            Incoming::Result(_, Ok(text)) => {
                // One node's failure must not be hidden by the others' successes.
                let shows_failure =
                    matches!(&self.notice, Some(notice) if notice.tone == Tone::Bad);
                if !shows_failure {
                    self.notify(Tone::Good, &text);
                }
            }
            Incoming::Result(_, Err(failure)) => self.notify(Tone::Bad, &failure.message),
            Incoming::Lost(failure) => {
                if failure.kind == FailureKind::Denied && self.shared.cluster_state.is_none() {
                    return Effect::Fail(failure);
                }
                self.shared.lost = Some(sanitize(&failure.message));
            }
        }
        Effect::None
    }

    /// The changes that views want to their streams, each with its view's index.
    pub fn poll_streams(&mut self) -> Vec<(usize, StreamChange)> {
        let shown = self.tabs.shown_index();
        let mut changes = Vec::new();
        for (index, tab) in self.tabs.all.iter_mut().enumerate() {
            let (view, context) = tab.split(&self.shared);
            if let Some(change) = view.poll_stream(index == shown, &context) {
                changes.push((index, change));
            }
        }
        changes
    }

    /// Shows a message on the bottom line, until the next key or for a few seconds.
    pub fn notify(&mut self, tone: Tone, text: &str) {
        self.notice = Some(Notice {
            text: sanitize(text),
            tone,
            since: self.shared.now,
        });
    }

    fn is_typing(&self) -> bool {
        self.prompt.input.is_some() || self.is_typing_filter || self.tabs.shown().view.is_typing()
    }

    /// Diagnoses the new state, and puts the selection back on a row that exists.
    fn on_new_cluster_state(&mut self) {
        let shared = &mut self.shared;
        shared.findings = shared.cluster_state.iter().flat_map(diagnose).collect();
        shared.updated_at = shared.now;
        shared.revision += 1;
        shared.lost = None;
        self.move_selection(0);
    }

    /// Moves the selection of the shown view. See [`View::move_selection`].
    fn move_selection(&mut self, by: isize) {
        if let Some(cluster_state) = &self.shared.cluster_state {
            let (view, context) = self.tabs.shown_mut().split(&self.shared);
            view.move_selection(by, &context, cluster_state);
        }
    }

    fn for_each_view(&mut self, call: impl Fn(&mut dyn View, &ViewContext)) {
        for tab in &mut self.tabs.all {
            let (view, context) = tab.split(&self.shared);
            call(view, &context);
        }
    }
}
